# These rules compare the tuned model with its base, the live release, the user's cases and the trainer's record.
name: quality
meta: {format: 1}
expectations:
- type: expect_column_values_to_be_between
  kwargs: {column: loss_ratio, max_value: 1, strict_max: true}
  severity: critical
  meta:
    rule: quality.loss-falls
    table: losses
    applies_when: {objective: sft}
    message: "Held-out loss went from {base_loss} to {tuned_loss}, a ratio of {loss_ratio}. It must be under {max_value}."
    remedy: If it rose, lower the learning rate or the number of epochs. If it hardly moved, raise them or add data.

- type: expect_column_values_to_be_between
  kwargs: {column: margin_gain, min_value: 0, strict_min: true}
  severity: critical
  meta:
    rule: quality.margin-rises
    table: margins
    may_be_empty: true
    applies_when: {objective: dpo}
    # The base is not where such training began.
    warns_when: {starts_from: adapter}
    message: "On {rows} held-out pairs, the lead of the chosen answer went from {base_margin} to {tuned_margin} in log-probability. It must rise."
    remedy: See that chosen and rejected are not swapped in some rows. Otherwise raise the learning rate, or add pairs.

- type: expect_column_pair_values_a_to_be_greater_than_b
  kwargs: {column_A: value, column_B: floor, or_equal: true}
  severity: critical
  meta:
    rule: quality.min
    table: floors
    may_be_empty: true
    rank: 2
    message: "The new model scores {value} on {rows} held-out rows, and quality.min asks for {floor}."
    remedy: The report shows the rows that it gets wrong. Train on more like them, or lower the floor.

# The p-values allow for all scores together, so equal models break one of the next two rules in at most 5% of runs.
- type: expect_column_values_to_be_between
  kwargs: {column: p_value, min_value: 0.05, strict_min: true}
  severity: critical
  meta:
    rule: quality.answers-as-live
    table: scores_against_live
    may_be_empty: true
    one_finding_per: []
    rank: 2
    message: "The new model scores {value} on {rows} held-out rows, and the live one {other_value}. {worse_rows} rows got worse and {better_rows} better, which is more than chance (p = {p_value})."
    remedy: The report shows the rows that got worse. See what changed in the data or the options. If the live model was trained on rows that are now held out, waive this rule once.

- type: expect_column_values_to_be_between
  kwargs: {column: p_value, min_value: 0.05, strict_min: true}
  severity: critical
  meta:
    rule: quality.no-regression
    table: scores_on_live_rows
    may_be_empty: true
    warns_when: {regression: [warn, approval]}
    one_finding_per: []
    rank: 2
    message: "On the {rows} rows that the live release was judged by, the new model scores {value} and the live one {other_value}. {worse_rows} rows got worse and {better_rows} better, which is more than chance (p = {p_value})."
    remedy: The report shows the rows that got worse. See whether the new data has gone bad. If the change is meant, waive this rule, or pass --set quality.regression=warn for one run.

- type: expect_column_values_to_be_between
  kwargs:
    column: possible_drop
    max_value: 0.1
    row_condition: {type: comparison, column: {name: p_value}, operator: ">", parameter: 0.05}
  severity: warning
  meta:
    rule: quality.enough-rows
    table: power
    may_be_empty: true
    one_finding_per: []
    message: "{rows} rows are too few to tell whether the new model is worse than the live one: it could score lower by as much as {possible_drop}. About {rows_needed} rows would do."
    remedy: Add rows to data.held_out, or raise data.held_out_fraction or quality.max_rows.

- type: expect_column_values_to_be_between
  kwargs: {column: p_value, min_value: 0.05, strict_min: true}
  severity: warning
  meta:
    rule: quality.answers-as-base
    table: scores_against_base
    may_be_empty: true
    one_finding_per: []
    message: "The new model scores {value} on {rows} held-out rows, and its base {other_value}, which is more than chance (p = {p_value})."
    remedy: Lower the learning rate, or see whether the training rows are right.

- type: expect_column_values_to_be_between
  kwargs: {column: cut_share, max_value: 0.1}
  severity: warning
  meta:
    rule: quality.answers-end
    table: cut_answers
    may_be_empty: true
    message: "{cut_rows} of the new model's {rows} answers were cut off, which may lower its scores."
    remedy: If it needs longer, as for reasoning, raise quality.max_new_tokens. If it never stops, train it for longer.

# Another seed moves the loss a little on every row, so a rise must be both significant and above 1%.
- type: expect_column_values_to_be_between
  kwargs:
    column: loss_ratio
    max_value: 1.01
    row_condition: {type: comparison, column: {name: p_value}, operator: "<=", parameter: 0.05}
  severity: critical
  meta:
    rule: quality.beats-live
    table: against_live
    may_be_empty: true
    warns_when: {decided_by: answers}
    message: "This live release has a loss of {live_loss} on {rows} held-out rows, and the new model has {tuned_loss}. The answers cannot show which is better, so the loss decides."
    remedy: See what changed in the data or the options. Add rows, or a metric or a judge that suits the answers. If the live model was trained on rows that are now held out, waive this rule once.
    wordings:
    - when: {decided_by: answers}
      message: "This live release has a loss of {live_loss} on {rows} held-out rows, and the new model has {tuned_loss}, so it is less sure of the right answers."
      remedy: The scores of the answers decide. If the rise surprises you, see what changed in the data or the options.

- type: expect_column_values_to_be_between
  kwargs:
    column: loss_ratio
    max_value: 1.01
    row_condition: {type: comparison, column: {name: p_value}, operator: "<=", parameter: 0.05}
  severity: critical
  meta:
    rule: quality.no-loss-regression
    table: loss_on_live_rows
    may_be_empty: true
    warns_when: {regression: [warn, approval]}
    message: "On the {rows} rows that this live release was judged by, it has a loss of {live_loss} and the new model {tuned_loss}. The answers cannot show which is better, so the loss decides."
    remedy: See whether the new data has gone bad. If the change is meant, waive this rule, or pass --set quality.regression=warn for one run.

- type: expect_column_pair_values_a_to_be_greater_than_b
  kwargs: {column_A: rate, column_B: required_rate, or_equal: true}
  severity: critical
  meta:
    rule: quality.pass-rate
    table: pass_rate
    may_be_empty: true
    message: "{passed} of {cases} cases pass, and quality.pass_rate asks for {required_rate}."
    remedy: Train on more rows like those that fail, or lower quality.pass_rate.

- type: expect_column_values_to_be_between
  kwargs: {column: mismatches, max_value: 0}
  severity: warning
  meta:
    rule: quality.case
    table: cases
    may_be_empty: true
    message: "This case fails, as {detail}. The answer was: {answer}"
    remedy: Train on more rows like this one, or correct the case in quality.cases.

- type: expect_column_values_to_be_between
  kwargs: {column: excess_share, max_value: 0.05}
  severity: critical
  meta:
    rule: quality.same-as-trained
    table: reproduced
    rank: 1
    message: "The export is not the model that was trained. Its log-probabilities differ by {drift} on average from the trained model's, and numerical precision explains only {allowance}. The base model's differ by {separation}."
    remedy: Run the pipeline again from the export stage. If the difference remains, the adapter's files were changed or the merge is wrong.

- type: expect_column_values_to_be_between
  kwargs: {column: allowance_share, max_value: 0.5}
  severity: warning
  meta:
    rule: quality.probes-tell-apart
    table: reproduced
    message: "The probes cannot tell the tuned model from its base: their log-probabilities differ by {separation}, and numerical precision alone explains {allowance}. So it is not proven that the export is the tuned model."
    remedy: Train for longer, or with a higher learning rate.

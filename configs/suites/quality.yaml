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

- type: expect_column_values_to_be_null
  kwargs: {column: cause}
  severity: critical
  meta:
    rule: quality.live-compared
    table: uncompared
    may_be_empty: true
    rank: 1
    message: "The new model cannot be compared with the one that it replaces: {cause}."
    remedy: Restore its files, or give data.held_out rows that neither model was trained on. Or judge the two yourself, as with `tunegate compare`, and waive this rule.

# The p-values allow for all scores on both sets of rows together. A few rows cannot reach 5%, so a large fall counts too.
- type: expect_column_values_to_be_between
  kwargs: &worse
    column: change
    min_value: 0
    row_condition:
      type: or
      conditions:
      - {type: comparison, column: {name: p_value}, operator: "<=", parameter: 0.05}
      - type: and
        conditions:
        - {type: comparison, column: {name: change}, operator: "<=", parameter: -0.35}
        - {type: comparison, column: {name: net_worse_rows}, operator: ">=", parameter: 3}
        - {type: comparison, column: {name: level}, operator: "==", parameter: answer}
  severity: critical
  meta:
    rule: quality.answers-as-live
    table: scores_against_live
    may_be_empty: true
    one_finding_per: []
    rank: 2
    message: "The new model scores {value} on {rows} held-out rows, and the live one {other_value}. {worse_rows} rows got worse and {better_rows} better, which is more than chance (p = {p_value})."
    remedy: The report shows the rows that got worse. See what changed in the data or the options. If the change is meant, waive this rule once.
    wordings:
    - when: &by-size {p_value: {at_least: 0.050001}}
      message: "The new model scores {value} on {rows} held-out rows, and the live one {other_value}. So few rows prove little, but that fall is too large to release."

- type: expect_column_values_to_be_between
  kwargs: *worse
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
    wordings:
    - when: *by-size
      message: "On the {rows} rows that the live release was judged by, the new model scores {value} and the live one {other_value}. So few rows prove little, but that fall is too large to release."

# A right answer in other words has less overlap too, so only a large fall counts.
- type: expect_column_values_to_be_between
  kwargs: &less-overlap
    column: lost_share
    max_value: 0.25
    row_condition:
      type: or
      conditions:
      - type: and
        conditions:
        - {type: comparison, column: {name: change}, operator: "<=", parameter: -0.05}
        - {type: comparison, column: {name: p_value}, operator: "<=", parameter: 0.05}
      - type: and
        conditions:
        - {type: comparison, column: {name: change}, operator: "<=", parameter: -0.35}
        - {type: comparison, column: {name: net_worse_rows}, operator: ">=", parameter: 3}
  severity: critical
  meta:
    rule: quality.overlap-as-live
    table: overlap_against_live
    may_be_empty: true
    rank: 3
    message: "On {rows} held-out rows, the new model's answers overlap the references by {value} on average, and the live one's by {other_value} (p = {p_value})."
    remedy: The report shows the rows that got worse. If the answers are right in other words, add quality.judge, or waive this rule once.

- type: expect_column_values_to_be_between
  kwargs: *less-overlap
  severity: critical
  meta:
    rule: quality.no-overlap-regression
    table: overlap_on_live_rows
    may_be_empty: true
    warns_when: {regression: [warn, approval]}
    rank: 3
    message: "On the {rows} rows that the live release was judged by, the new model's answers overlap the references by {value} on average, and the live one's by {other_value} (p = {p_value})."
    remedy: See whether the new data has gone bad. If the change is meant, waive this rule, or pass --set quality.regression=warn for one run.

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
  kwargs: *worse
  severity: critical
  meta:
    rule: quality.answers-as-base
    table: scores_against_base
    may_be_empty: true
    one_finding_per: []
    message: "The new model scores {value} on {rows} held-out rows, and its base {other_value}. {worse_rows} rows got worse and {better_rows} better (p = {p_value})."
    remedy: Lower the learning rate, or see whether the training rows are right.

- type: expect_column_values_to_be_between
  kwargs:
    column: unfinished_share
    max_value: 0.1
    row_condition:
      type: or
      conditions:
      - type: and
        conditions:
        - {type: comparison, column: {name: added_rows}, operator: ">=", parameter: 3}
        - {type: comparison, column: {name: added_share}, operator: ">", parameter: 0.1}
      - {type: comparison, column: {name: added_share}, operator: ">", parameter: 0.5}
      - {type: comparison, column: {name: earlier_share}, operator: ">", parameter: 0.1}
  severity: critical
  meta:
    rule: quality.answers-end
    table: cut_answers
    may_be_empty: true
    # The score `finished` then compares the two models.
    warns_when: {earlier_unfinished_percent: {at_least: 11}}
    message: "Of the new model's {rows} answers, {cut_rows} were cut off and {blank_rows} were blank."
    remedy: If it needs longer, as for reasoning, raise quality.max_new_tokens. If it never stops or says nothing, train it for longer.

# Another seed moves the loss on every row, so a rise must be significant and of some size. Where the answers have a
# say too, it must be large.
- type: expect_column_values_to_be_between
  kwargs: &higher-loss
    column: loss_rise
    max_value: 0.01
    row_condition:
      type: or
      conditions:
      - type: and
        conditions:
        - {type: comparison, column: {name: p_value}, operator: "<=", parameter: 0.01}
        - {type: comparison, column: {name: loss_ratio}, operator: ">", parameter: 1.02}
        - {type: comparison, column: {name: decided_by}, operator: "!=", parameter: both}
      - type: and
        conditions:
        - {type: comparison, column: {name: p_value}, operator: "<=", parameter: 0.05}
        - {type: comparison, column: {name: loss_ratio}, operator: ">", parameter: 1.1}
        - {type: comparison, column: {name: decided_by}, operator: "!=", parameter: both}
      - type: and
        conditions:
        - {type: comparison, column: {name: p_value}, operator: "<=", parameter: 0.05}
        - {type: comparison, column: {name: loss_ratio}, operator: ">", parameter: 1.5}
  severity: critical
  meta:
    rule: quality.beats-live
    table: against_live
    may_be_empty: true
    warns_when: {decided_by: answers}
    message: "This live release has a loss of {live_loss} on {rows} held-out rows, and the new model has {tuned_loss}. The answers cannot show which is better, so the loss decides."
    remedy: See what changed in the data or the options. Add rows, or a metric or a judge that suits the answers. If the change is meant, waive this rule once.
    wordings:
    - when: {decided_by: both}
      message: "This live release has a loss of {live_loss} on {rows} held-out rows, and the new model has {tuned_loss}. The rows are too few for the answers to tell, so the loss decides as well."
    - when: {decided_by: answers}
      message: "This live release has a loss of {live_loss} on {rows} held-out rows, and the new model has {tuned_loss}, so it is less sure of the right answers."
      remedy: The scores of the answers decide. If the rise surprises you, see what changed in the data or the options.

- type: expect_column_values_to_be_between
  kwargs: *higher-loss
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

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
    message: "Held-out loss went from {base_loss} to {tuned_loss}, a ratio of {loss_ratio}. It must be under {max_value}."
    remedy: If it rose, lower the learning rate or the number of epochs. If it hardly moved, raise them or add data.

# GPU kernels do not give exactly the same loss twice, so the bound is a little above 1.
- type: expect_column_values_to_be_between
  kwargs: {column: loss_ratio, max_value: 1.002}
  severity: critical
  meta:
    rule: quality.beats-live
    table: against_live
    may_be_empty: true
    message: "This live release has a loss of {live_loss} on {rows} held-out rows, and the new model has {tuned_loss}. The live release stays in place."
    remedy: See what changed in the data or the options. If the live model was trained on rows that are now held out, waive this rule once.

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

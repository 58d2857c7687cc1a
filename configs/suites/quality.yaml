# The tuned model against its base, on rows that it was not trained on.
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

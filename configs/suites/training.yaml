# These rules check that training really happened, and in the way that was asked for.
name: training
meta: {format: 1}
expectations:
# The gate fails every rule on NaN or infinity, so any bound catches them.
- type: expect_column_values_to_be_between
  kwargs: {column: loss, min_value: 0}
  severity: critical
  meta:
    rule: training.finite-loss
    table: steps
    subject: "step {step}"
    message: "The training loss is {loss}."
    remedy: Lower learning_rate, and do not train in fp16. If this happens from step 1, the base weights are damaged.

- type: expect_column_values_to_be_between
  kwargs:
    column: loss
    min_value: 0
    strict_min: true
    row_condition: {type: comparison, column: {name: step}, operator: "==", parameter: 1}
  severity: critical
  meta:
    rule: training.first-loss
    table: steps
    may_be_empty: true
    subject: "step {step}"
    message: The first loss is {loss}, so the values overflowed or no token was trained.
    remedy: Train in bf16 or float32, and not in fp16.

- type: expect_column_values_to_be_between
  kwargs: {column: largest_change, min_value: 0, strict_min: true}
  severity: critical
  meta:
    rule: training.weights-changed
    table: adapter
    message: "The largest change of any trained weight is {largest_change}."
    remedy: Check that the learning rate is above 0 and that there are more steps than warmup_steps.

- type: expect_column_values_to_be_between
  kwargs: {column: nonfinite_values, max_value: 0}
  severity: critical
  meta:
    rule: training.finite-adapter
    table: adapter
    message: "The saved adapter holds {nonfinite_values} values that are NaN or infinite."
    remedy: Lower learning_rate, and do not train in fp16.

- type: expect_column_pair_values_a_to_be_greater_than_b
  kwargs: {column_A: saved_tensors, column_B: trained_tensors, or_equal: true}
  severity: critical
  meta:
    rule: training.adapter-saved
    table: adapter
    message: "{trained_tensors} tensors were trained, but {saved_tensors} were saved."
    remedy: Check the free disk space and the versions of PEFT and TRL, then start again from train.

- type: expect_column_pair_values_to_be_equal
  kwargs: {column_A: world_size, column_B: requested_ranks}
  severity: critical
  meta:
    rule: training.all-ranks
    table: ranks
    subject: train.ranks
    message: "{world_size} ranks trained, and {requested_ranks} were asked for."
    remedy: Unset any PET_ variables, which override torchrun's arguments.

- type: expect_column_values_to_be_between
  kwargs: {column: unsharded_parameters, max_value: 0}
  severity: critical
  meta:
    rule: training.sharded
    table: ranks
    applies_when: {ranks: {at_least: 2}}
    subject: "rank {rank}"
    message: "{unsharded_parameters} of {parameters} parameters were not sharded, so this was not FSDP."
    remedy: Install the versions of accelerate and transformers that the train extra names, or set train.ranks to 1.

- type: expect_column_values_to_be_between
  kwargs: {column: held_share, max_value: 1, strict_max: true}
  severity: critical
  meta:
    rule: training.holds-a-share
    table: ranks
    applies_when: {ranks: {at_least: 2}}
    subject: "rank {rank}"
    message: "This rank held a share of {held_share} of the model's weights, so they were copied as in DDP and not sharded."
    remedy: Install the versions of accelerate and transformers that the train extra names, or set train.ranks to 1.

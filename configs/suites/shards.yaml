# Shard feasibility: whether this engine version loads the model over this many shards, and computes what was trained.
name: shards
meta: {format: 1}
expectations:
- type: expect_column_values_to_be_in_set
  kwargs: {column: loader, value_set: [native, transformers, auto-model]}
  severity: critical
  meta:
    rule: shards.model-type
    table: support
    subject: model_type
    message: "{engine} has no code for the model type {model_type}."
    remedy: Choose a base model of a type that it serves, such as llama, mistral, qwen2, qwen3 or gemma2.

- type: expect_column_pair_values_a_to_be_greater_than_b
  kwargs: {column_A: most_shards, column_B: shards, or_equal: true}
  severity: critical
  meta:
    rule: shards.shardable
    table: support
    subject: model_type
    message: "{engine} cannot split a {model_type} model, and {shards} shards are asked for."
    remedy: Use 1 shard.

- type: expect_column_pair_values_a_to_be_greater_than_b
  kwargs: {column_A: gpus, column_B: shards, or_equal: true}
  severity: critical
  meta:
    rule: shards.gpu-count
    table: placement
    message: "{shards} shards need a GPU each, and {instance} has {gpus}."
    remedy: "Use {working_shards}, or an instance with more GPUs."

- type: expect_column_values_to_be_between
  kwargs:
    column: remainder
    max_value: 0
    row_condition: {type: comparison, column: {name: dimension}, operator: "==", parameter: num_attention_heads}
  severity: critical
  meta:
    rule: shards.attention-heads
    table: splits
    may_be_empty: true  # a state-space model has none
    message: "{size} attention heads do not divide over {shards} shards."
    remedy: "Use {working_shards}."

- type: expect_column_values_to_be_between
  kwargs:
    column: remainder
    max_value: 0
    row_condition: {type: comparison, column: {name: dimension}, operator: "==", parameter: num_key_value_heads}
  severity: critical
  meta:
    rule: shards.kv-heads
    table: splits
    may_be_empty: true  # a few model types have theirs copied
    message: "{size} key/value heads do not divide over {shards} shards."
    remedy: "Use {working_shards}."

- type: expect_column_values_to_be_between
  kwargs:
    column: remainder
    max_value: 0
    row_condition: {type: comparison, column: {name: dimension}, operator: "==", parameter: intermediate_size}
  severity: critical
  meta:
    rule: shards.intermediate-size
    table: splits
    may_be_empty: true  # some configs derive it from the hidden size
    message: "An intermediate size of {size} does not divide over {shards} shards."
    remedy: "Use {working_shards}."

- type: expect_column_pair_values_to_be_equal
  kwargs:
    column_A: engine_reads
    column_B: intended
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: rope}
  severity: critical
  meta:
    rule: shards.rope
    table: settings
    may_be_empty: true
    message: "{engine} does not read rope_parameters. It would use {engine_reads} for {intended}, and answer wrongly."
    remedy: "Set {setting} at the top level of config.json."

- type: expect_column_pair_values_to_be_equal
  kwargs:
    column_A: engine_reads
    column_B: intended
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: rope_scaling}
  severity: critical
  meta:
    rule: shards.rope-scaling
    table: settings
    may_be_empty: true
    message: "The model uses {intended} RoPE scaling, and {engine} would have {engine_reads}."
    remedy: Add a key that is lacking. Otherwise choose another model; removing rope_scaling changes its answers.

- type: expect_column_pair_values_to_be_equal
  kwargs:
    column_A: engine_reads
    column_B: intended
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: partial_rotary}
  severity: critical
  meta:
    rule: shards.partial-rotary
    table: settings
    may_be_empty: true
    message: "The model rotates {intended} of each head. For {model_type}, {engine} rotates all of it, and answers wrongly."
    remedy: Choose a base model without a partial_rotary_factor.

- type: expect_column_pair_values_to_be_equal
  kwargs:
    column_A: engine_reads
    column_B: intended
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: head_dim}
  severity: critical
  meta:
    rule: shards.head-dim
    table: settings
    may_be_empty: true
    message: "The heads have size {intended}. For {model_type}, {engine} assumes {engine_reads} and fails at warm-up."
    remedy: Choose a base model whose head_dim is hidden_size divided by num_attention_heads.

- type: expect_column_pair_values_to_be_equal
  kwargs:
    column_A: engine_reads
    column_B: intended
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: config}
  severity: critical
  meta:
    rule: shards.config-key
    table: settings
    may_be_empty: true
    message: "The weights call for {intended}, and {engine} would read {engine_reads}."
    remedy: "Set {setting} to {intended} in config.json."

- type: expect_column_pair_values_to_be_equal
  kwargs:
    column_A: engine_reads
    column_B: intended
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: head}
  severity: critical
  meta:
    rule: shards.output-head
    table: settings
    may_be_empty: true
    message: "The model needs this to be {intended}. For {model_type}, {engine} only has {engine_reads}."
    remedy: Choose another base model. If the head was trained, take lm_head and embed_tokens out of train.lora.

- type: expect_column_pair_values_a_to_be_greater_than_b
  kwargs:
    column_A: found
    column_B: required
    or_equal: true
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: head}
  severity: critical
  meta:
    rule: shards.stored-head
    table: needs
    may_be_empty: true
    message: "For {model_type}, {engine} does not take the head from the embedding, and no head is stored."
    remedy: "Store a copy of the embedding as {need}."

- type: expect_column_pair_values_a_to_be_greater_than_b
  kwargs:
    column_A: found
    column_B: required
    or_equal: true
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: layers}
  severity: critical
  meta:
    rule: shards.layers
    table: needs
    may_be_empty: true
    message: "{engine} fails at warm-up on a {model_type} model with fewer than {required} layers, and this has {found}."
    remedy: "Use a model with at least {required} layers."

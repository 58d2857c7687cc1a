# State-dict integrity: the stored tensors against those that config.json implies.
name: integrity
meta: {format: 1}
expectations:
- type: expect_column_values_to_be_null
  kwargs: {column: cause}
  severity: critical
  meta:
    rule: integrity.readable
    table: unreadable
    may_be_empty: true
    message: "This file of {model} cannot be used: {cause}."
    remedy: Download or save the file again.

- type: expect_column_values_to_be_in_set
  kwargs: {column: quantization, value_set: [none]}
  severity: critical
  meta:
    rule: integrity.float-weights
    table: model
    subject: quantization_config
    message: "{model} is stored quantized with {quantization}. This release trains and serves float weights only."
    remedy: Use the model's float16 or bfloat16 version.

- type: expect_column_pair_values_to_be_equal
  kwargs: {column_A: size_bytes, column_B: required_bytes}
  severity: critical
  meta:
    rule: integrity.file-size
    table: weight_files
    message: "The file has {size_bytes} bytes, and its header describes {required_bytes}."
    remedy: It was not written or copied whole. Check the free disk space, and save or download it again.

- type: expect_column_values_to_be_between
  kwargs: {column: copies, min_value: 1}
  severity: critical
  meta:
    rule: integrity.missing-tensor
    table: expected_tensors
    message: "config.json calls for this tensor, and {stored_as} is stored in its place."
    remedy: Save the whole model again, without wrappers such as PEFT, FSDP or torch.compile, beside its own config.json.

- type: expect_column_values_to_be_between
  kwargs: {column: copies, max_value: 1}
  severity: critical
  meta:
    rule: integrity.duplicate-tensor
    table: expected_tensors
    message: "This tensor is stored {copies} times, in {files}. The engine refuses that."
    remedy: Keep one set of weight files, and move the other out of the folder.

- type: expect_column_pair_values_to_be_equal
  kwargs: {column_A: actual_shape, column_B: expected_shape}
  severity: critical
  meta:
    rule: integrity.shape
    table: shapes
    message: "Its shape is {actual_shape}, and config.json implies {expected_shape}."
    remedy: Use the config.json of these weights. Flat, empty or halved tensors were saved while sharded, so gather and save again.

- type: expect_column_values_to_be_in_set
  kwargs:
    column: dtype
    value_set: [BF16, F16, F32, F64]
    # Scalars and one-element buffers, such as counters, may be integers.
    row_condition: {type: comparison, column: {name: expected_shape}, operator: NOT_IN, parameter: ["[]", "[1]"]}
  severity: critical
  meta:
    rule: integrity.dtype
    table: shapes
    message: "It is stored as {dtype}, and config.json names no quantization."
    remedy: Use the model's float16 or bfloat16 version.

- type: expect_column_values_to_be_between
  kwargs: {column: layers_beyond_config, max_value: 0}
  severity: critical
  meta:
    rule: integrity.extra-layer
    table: extra_tensors
    may_be_empty: true
    message: This tensor belongs to a layer that config.json does not count, so the engine would leave it out.
    remedy: Correct the number of layers in config.json.

- type: expect_column_values_to_match_regex
  kwargs:
    column: tensor
    # Buffers that older transformers saved and every loader recomputes.
    regex: '\.(?:inv_freq|masked_bias|attn\.bias|attention\.bias)$'
    row_condition: {type: comparison, column: {name: layers_beyond_config}, operator: "==", parameter: 0}
  severity: warning
  meta:
    rule: integrity.unexpected-tensor
    table: extra_tensors
    may_be_empty: true
    message: "{file} holds this tensor, which the model has no use for."
    remedy: If it was trained, correct config.json so that it is used. Otherwise it only takes space.

- type: expect_column_pair_values_to_be_equal
  kwargs: {column_A: indexed_file, column_B: actual_file}
  severity: critical
  meta:
    rule: integrity.index
    table: index
    may_be_empty: true
    message: "The index puts this tensor in {indexed_file}, and it is in {actual_file}."
    remedy: Save the model again into an empty folder.

- type: expect_column_values_to_be_between
  kwargs: {column: nonfinite_values, max_value: 0}
  severity: critical
  meta:
    rule: integrity.finite-values
    table: values
    message: "{nonfinite_values} of its values are NaN or infinite."
    remedy: The weights are damaged. Export again; if that does not help, train again with a lower learning rate.

- type: expect_column_pair_values_a_to_be_greater_than_b
  kwargs: {column_A: serving_dtype_limit, column_B: largest_magnitude, or_equal: true}
  severity: critical
  meta:
    rule: integrity.fits-serving-dtype
    table: values
    message: "It holds {largest_magnitude}, and the engine's {serving_dtype} ends at {serving_dtype_limit}."
    remedy: Weights this large mean that training diverged. Train again with a lower learning rate.

- type: expect_column_values_to_be_between
  kwargs:
    column: largest_magnitude
    min_value: 0
    strict_min: true
    row_condition:
      type: and
      conditions:
      - {type: comparison, column: {name: dimensions}, operator: ">=", parameter: 2}
      - {type: comparison, column: {name: nonfinite_values}, operator: "==", parameter: 0}
  severity: critical
  meta:
    rule: integrity.zero-matrix
    table: values
    message: Every value of this matrix is zero.
    remedy: It was never filled, as after an interrupted copy. Save or download the weights again.

- type: expect_column_pair_values_to_be_equal
  kwargs: {column_A: head_digest, column_B: embedding_digest}
  severity: critical
  meta:
    rule: integrity.tied-head
    table: tied_head
    may_be_empty: true
    message: config.json ties the head to the embedding, yet a different head is stored. The engine would ignore it.
    remedy: Set tie_word_embeddings to false in config.json.

- type: expect_column_pair_values_a_to_be_greater_than_b
  kwargs: {column_A: embedding_rows, column_B: used_size, or_equal: true}
  severity: critical
  meta:
    rule: integrity.vocabulary
    table: vocabulary
    message: "The tokenizer has {tokenizer_size} token ids, and the embedding has {embedding_rows} rows."
    remedy: Use the tokenizer of these weights, or resize the embedding to it.

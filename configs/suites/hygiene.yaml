# File hygiene. Only what breaks the endpoint or leaks is an error; the rest is a warning.
name: hygiene
meta: {format: 1}
expectations:
- type: expect_column_values_to_be_between
  kwargs: {column: secrets, max_value: 0}
  severity: critical
  meta:
    rule: hygiene.secret
    table: files
    message: This file holds what looks like an access token or a private key.
    remedy: Take it out of the file, and revoke it.

- type: expect_column_values_to_be_between
  kwargs:
    column: files
    min_value: 1
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: config}
  severity: critical
  meta:
    rule: hygiene.config
    table: counts
    subject: "{model}"
    message: There is no config.json at the top of the folder.
    remedy: Name the folder that holds config.json and the weights.

- type: expect_column_values_to_be_between
  kwargs:
    column: files
    min_value: 1
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: weights}
  severity: critical
  meta:
    rule: hygiene.weights
    table: counts
    subject: "{model}"
    message: There are no safetensors weights that the engine would read. Pickled weights (.bin) are never loaded.
    remedy: Save the model with save_pretrained, which writes model.safetensors.

- type: expect_column_values_to_be_between
  kwargs:
    column: files
    min_value: 1
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: vocabulary}
  severity: critical
  meta:
    rule: hygiene.tokenizer
    table: counts
    subject: "{model}"
    message: There is no tokenizer, such as tokenizer.json or tokenizer.model.
    remedy: Save the tokenizer into the same folder.

- type: expect_column_values_to_not_be_in_set
  kwargs: {column: kind, value_set: [code]}
  severity: warning
  meta:
    rule: hygiene.stray-code
    table: files
    message: The engine never runs or installs this file.
    remedy: Remove it, so that nobody relies on it.

- type: expect_column_values_to_not_be_in_set
  kwargs: {column: kind, value_set: [checkpoint, pickle, adapter, skipped-weights]}
  severity: warning
  meta:
    rule: hygiene.leftover
    table: files
    message: "The engine ignores this file ({kind}), yet its {size_bytes} bytes are copied to the endpoint."
    remedy: Move it out of the model's folder.

- type: expect_column_pair_values_to_be_equal
  kwargs:
    column_A: engine_reads
    column_B: intended
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: tokenizer}
  severity: critical
  meta:
    rule: hygiene.tokenizer-settings
    table: settings
    message: "In tokenizer_config.json this is {intended}. {engine} takes it for {engine_reads}, and fails to start."
    remedy: Use tokenizer_class PreTrainedTokenizerFast, and list extra tokens under additional_special_tokens.

- type: expect_column_pair_values_to_be_equal
  kwargs:
    column_A: engine_reads
    column_B: intended
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: chat_template}
  severity: critical
  meta:
    rule: hygiene.chat-template
    table: settings
    message: "The model's chat template is {intended}, and {engine} would have {engine_reads}."
    remedy: Put a valid template in tokenizer_config.json, with no line breaks or indents around its tags. chat_template.jinja is never read.

- type: expect_column_pair_values_to_be_equal
  kwargs:
    column_A: engine_reads
    column_B: intended
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: stop_tokens}
  severity: critical
  meta:
    rule: hygiene.stop-tokens
    table: settings
    may_be_empty: true  # unknown without tokenizer.json
    applies_when: {loader: native}
    message: "The model ends its answers with the tokens {intended}, of which {engine} would stop at {engine_reads}."
    remedy: Write eos_token_id as a list in generation_config.json.

- type: expect_column_pair_values_to_be_equal
  kwargs:
    column_A: engine_reads
    column_B: intended
    row_condition: {type: comparison, column: {name: kind}, operator: "==", parameter: stop_tokens}
  severity: warning
  meta:
    rule: hygiene.other-stop-tokens
    table: settings
    may_be_empty: true
    applies_when: {loader: [transformers, auto-model]}
    message: "Of the model's stop tokens {intended}, {engine} stops only at the tokenizer's own: {engine_reads}."
    remedy: Make sure that eos_token in tokenizer_config.json is the token that ends a turn.

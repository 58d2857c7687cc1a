# The rows as the trainer will see them, after the chat template and truncation.
name: data
meta: {format: 1}
expectations:
- type: expect_column_values_to_be_null
  kwargs: {column: cause}
  severity: critical
  meta:
    rule: data.readable
    table: unreadable
    may_be_empty: true
    message: "Cannot be used: {cause}."
    remedy: 'Save the data as UTF-8 with one object on each line: {"prompt": ..., "completion": ...} or {"messages": [...]}.'

- type: expect_column_values_to_be_between
  kwargs: {column: rows, min_value: 1}
  severity: critical
  meta:
    rule: data.enough-rows
    table: splits
    message: "The {split} split has {rows} rows, and needs at least {min_value}."
    remedy: Give at least two rows with different prompts, so that one can be held out.

- type: expect_column_values_to_be_between
  kwargs: {column: answer_characters, min_value: 1}
  severity: critical
  meta:
    rule: data.empty-answer
    table: rows
    message: This row's answer is empty, which teaches the model to say nothing.
    remedy: Fill in the answer, or remove the row.

- type: expect_column_values_to_be_between
  kwargs: {column: cut_answer_tokens, max_value: 0}
  severity: warning
  meta:
    rule: data.answer-fits
    table: rows
    message: "max_length {max_length} cuts off {cut_answer_tokens} answer tokens and leaves {answer_tokens} to train on."
    remedy: "Set train.sft.max_length to {longest_row_tokens} to keep every row whole."

- type: expect_column_values_to_be_between
  kwargs: {column: cut_answer_tokens, max_value: 0, mostly: 0.9}
  severity: critical
  meta:
    rule: data.most-answers-fit
    table: rows
    subject: train.sft.max_length
    message: "Too many answers are cut off at {max_length} tokens, so the model would not learn to finish them."
    remedy: "Set train.sft.max_length to {longest_row_tokens} to keep every row whole."

- type: expect_column_values_to_be_between
  kwargs: {column: tokens_past_context, max_value: 0}
  severity: critical
  meta:
    rule: data.fits-context
    table: rows
    message: "This row has {tokens} tokens, and the model has {model_positions} positions."
    remedy: "Shorten the row, or set train.sft.max_length to {model_positions} or less."

- type: expect_column_values_to_be_between
  kwargs:
    column: trained_stop_tokens
    min_value: 1
    row_condition: {type: comparison, column: {name: cut_answer_tokens}, operator: "==", parameter: 0}
  severity: critical
  meta:
    rule: data.stop-token-trained
    table: rows
    may_be_empty: true
    subject: chat template
    message: Answers do not end in a token that stops generation, so the tuned model would never stop.
    remedy: Use the model's instruct version, or give it a chat template that ends each answer with its eos_token.

- type: expect_column_values_to_be_between
  kwargs:
    column: rows_also_in_other_split
    max_value: 0
    row_condition: {type: comparison, column: {name: split}, operator: "==", parameter: held_out}
  severity: warning
  meta:
    rule: data.held-out-unseen
    table: splits
    message: "{rows_also_in_other_split} of {rows} held-out prompts are trained on too, so the held-out loss flatters the model."
    remedy: Remove them from one of the two files.

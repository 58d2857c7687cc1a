# These rules judge the rows as the trainer will see them, after the chat template and truncation.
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
    rank: 1
    remedy: 'Correct it. Each row is {"prompt": ..., "completion": ...}, {"messages": [...]}, Alpaca, ShareGPT or {"text": ...}.'

- type: expect_column_values_to_be_between
  kwargs: {column: rows_without_template, max_value: 0}
  severity: critical
  meta:
    rule: data.has-template
    table: forms
    rank: 1
    may_be_empty: true
    message: "{rows_without_template} rows are conversations, and the model has no chat template to write them with."
    remedy: Use the model's instruct version, or name a Jinja file in data.chat_template, which is then served too.

- type: expect_column_values_to_be_between
  kwargs: {column: rows_unfit_for_objective, max_value: 0}
  severity: critical
  meta:
    rule: data.fits-objective
    table: forms
    rank: 1
    may_be_empty: true
    message: "{rows_unfit_for_objective} rows are pairs of a chosen and a rejected answer, which SFT cannot learn from."
    remedy: "Set train.objective: dpo. To train on the chosen answers alone, set data.columns.completion: chosen."
    wordings:
    - when: {objective: dpo}
      message: "{rows_unfit_for_objective} rows have one answer, and DPO needs a chosen and a rejected one."
      remedy: "Give each row the keys chosen and rejected, or set train.objective: sft."

- type: expect_column_values_to_be_null
  kwargs: {column: cause}
  severity: critical
  meta:
    rule: data.role-order
    table: disordered
    may_be_empty: true
    message: "This is not a valid conversation: {cause}."
    remedy: After any system message, let the user and the assistant take turns, and end with an answer.

- type: expect_column_values_to_be_null
  kwargs: {column: token}
  severity: critical
  meta:
    rule: data.special-tokens-once
    table: doubled_tokens
    may_be_empty: true
    message: "This row would have {token} twice: the template adds it too. The model would learn a format that no server sends."
    remedy: Take the template's tokens out of the data, or give rows that are already rendered as plain text.

- type: expect_column_values_to_be_between
  kwargs: {column: relative_distance, min_value: 0.02}
  severity: critical
  meta:
    rule: data.stop-token-learnable
    table: frozen_stop_rows
    may_be_empty: true
    message: "Answers end in this token, and its row of {tensor} is nearly zero or nearly the same as an unused token's, so it was never trained. LoRA leaves that row frozen, so the model could never stop."
    remedy: "Set train.lora.modules_to_save to [lm_head, embed_tokens], or use the instruct version, or a data.chat_template that ends turns with a trained token. Where the head must stay tied, as for Gemma on TGI, list the token's id in train.lora.trainable_token_indices and train on one rank."

- type: expect_column_values_to_be_between
  kwargs: {column: rows, max_value: 0}
  severity: critical
  meta:
    rule: data.template-has-tools
    table: tools_left_out
    may_be_empty: true
    rank: 1
    subject: the chat template
    message: "It has no place for the tools or the calls of {rows} rows, from {first_row} on. The rows are not at fault."
    remedy: "{offered_template} is the same template with tools. Copy it beside the pipeline file, and name it in data.chat_template."

- type: expect_column_values_to_be_between
  kwargs: {column: prompts, max_value: 0}
  severity: warning
  meta:
    rule: data.one-answer
    table: conflicts
    may_be_empty: true
    message: "This row has the prompt of {first_row} and another answer, and both count. That holds for {prompts} prompts."
    remedy: If one corrects the other, move it into the file of data.corrections, and it takes the other's place.

- type: expect_column_values_to_be_between
  kwargs: {column: repeated_rows, max_value: 0}
  severity: warning
  meta:
    rule: data.no-duplicates
    table: splits
    subject: "{first_repeat}"
    message: "{repeated_rows} of the {rows} {split} rows repeat an earlier one exactly, so they count more than once. This is the first such row."
    remedy: Remove them, unless you want them to count more.

- type: expect_column_values_to_be_between
  kwargs: {column: rows, min_value: 1}
  severity: critical
  meta:
    rule: data.enough-rows
    table: splits
    message: "The {split} split has {rows} rows, and needs at least {min_value}."
    remedy: Give at least two rows with different prompts, so that one can be held out.
    wordings:
    - when: {objective: none}
      remedy: Add rows to data.held_out.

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
    remedy: "Set train.{objective}.max_length to {longest_row_tokens} to keep every row whole."

- type: expect_column_values_to_be_between
  kwargs: {column: cut_answer_tokens, max_value: 0, mostly: 0.9}
  severity: critical
  meta:
    rule: data.most-answers-fit
    table: rows
    subject: "train.{objective}.max_length"
    message: "Too many answers are cut off at {max_length} tokens, so the model would not learn to finish them."
    remedy: "Set train.{objective}.max_length to {longest_row_tokens} to keep every row whole."

- type: expect_column_values_to_be_between
  kwargs: {column: tokens_past_context, max_value: 0}
  severity: critical
  meta:
    rule: data.fits-context
    table: rows
    message: "This row has {tokens} tokens, and the model has {model_positions} positions."
    remedy: "Shorten the row, or set train.{objective}.max_length to {model_positions} or less."
    wordings:
    - when: {objective: none}
      remedy: Shorten the row, or remove it.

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
    applies_when: {objective: [sft, dpo]}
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
    message: "{rows_also_in_other_split} of {rows} held-out prompts are also in the training data, so those rows are not scored."
    remedy: Remove them from one of the two files.

- type: expect_column_values_to_be_between
  kwargs:
    column: unseen_rows
    min_value: 1
    row_condition:
      type: and
      conditions:
      - {type: comparison, column: {name: split}, operator: "==", parameter: held_out}
      - {type: comparison, column: {name: rows}, operator: ">=", parameter: 1}
  severity: critical
  meta:
    rule: data.rows-to-score
    table: splits
    may_be_empty: true
    message: "The model is trained on the prompts of all {rows} held-out rows, so none is left to judge it by."
    remedy: Give data.held_out rows that are in no training data, or remove that key so that tunegate holds some out.

- type: expect_column_values_to_be_between
  kwargs: {column: identical_share, max_value: 0.5}
  severity: critical
  meta:
    rule: data.most-pairs-differ
    table: identical_pairs
    may_be_empty: true
    message: "In {identical_pairs} of the {pairs} pairs, chosen and rejected are the same answer, which teaches nothing. This is the first."
    remedy: See whether both columns were filled from one source.

- type: expect_column_values_to_be_between
  kwargs:
    column: identical_pairs
    max_value: 0
    row_condition: {type: comparison, column: {name: identical_share}, operator: "<=", parameter: 0.5}
  severity: warning
  meta:
    rule: data.pairs-differ
    table: identical_pairs
    may_be_empty: true
    message: "In {identical_pairs} of the {pairs} pairs, chosen and rejected are the same answer, which teaches nothing. This is the first."
    remedy: Correct them, or remove them.

- type: expect_column_values_to_not_be_in_set
  kwargs: {column: kind, value_set: [undeclared, arguments]}
  severity: critical
  meta:
    rule: data.tool-call
    table: tool_calls
    may_be_empty: true
    message: "The arguments of this row's call of {tool} do not fit the tool's schema: {detail}."
    remedy: Correct the call or the tool. The model would learn to make calls that fail.
    wordings:
    - when: {kind: undeclared}
      message: "This row calls {tool}, and declares only {detail}."

- type: expect_column_values_to_not_be_in_set
  kwargs: {column: kind, value_set: [schema, unlisted, no tools]}
  severity: warning
  meta:
    rule: data.tool-declared
    table: tool_calls
    may_be_empty: true
    one_finding_per: [kind]
    message: "The parameters of {tool} are not a JSON schema, so its calls cannot be checked: {detail}."
    remedy: Write them as a JSON schema, which is what clients will send.
    wordings:
    - when: {kind: unlisted}
      message: "This row passes {tool} the argument {detail}, which the tool's schema does not list."
      remedy: Correct its name, or add it to the schema.
    - when: {kind: no tools}
      message: "This row calls {tool}, and declares no tools. A client that sends tools would get a prompt unlike those in training."
      remedy: List the tools that the model may use under the row's key tools.

- type: expect_column_values_to_not_be_in_set
  kwargs: {column: kind, value_set: [row, reasoning]}
  severity: warning
  meta:
    rule: data.left-out
    table: left_out
    may_be_empty: true
    one_finding_per: [kind]
    message: "This row has {key}: false, which marks a bad example, so it is left out."
    remedy: If the row is right, remove that key. If the column means something else, rename it.
    wordings:
    - when: {kind: reasoning}
      message: The chat template has no place for this row's reasoning, so only its answer is trained.
      remedy: Use a reasoning model's template, or write the reasoning into the answer.

# The remaining rules compare the data with that of the live release.
- type: expect_column_values_to_be_between
  kwargs:
    column: changed_share
    max_value: 0.1
    row_condition: {type: comparison, column: {name: changed_answers}, operator: ">=", parameter: 3}
  severity: critical
  meta:
    rule: data.answers-kept
    table: data_change
    may_be_empty: true
    warns_when: {regression: [warn, approval]}
    subject: data.train
    message: "{changed_answers} of the {shared_prompts} prompts that the live release's data also has now have another answer."
    remedy: See whether a column was sorted, shifted or joined wrongly. If the change is meant, put those rows in data.corrections, or pass --set quality.regression=warn for one run.

- type: expect_column_values_to_be_between
  kwargs:
    column: kept_share
    min_value: 0.2
    row_condition: {type: comparison, column: {name: live_rows}, operator: ">=", parameter: 5}
  severity: critical
  meta:
    rule: data.labels-kept
    table: label_changes
    may_be_empty: true
    applies_when: {starts_from: base}
    warns_when: {regression: [warn, approval]}
    one_finding_per: [part]
    message: "The live release's data had {live_rows} rows with {label} as {part}, and this data has {rows}."
    remedy: Restore those rows, or the model will stop giving that answer. If the change is meant, waive this rule, or pass --set quality.regression=warn for one run.

- type: expect_column_values_to_be_between
  kwargs: {column: size_ratio, min_value: 0.5}
  severity: critical
  meta:
    rule: data.size-kept
    table: data_change
    may_be_empty: true
    applies_when: {starts_from: base}
    warns_when: {regression: [warn, approval]}
    subject: data.train
    message: "The data has {rows} rows, and the live release's had {live_rows}."
    remedy: See whether a file is missing or was cut short. If the change is meant, waive this rule, or pass --set quality.regression=warn for one run.

- type: expect_column_values_to_be_between
  kwargs: {column: lost_share, max_value: 0.25}
  severity: warning
  meta:
    rule: data.rows-kept
    table: data_change
    may_be_empty: true
    applies_when: {starts_from: base}
    subject: data.train
    message: "{lost_rows} of the live release's {live_rows} rows are gone, and {gained_rows} are new."
    remedy: See that the data still covers what the live model is asked.

- type: expect_column_values_to_be_between
  kwargs:
    column: moved_share
    max_value: 0.25
    row_condition: {type: comparison, column: {name: rows}, operator: ">=", parameter: 30}
  severity: warning
  meta:
    rule: data.label-shift
    table: part_shifts
    may_be_empty: true
    message: "The labels are mixed differently than in the live release's data. The share of {label} went from {live_share} to {share}."
    remedy: See that the new mix is the one that the model will meet.

- type: expect_column_values_to_be_between
  kwargs: {column: length_ratio, min_value: 0.5, max_value: 2}
  severity: warning
  meta:
    rule: data.length-shift
    table: length_changes
    may_be_empty: true
    message: "The mean {kind} has {characters} characters. In the live release's data it had {live_characters}."
    remedy: See whether texts were cut off, or taken from the wrong column.

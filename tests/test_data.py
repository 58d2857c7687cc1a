import json

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from tunegate.config.pipeline import Data
from tunegate.data.encode import IGNORED, encode_row
from tunegate.data.prepare import held_out_keys, prepare_data
from tunegate.data.rows import Row, read_rows

MARKED_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}{{ '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)


def turns(*contents):
    return tuple({"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents))


def read(tmp_path, content, name="rows.jsonl"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(path))


def trained_text(tokenizer, example):
    return tokenizer.decode([label for label in example.labels if label != IGNORED])


@pytest.mark.parametrize(
    "content",
    [
        '{"prompt": "café?", "completion": "1.10"}',
        '\ufeff{"prompt": "café?", "completion": "1.10"}\r\n\r\n',
        '\n  \n{"id": 7, "Prompt": "caf\\u00e9?", " COMPLETION ": 1.10}\n',
        json.dumps({"messages": turns("café?", "1.10")}),
        json.dumps({"Messages": turns("café?", "1.10")}).replace("user", "User"),
        json.dumps({"prompt": turns("café?", "1.10")[:1], "completion": turns("café?", "1.10")[1:]}),
    ],
)
def test_one_row_in_every_form(tmp_path, content):
    assert [row.messages for row in read(tmp_path, content)] == [turns("café?", "1.10")]


BAD_ROWS = {
    '{"prompt": "a", "completion": "b"': "not JSON",
    '["a", "b"]': "not one JSON object",
    '{"question": "a", "answer": "b"}': "only: question, answer",
    '{"prompt": "a", "completion": null}': "completion must be text",
    '{"prompt": "a", "completion": "b", "Completion": "c"}': "same key twice",
    '{"prompt": "a", "completion": "b", "tools": [1]}': "tool",
    '{"prompt": "a", "completion": "\\ud83d"}': "half of a character",
    '{"messages": [{"role": "human", "content": "a"}]}': "'human'",
    '{"messages": [{"role": "user", "content": "a"}]}': "end with the assistant",
    '{"messages": [{"role": "user", "content": ["a"]}]}': "not text",
    "[" * 100_000: "nested too deeply",
}


def test_every_bad_row_is_named_with_its_line(tmp_path):
    good, *bad = read(tmp_path, "\n".join([json.dumps(tiny.ROWS[0]), *BAD_ROWS]))
    assert isinstance(good, Row)
    for line, (row, cause) in enumerate(zip(bad, BAD_ROWS.values(), strict=True), start=2):
        assert row.place.endswith(f"rows.jsonl, line {line}")
        assert cause in row.cause


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.jsonl", json.dumps(tiny.ROWS[0]).encode("utf-16"), "not UTF-8"),
        ("rows.json", json.dumps(tiny.ROWS, indent=2), "several lines"),
        ("rows.CSV", "prompt,completion\na,b", "reads JSON Lines"),
        ("rows.jsonl", "x" * (17 << 20), "longer than"),
    ],
    ids=["utf-16", "indented", "csv", "one huge line"],
)
def test_a_file_of_another_kind_gives_one_cause(tmp_path, name, content, cause):
    (problem,) = read(tmp_path, content, name)
    assert cause in problem.cause


TEXT = st.text(st.characters(codec="utf-8"), min_size=1, max_size=20).map(lambda text: f"x{text}")


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3))
def test_loss_falls_where_transformers_marks_the_answers(pairs):
    messages, tokenizer = turns(*(text for pair in pairs for text in pair)), tiny.tokenizer()
    (example,) = encode_row(Row("here", messages), tokenizer, None).examples
    marked = tokenizer.apply_chat_template(
        list(messages), chat_template=MARKED_TEMPLATE, return_assistant_tokens_mask=True
    )
    assert example.input_ids == marked["input_ids"]
    assert [int(label != IGNORED) for label in example.labels] == marked["assistant_masks"]


@given(TEXT, TEXT, st.integers(1, 60))
def test_truncation_accounts_for_every_answer_token(prompt, answer, max_length):
    row, tokenizer = Row("here", turns(prompt, answer)), tiny.tokenizer()
    whole, cut = encode_row(row, tokenizer, None), encode_row(row, tokenizer, max_length)
    assert cut.answer_tokens + cut.cut_answer_tokens == whole.answer_tokens
    assert (cut.cut_answer_tokens == 0) == (max_length >= cut.full_tokens)


def test_a_template_that_rewrites_earlier_answers_trains_each_as_it_was_written():
    thinking = tiny.TEMPLATE.replace(
        "{{ message.content }}", "{{ 'hmm ' if loop.last and message.role == 'assistant' }}{{ message.content }}"
    )
    tokenizer = tiny.tokenizer(thinking)
    examples = encode_row(Row("here", turns("a", "one", "b", "two")), tokenizer, None).examples
    assert [trained_text(tokenizer, example) for example in examples] == ["hmm two<|end|>", "hmm one<|end|>"]


SYSTEM_ONLY_WHILE_PROMPTING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content ~ ': ' if loop.last }}{{ m.content }}]"
    "{% else %} {{ m.content }}<|end|>{% endif %}{% endfor %}"
)
OPENS_ITS_REASONING = tiny.TEMPLATE.replace("assistant\n", "assistant\n<think>\n")


@pytest.mark.parametrize(
    ("template", "answer", "trained"),
    [
        (SYSTEM_ONLY_WHILE_PROMPTING, "yes", " yes<|end|>"),
        (OPENS_ITS_REASONING, "so</think>yes", "so</think>yes<|end|>"),
        (OPENS_ITS_REASONING, "<think>so</think>yes", "so</think>yes<|end|>"),
    ],
)
def test_the_trained_prompt_is_the_one_that_a_server_renders(template, answer, trained):
    tokenizer, messages = tiny.tokenizer(template), [{"role": "system", "content": "Be brief"}, *turns("ok?", answer)]
    (example,) = encode_row(Row("here", tuple(messages)), tokenizer, None).examples
    served = tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
    assert (tokenizer.decode(example.input_ids), trained_text(tokenizer, example)) == (served + trained, trained)


def test_without_a_template_pairs_are_plain_text_and_conversations_are_refused():
    tokenizer = tiny.tokenizer(template=None)
    (example,) = encode_row(Row("here", turns("2+2=", "4")), tokenizer, None).examples
    assert (tokenizer.decode(example.input_ids), trained_text(tokenizer, example)) == ("2+2=4<|end|>", "4<|end|>")
    with pytest.raises(ValueError, match="no chat template"):
        encode_row(Row("here", turns("a", "b", "c", "d")), tokenizer, None)


@given(st.sets(st.text(max_size=5), min_size=2, max_size=40), st.floats(0.01, 0.5))
def test_neither_side_of_a_split_is_empty(keys, fraction):
    assert set() < held_out_keys(keys, fraction) < keys


def test_rows_keep_their_side_as_the_data_grows():
    old, grown = ({f"prompt {n}" for n in range(count)} for count in (200, 5000))
    assert held_out_keys(grown, 0.1) & old == held_out_keys(old, 0.1)
    assert 450 < len(held_out_keys(grown, 0.1)) < 550


def test_no_row_is_lost_and_repeats_stay_on_one_side(tmp_path):
    data = prepare_data(Data(train=tiny.write_rows(tmp_path / "rows.jsonl", tiny.ROWS * 2)), tiny.tokenizer(), 64, [2])
    assert data.source_rows == len(data.train) + len(data.held_out) == 80
    assert not {row.row.prompt_key for row in data.train} & {row.row.prompt_key for row in data.held_out}

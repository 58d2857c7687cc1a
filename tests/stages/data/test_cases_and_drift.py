"""Files of cases, and the comparison of the training data with the live release's."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.gates.drift import drift_facts, profile
from support.models import sorting, tiny
from tunegate.config.pipeline import Data
from tunegate.core.errors import ConfigError
from tunegate.stages.data.cases import read_cases
from tunegate.stages.data.measure import data_change

CASES = [
    {"prompt": "Which order?", "contains": "007", "json_schema": '{"maximum": 9}'},
    {"prompt": "Straße, ja?", "contains": "", "json_schema": '{"type": "object"}'},
]
WRITERS = {
    "cases.jsonl": lambda path: tiny.write_rows(path, CASES),
    "cases.json": lambda path: path.write_text(
        json.dumps([c | {"json_schema": json.loads(c["json_schema"])} for c in CASES])
    ),
    "cases.yaml": lambda path: path.write_text(json.dumps({"cases": CASES})),
    "cases.csv": lambda path: pd.DataFrame(CASES).to_csv(path, index=False),
    "Excel.CSV": lambda path: path.write_text(
        "Our cases\n\n" + pd.DataFrame(CASES).rename(columns=str.title).to_csv(index=False, sep=";") + ";;\n", "utf-16"
    ),
    "cases.parquet": lambda path: pd.DataFrame(CASES).to_parquet(path),
    "cases.xlsx": lambda path: pd.DataFrame(CASES).to_excel(path, index=False),
}


def expectations(path, data=None):
    return [case.expected.model_dump(exclude_defaults=True) for case in read_cases(str(path), data)]


@pytest.mark.parametrize("name", WRITERS)
def test_cases_are_read_from_any_format(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert expectations(tmp_path / name) == [
        {"prompt": "Which order?", "contains": "007", "json_schema": {"maximum": 9}},
        {"prompt": "Straße, ja?", "json_schema": {"type": "object"}},
    ]


def test_a_row_of_data_is_a_case_that_expects_its_answer(tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    path = tiny.write_rows(tmp_path / "cases.jsonl", [{"messages": turns}, {"text": "e", "category": "f"}])
    data = Data(train=str(path), system="Be brief.", columns={"prompt": "text", "completion": "category"})
    assert expectations(path, data) == [{"prompt": "c", "exact": "d"}, {"prompt": "e", "exact": "f"}]
    assert [turn["content"] for turn in read_cases(str(path), data)[0].messages] == ["Be brief.", "a", "b", "c"]


def test_an_answer_that_is_marked_as_bad_is_not_expected(tmp_path):
    rows = [{"prompt": "a", "completion": "b", "label": False}, {"prompt": "c", "completion": "d", "label": True}]
    assert expectations(tiny.write_rows(tmp_path / "cases.jsonl", rows), None) == [{"prompt": "c", "exact": "d"}]


def test_a_row_of_a_hosted_service_is_a_case_too(tmp_path):
    vertex = {"contents": [{"role": "user", "parts": [{"text": "a"}]}, {"role": "model", "parts": [{"text": "b"}]}]}
    bedrock = {"messages": [{"role": "user", "content": [{"text": "c"}]}], "contains": "d"}
    path = tiny.write_rows(tmp_path / "cases.jsonl", [vertex, bedrock])
    assert expectations(path) == [{"prompt": "a", "exact": "b"}, {"prompt": "c", "contains": "d"}]


QUESTION = {"role": "user", "content": "Which?"}


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Classify", "input": "my card"}, "Classify\n\nmy card"),
        ({"messages": [QUESTION]}, "Which?"),
        ({"messages": [QUESTION, {"role": "assistant", "content": "The card."}]}, "Which?"),
        ({"conversations": [{"from": "human", "value": "Which?"}]}, "Which?"),
        ({"text": "Which?"}, "Which?"),
    ],
)
def test_an_expectation_goes_with_any_form_of_prompt(tmp_path, row, prompt):
    path = tiny.write_rows(tmp_path / "cases.jsonl", [row | {"contains": "card"}])
    data = Data(train=str(path), columns={"prompt": "text", "completion": "category"})
    assert expectations(path, data) == [{"prompt": prompt, "contains": "card"}]


@pytest.mark.parametrize(("rest", "words"), [("contains: a, patern: b", "pattern may be"), ("exact: 1.10", "quotes")])
def test_yaml_loses_no_expectation_silently(tmp_path, rest, words):
    (tmp_path / "cases.yaml").write_text(f"- {{prompt: Hi, {rest}}}")
    with pytest.raises(ConfigError, match=words):
        read_cases(str(tmp_path / "cases.yaml"), None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prompt,contains\nHi,\n", "line 2.*expects nothing"),
        ("prompt,pattern\nHi,(\n", "line 2.*regular expression"),
        ("prompt,json_schema\nHi,{\n", "line 2.*no case"),
        ("prompt,contains\n", "no cases"),
        ("prompt\nHi\n", "no case"),
    ],
)
def test_a_bad_case_is_named(tmp_path, text, words):
    (tmp_path / "cases.csv").write_text(text)
    with pytest.raises(ConfigError, match=words):
        read_cases(str(tmp_path / "cases.csv"), None)


PAIRS = st.lists(st.tuples(st.sampled_from("abcdef"), st.sampled_from("abc")), min_size=1, max_size=12)


@given(PAIRS, PAIRS)
def test_rows_are_counted_as_sets_count_them(new, old):
    change = data_change(*(profile({"prompt": p, "completion": c} for p, c in rows) for rows in (new, old)), "run")
    shared = {prompt for prompt, _ in new} & {prompt for prompt, _ in old}
    assert change.gained_rows == sum(prompt not in shared for prompt, _ in new)
    assert change.lost_rows == sum(prompt not in shared for prompt, _ in old)
    assert change.changed_answers == len(shared - {prompt for prompt, _ in set(new) & set(old)})


def tickets(rows, **options):
    return [
        row | {"completion": json.dumps({"team": row["completion"], "n": row["prompt"]}, **options)} for row in rows
    ]


MORE = [row | {"prompt": f"and {row['prompt']}"} for row in sorting.ROWS]
DATED = [
    row | {"completion": json.dumps({"day": f"2026-03-{1 + n // 10:02}", "team": "ab"[n % 2]})}
    for n, row in enumerate(sorting.ROWS)
]
HARMLESS = {
    "a window of days moved on": {"rows": DATED[10:], "live": DATED[:-10]},
    "sorted": {"rows": sorting.ROWS[::-1]},
    "grown": {"rows": sorting.ROWS + MORE},
    "a few corrected": {"rows": sorting.shuffled()[:8] + sorting.ROWS[8:]},
    "a new system prompt": {"system": "Sort it."},
    "JSON laid out anew": {"rows": tickets(sorting.ROWS, indent=1, sort_keys=True), "live": tickets(sorting.ROWS)},
    "only the new rows, to go on from an adapter": {"rows": MORE[:20], "starts_from": "adapter"},
}


@pytest.mark.parametrize("change", HARMLESS)
def test_ordinary_changes_raise_no_alarm(gate, tmp_path, change):
    report = gate.judge(drift_facts(tmp_path, **HARMLESS[change]))
    assert (report.findings, report.not_checked) == ([], [])


def test_a_class_lost_from_a_json_field_is_named(gate, tmp_path):
    (error,) = gate.judge(drift_facts(tmp_path, tickets(sorting.without("west")), tickets(sorting.ROWS))).errors
    assert '40 rows with "west" as the field team, and this data has 0' in error.message

"""Every supported file format and row form gives the same training rows."""

import csv
import datetime
import gzip
import io
import json
import os

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.models import tiny
from support.models.tiny import command
from support.standin import hub_server
from tunegate.stages.data.read.data_files import of_split
from tunegate.stages.data.read.reader import read_rows
from tunegate.stages.data.read.records import Skipped
from tunegate.stages.data.rows import Row

PAIRS = [("café, bitte?", "007"), ('Say "NA"; now', "NA"), ("two\nlines", "1.10"), ("null", "true")]
RECORDS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
HEADER = ("prompt", "completion")


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def separated(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    """A cell may be (value, number format)."""
    book, content = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for number, row in enumerate(rows, start=1):
            for column, cell in enumerate(row, start=1):
                value, shown = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(number, column, value).number_format = shown
    book.save(content)
    return content.getvalue()


def chats(role="role", content="content", names=("user", "assistant")):
    return [[{role: name, content: text} for name, text in zip(names, pair, strict=True)] for pair in PAIRS]


def read(tmp_path, name, content, **columns):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(path, name, tuple(columns.items())))


def pairs_of(found):
    assert [row for row in found if not isinstance(row, Row | Skipped)] == []
    return [tuple(turn["content"] for turn in row.messages) for row in found if isinstance(row, Row)]


SAVED = {
    "a.jsonl": lines(RECORDS),
    "windows.JSONL": "\ufeff\r\n" + lines(RECORDS).replace("\n", "\r\n\r\n"),
    "powershell.jsonl": lines(RECORDS).encode("utf-16"),
    "bare values.jsonl": lines(RECORDS).replace('"1.10"', "1.10").replace('"true"', "true"),
    "a.jsonl.gz": gzip.compress(lines(RECORDS).encode()),
    "lines.txt.gz": gzip.compress(lines(RECORDS).encode()),
    "lines.json": lines(RECORDS),
    "list.json": json.dumps(RECORDS),
    "indented list.jsonl": json.dumps(RECORDS, indent=2),
    "from jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=2),
    "keys.jsonl": lines({"id": 7, "Question": prompt, " ANSWER ": answer} for prompt, answer in PAIRS),
    "alpaca.json": json.dumps([{"instruction": p, "input": "", "output": a, "text": "both"} for p, a in PAIRS]),
    "messages.jsonl": lines({"Messages": turns} for turns in chats(names=("User", "assistant"))),
    "sharegpt.json": json.dumps([{"conversations": turns} for turns in chats("from", "value", ("human", "gpt"))]),
    "turns.jsonl": lines({"prompt": turns[:1], "completion": turns[1:]} for turns in chats()),
    "parts.jsonl": lines(
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]}
        for turns in chats()
    ),
    "a.csv": separated([HEADER, *PAIRS]),
    "a.tsv": separated([HEADER, *PAIRS], delimiter="\t"),
    "excel.CSV": "\ufeffsep=;\r\n" + separated([("Prompt ", "COMPLETION", ""), (), *PAIRS, ("", "")], delimiter=";"),
    "unicode text.txt": separated([HEADER, *PAIRS], delimiter="\t").replace("two\n", "two\r\n").encode("utf-16"),
    "title.csv": separated([("Text",), ("Exported on", "Monday"), (), HEADER, *PAIRS[:2], HEADER, *PAIRS[2:]]),
    "typed.csv": separated([HEADER, *PAIRS], quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "pandas.csv": pd.DataFrame({"messages": chats()}).to_csv(),
    "turns.csv": pd.DataFrame([{"prompt": turns[:1], "completion": turns[1:]} for turns in chats()]).to_csv(),
    "missing.json": json.dumps([{"question": p, "input": float("nan"), "answer": a} for p, a in PAIRS]),
    "a.parquet": pd.DataFrame(RECORDS).to_parquet(),
    "messages.parquet": pd.DataFrame({"messages": chats()}).to_parquet(),
    "a.xlsx": workbook(Rows=[HEADER, *PAIRS]),
    "by hand.xlsx": workbook(
        Notes=[["Ask Ann"]],
        train=[
            ["Our tickets"],
            [],
            [None, "Question", "Answer", "Seen"],
            [None, PAIRS[0][0], (7, "000"), (datetime.date(2026, 1, 2), "d/m/yy")],
            [],
            [None, *PAIRS[1]],
            [None, PAIRS[2][0], (1.1, "0.00")],
            [None, *PAIRS[3]],
        ],
        test=[HEADER, ("other", "row")],
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert pairs_of(read(tmp_path, name, SAVED[name])) == PAIRS


def test_what_is_passed_over_is_said(tmp_path):
    skipped = [
        row.what
        for name in ("title.csv", "by hand.xlsx")
        for row in read(tmp_path, name, SAVED[name])
        if isinstance(row, Skipped)
    ]
    assert {"title.csv, line 2, above the header", "title.csv, line 7, the header again"} < set(skipped)
    assert {"by hand.xlsx, sheet test", "by hand.xlsx, column Seen"} < set(skipped)


CELL = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), max_size=12)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(CELL.map("q{}".format), CELL), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_what_a_writer_wrote_is_read_back(tmp_path, pairs, separator):
    assert pairs_of(read(tmp_path, "a.csv", separated([HEADER, *pairs], delimiter=separator))) == pairs
    records = [dict(zip(HEADER, pair, strict=True)) for pair in pairs]
    assert pairs_of(read(tmp_path, "a.json", json.dumps(records, indent=1))) == pairs


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.sampled_from(list(SAVED)), st.data())
def test_a_damaged_file_never_raises(tmp_path, name, data):
    content = bytearray(SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.sampled_from(b'"{[,\n\xff\x00'))
    assert read(tmp_path, name, bytes(content))


def test_columns_are_mapped_and_alpacas_parts_are_joined(tmp_path):
    mapped = read(tmp_path, "a.csv", "Frage;Antwort;answer\nwer?;ich;x\n", prompt="frage", completion="Antwort")
    alpaca = {"instruction": "Add", "input": "1 2", "output": "3", "system": "Be brief", "history": [["Hi", "Ho"]]}
    assert pairs_of(mapped) == [("wer?", "ich")]
    assert pairs_of(read(tmp_path, "a.jsonl", lines([alpaca]))) == [("Be brief", "Hi", "Ho", "Add\n\n1 2", "3")]
    assert pairs_of(read(tmp_path, "a.csv", "text\nOne, two\nthree\n")) == [("One, two",), ("three",)]


BAD_ROWS = {
    '{"prompt": "a", "completion": "b"': "not JSON",
    '["a", "b"]': "not one JSON object",
    '{"frage": "a", "antwort": "b"}': "only: frage, antwort. To use these, name them in data.columns",
    '{"question": "a", "answer": "b", "response": "c"}': "could be response or answer",
    '{"text": "a", "answer": "b"}': "data.columns",
    '{"prompt": "a", "completion": null}': "completion must be text",
    '{"prompt": "a", "completion": "b", "Completion": "c"}': "same key twice",
    '{"prompt": "a", "completion": "b", "tools": [1]}': "needs a function with a name",
    '{"prompt": "a", "completion": "\\ud83d"}': "half of a character",
    '{"messages": [{"role": "critic", "content": "a"}]}': "'critic'",
    '{"messages": [{"role": "user", "content": "a"}]}': "end with the assistant",
    '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}': "must be text",
    "[" * 100_000: "nested too deeply",
}


def test_every_bad_row_is_named_with_its_line(tmp_path):
    good, *bad = read(tmp_path, "rows.jsonl", "\n".join([json.dumps(tiny.ROWS[0]), *BAD_ROWS]))
    assert isinstance(good, Row)
    for line, (row, cause) in enumerate(zip(bad, BAD_ROWS.values(), strict=True), start=2):
        assert (row.place, cause in row.cause) == (f"rows.jsonl, line {line}", True), row


BAD_FILES = {
    "code page.csv": (SAVED["a.csv"].encode("cp1252"), "line 2", "save the file as UTF-8"),
    "unquoted.csv": ('prompt,completion\n"a\nb",c\nd,Yes, please\n', "line 4", "3 cells"),
    "spare column.csv": ("prompt,completion,tag\na,b,\nHi, there,Hello,\n", "line 3", "4 cells"),
    "swapped.csv": ("prompt,completion\na,b\nCompletion,Prompt\n", "line 3", "another order"),
    "formula.xlsx": (workbook(A=[HEADER, ('="a"&"b"', "=1+1")]), "row 2", "without a result"),
    "open quote.csv": ('prompt,completion\na,b\nc,"d\ne,f\n', "line 3", "quotes do not pair up"),
    "no header.csv": ("a;b\nc;d\n", "csv", "only: a, b"),
    "twice.csv": ("prompt,answer,Answer\na,b,c\n", "csv", "same key twice"),
    "cut.json": (json.dumps(RECORDS, indent=2)[:-30], "line 16", "not JSON"),
    "unclosed.json": (json.dumps(RECORDS)[:-1], "line 1", "ends before its list"),
    "date.xlsx": (workbook(A=[HEADER, ("when?", (datetime.date(2026, 1, 2), "d-mmm"))]), "row 2", "cell B2"),
    "error.xlsx": (workbook(A=[HEADER, ("what?", "#N/A")]), "row 2", "holds the error"),
    "renamed.xlsx": (SAVED["a.csv"], "xlsx", "cannot be read as .xlsx"),
    "renamed.parquet": (SAVED["a.csv"], "parquet", "cannot be read as .parquet"),
    "old.xls": ("", "xls", "save it as"),
    "huge.jsonl": ("x" * (17 << 20), "line 1", "longer than"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_an_ambiguous_or_broken_file_gives_its_place_and_cause(tmp_path, name):
    content, place, cause = BAD_FILES[name]
    (problem,) = (row for row in read(tmp_path, name, content) if not isinstance(row, Row | Skipped))
    assert (problem.place.endswith(place), cause in problem.cause) == (True, True), problem


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    files = {
        "train-1.csv": pd.DataFrame(tiny.ROWS[:25]).to_csv(index=False).encode(),
        "train-2.parquet": pd.DataFrame(tiny.ROWS[25:]).to_parquet(),
        "test.jsonl": lines(RECORDS).encode(),
        "README.md": b"Ours",
        "~$open.xlsx": b"",
    }
    for name, content in files.items():
        (tmp_path / "data" / name).write_bytes(content)
    return tmp_path / "data"


def test_a_folder_and_a_prefix_give_the_rows_of_one_file(folder, s3, tmp_path):
    for path in folder.iterdir():
        s3.upload_file(str(path), "models", f"data/{path.name}")
    whole = tiny.prepared(train=tiny.write_rows(tmp_path / "rows.jsonl"))
    for source in (folder, "s3://models/data", "s3://models/data/"):
        data = tiny.prepared(train=source)
        assert (data.digest, data.unreadable) == (whole.digest, [])
        assert [name.rpartition("/")[2] for name in data.skipped] == ["README.md", "test.jsonl"]
        both = tiny.prepared(train=source, held_out=source)
        assert (len(both.train), len(both.held_out)) == (40, 4)
    (folder / "test.jsonl").rename(folder / "mine.jsonl")
    assert len(tiny.prepared(train=folder, held_out=folder / "mine.jsonl").train) == 40
    assert "S3 has nothing" in tiny.prepared(train="s3://models/gone").unreadable[0].cause


def test_files_named_for_testing_are_not_trained_on():
    names = ["data.jsonl", "test.jsonl", "TestData.csv", "test/train_ticket.csv", "latest.csv", "train_dev.csv"]
    assert of_split(names, held_out=False) == ["data.jsonl", "latest.csv", "train_dev.csv"]
    assert of_split(["test.jsonl"], held_out=False) == ["test.jsonl"]


def test_a_hub_dataset_is_read_at_its_commit(base, folder, tmp_path):
    tiny.write_pipeline(tmp_path, base)
    with hub_server.serving("acme/tickets", {"v2": folder}) as (url, sent):
        env = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hf")}
        done = command("plan", "--set", "data={train: acme/tickets, revision: v2}", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "40 rows of prompt and completion" in done.stdout
    assert f"hf://datasets/acme/tickets at {hub_server.commit_of('v2')[:8]}" in done.stdout
    assert f"«{tiny.ANSWER}<|end|>»" in done.stdout
    assert set(sent) == {"train-1.csv", "train-2.parquet"}

"""Reads JSON Lines, and JSON documents that hold a list of rows. The content decides which, and not the file's name."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunegate.stages.data.read import records
from tunegate.stages.data.read.captured import from_sagemaker
from tunegate.stages.data.read.columns import ColumnMapping, find_parts

MAX_DOCUMENT_CHARACTERS = 512 << 20
SPACE = re.compile(r"\s*")
# A file is one document if it starts with a list, or with an object that continues past the first line.
DOCUMENT = re.compile(r'\s*(\[|\{\s*\n|\{\s*"\w+"\s*:\s*\[\s*\n)')


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it has the same key twice")
    return found


# NaN is how pandas writes a missing value.
DECODER = json.JSONDecoder(
    parse_int=records.NumberText,
    parse_float=records.NumberText,
    parse_constant=lambda _: None,
    object_pairs_hook=_object_without_repeats,
)


def _as_unusable(error: Exception) -> records.Unusable:
    if isinstance(error, json.JSONDecodeError):
        return records.Unusable(f"it is not JSON ({error.msg}, column {error.colno})")
    return records.Unusable("it is nested too deeply" if isinstance(error, RecursionError) else str(error))


def read_json(path: Path, columns: ColumnMapping) -> records.Records:
    with records.open_text(path) as stream:
        start = stream.read(records.MAX_LINE_CHARACTERS)
    is_one_long_object = len(start) == records.MAX_LINE_CHARACTERS and start[0] == "{" and "\n" not in start
    for record in _document(path) if DOCUMENT.match(start) or is_one_long_object else _lines(path):
        if isinstance(record.values, dict) and "captureData" in record.values:
            yield _captured_row(record)
        else:
            yield from _unwrapped(record, columns)


def _captured_row(record: records.Record) -> records.Record | records.Skipped:
    """Read a record of SageMaker's data capture as the line that a local endpoint would have written for it."""
    try:
        return records.Record(record.place, DECODER.decode(json.dumps(from_sagemaker(record.values))))
    except ValueError as error:
        return records.Skipped(f"{record.place}, {error}")


def _unwrapped(record: records.Record, columns: ColumnMapping) -> Iterator[records.Record]:
    """Yield the rows inside a wrapper such as {"data": [...]}, or the record itself if it is not a wrapper."""
    values = record.values if isinstance(record.values, dict) else {}
    try:
        find_parts(tuple(values), columns)
    except ValueError:
        lists = [key for key, value in values.items() if value and isinstance(value, list)]
        if len(lists) == 1 and lists[0] in ("data", "rows", "train", "examples", "items", "records"):
            rows = enumerate(values[lists[0]], start=1)
            yield from (records.Record(f"{record.place}, row {number} of {lists[0]}", row) for number, row in rows)
            return
    yield record


def _lines(path: Path) -> Iterator[records.Record]:
    number = 0
    with records.open_text(path) as stream:
        try:
            for number, line in enumerate(records.lines_of(stream), start=1):
                if not line.isspace():
                    try:
                        values = DECODER.decode(line)
                    except (ValueError, RecursionError) as error:
                        values = _as_unusable(error)
                    yield records.Record(f"line {number}", values)
        except ValueError as error:
            yield records.Record(f"line {number + 1}", _as_unusable(error))


def _document(path: Path) -> Iterator[records.Record]:
    """Parse a JSON document one row at a time, so that each row has a line number and only one is held as objects."""
    with records.open_text(path) as stream:
        text = stream.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        cause = f"one JSON document may have {MAX_DOCUMENT_CHARACTERS:,} characters: use JSON Lines"
        yield records.Record("", records.Unusable(cause))
        return

    def after_space(start: int) -> int:
        return SPACE.match(text, start).end()  # type: ignore[union-attr]

    position = after_space(0)
    line = 1
    counted = 0  # Line breaks have been counted up to this position.
    in_list = False
    try:
        while position < len(text):
            if text[position] == ("]" if in_list else "["):
                position = after_space(position + 1)
                in_list = not in_list
                continue
            line += text.count("\n", counted, position)
            counted = position
            values, end = DECODER.raw_decode(text, position)
            yield records.Record(f"line {line}", values)
            position = after_space(end)
            if in_list and text.startswith(",", position):
                position = after_space(position + 1)
        if in_list:
            raise ValueError("the file ends before its list does")
    except (ValueError, RecursionError) as error:
        yield records.Record(f"line {getattr(error, 'lineno', line)}", _as_unusable(error))

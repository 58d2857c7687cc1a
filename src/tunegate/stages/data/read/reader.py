"""Reads data files into rows. No row is dropped silently: one that cannot be used is reported with the cause."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tunegate.core.errors import StageFailed, TransientFailure
from tunegate.core.privacy import Quoting
from tunegate.core.yaml_file import starts_with_fence
from tunegate.stages.data.read.columns import ColumnMapping, find_parts, unused_keys
from tunegate.stages.data.read.data_files import SUFFIXES, Source, find_files, suffix_of
from tunegate.stages.data.read.forms import may_be_mark, to_row, unwanted_mark
from tunegate.stages.data.read.hosted_forms import plain_record
from tunegate.stages.data.read.json_files import read_json
from tunegate.stages.data.read.records import Record, Records, Skipped, Unusable, open_text
from tunegate.stages.data.read.sheets import read_separated, read_workbook
from tunegate.stages.data.rows import Row
from tunegate.stages.data.tables import LeftOut, Unreadable

UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".zip", ".pdf", ".docx", ".pkl")
MAX_UNREADABLE_ROWS = 1000


@dataclass(kw_only=True)
class ReadingNotes:
    """All that was met in the sources besides rows."""

    unreadable: list[Unreadable] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    commits: dict[str, str] = field(default_factory=dict)
    """The commit of each source that is on the Hub."""


def _without_nulls(value: Any) -> Any:
    """Drop null keys and turn NaN into None. Parquet pads each object in a column with the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _read_parquet(path: Path, columns: ColumnMapping) -> Records:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as table:
        names = tuple(table.schema_arrow.names)
        try:
            used = list(dict.fromkeys([*find_parts(names, columns).values(), *filter(may_be_mark, names)]))
        except ValueError as error:
            yield Record("", Unusable(str(error)))
            return
        yield from (Skipped(f"column {name}") for name in unused_keys(names, columns) if name not in used)
        rows = (row for batch in table.iter_batches(1000, columns=used) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield Record(f"row {number}", {key: _without_nulls(value) for key, value in row.items()})


def read_records(path: Path, suffix: str, columns: ColumnMapping, *, held_out: bool) -> Records:
    try:
        if suffix in UNSUPPORTED_SUFFIXES:
            yield Record("", Unusable(f"{suffix} files are not read: save it as one of {', '.join(SUFFIXES)}"))
        elif suffix == ".parquet":
            yield from _read_parquet(path, columns)
        elif suffix in (".xlsx", ".xlsm"):
            yield from read_workbook(path, columns, held_out=held_out)
        else:
            yield from _read_text(path, suffix, columns)
    except Exception as error:  # Each library raises its own errors for a damaged file.
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
        yield Record("", Unusable(f"it cannot be read as {suffix or 'JSON'} ({cause})"))


def _read_text(path: Path, suffix: str, columns: ColumnMapping) -> Records:
    with open_text(path) as stream:
        start = stream.read(100)
    if starts_with_fence(start):
        yield Record("", Unusable("it was copied with its Markdown code fence: remove the ``` lines"))
    elif suffix in (".csv", ".tsv") or (suffix == ".txt" and not start.lstrip().startswith(("{", "["))):
        yield from read_separated(path, columns)
    else:
        yield from read_json(path, columns)


def mark_of(record: Mapping[str, Any], columns: ColumnMapping) -> str | None:
    """Return the key that marks the record as a bad example, if one does."""
    if not (unused := unused_keys(tuple(record), columns)):
        return None
    parts = find_parts(tuple(record), columns)
    answer = next(part for part in ("messages", "completion", "text", "chosen") if part in parts)
    return unwanted_mark({key: record[key] for key in unused}, parts[answer], is_named=answer in dict(columns))


def read_rows(
    path: Path,
    label: str,
    columns: ColumnMapping = (),
    *,
    held_out: bool = False,
    system: str | None = None,
    wants_pairs: bool = False,
) -> Iterator[Row | Unreadable | Skipped | LeftOut]:
    unused: set[str] = set()
    for record in read_records(path, suffix_of(label), columns, held_out=held_out):
        if isinstance(record, Skipped):
            yield Skipped(f"{label}, {record.what}")
            continue
        place = f"{label}, {record.place}" if record.place else label
        try:
            values = record.values if columns else plain_record(record.values)
            row = to_row(place, values, columns, system, wants_pairs=wants_pairs)
            mark = mark_of(values, columns)
            yield LeftOut(place, "row", mark) if mark else row
            for key in unused_keys(tuple(values), columns):
                is_capture = key == "capture" and isinstance(values[key], dict)
                if key not in unused and key != mark and not is_capture:
                    unused.add(key)
                    yield Skipped(f"{label}, column {key}")
        except ValueError as error:
            yield Unreadable(place, str(error))
        except RecursionError:
            yield Unreadable(place, "it is nested too deeply")


def read_source(
    source: Source, columns: ColumnMapping, notes: ReadingNotes, *, system: str | None, wants_pairs: bool
) -> Iterator[Row]:
    """Yield the rows of all the source's files, and add all else to `notes`."""
    read = partial(read_rows, held_out=source.held_out, system=system, wants_pairs=wants_pairs)
    try:
        with find_files(source) as listing:
            notes.skipped += [f"{source.address.rstrip('/')}/{name}" for name in listing.left_out]
            if listing.commit:
                notes.commits[source.address] = listing.commit
            for file in listing.files:
                for row in read(file.fetch(), file.label, columns):
                    if isinstance(row, Row):
                        yield row
                    elif isinstance(row, Skipped):
                        notes.skipped.append(Quoting(row.what, f"a part of {file.label}"))
                    elif isinstance(row, LeftOut):
                        notes.left_out.append(row)
                    else:
                        notes.unreadable.append(row)
                    if len(notes.unreadable) >= MAX_UNREADABLE_ROWS:
                        return
    except TransientFailure:
        raise
    except StageFailed as error:
        cause = error.report.errors[0]
        words = f"{cause.message} {cause.remedy.removesuffix('.')}"  # They are about the source, and quote no row.
        notes.unreadable.append(Unreadable(cause.subject, Quoting(words, words)))

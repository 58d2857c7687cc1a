"""Reads CSV and TSV files. Every cell is kept as text."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tunegate.data.columns import AmbiguousColumns, ColumnMapping
from tunegate.data.header import HEADER_ROWS, Line, find_header, records_below_header
from tunegate.data.records import MAX_LINE_CHARACTERS, Record, Records, Unusable, lines_of, open_text

SEPARATORS = ",;\t|"


def _parse_lines(path: Path, separator: str, *, skip_spaces: bool) -> Iterator[Line]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    with open_text(path) as stream:
        reader = csv.reader(lines_of(stream), delimiter=separator, skipinitialspace=skip_spaces, strict=True)
        number = 1
        while True:
            try:
                yield number, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield number, Unusable(f"its quotes do not pair up ({error}): quote the cell, and double those within")
            except ValueError as error:
                yield number, Unusable(str(error))
                return
            number = reader.line_num + 1


def read_separated(path: Path, columns: ColumnMapping) -> Records:
    """Read a file with the separator that gives the widest usable header, and then the fewest malformed rows."""
    candidates = []
    refusals = []
    for separator in SEPARATORS:
        start = list(islice(_parse_lines(path, separator, skip_spaces=True), HEADER_ROWS))
        try:
            number, header = find_header(start, columns)
        except ValueError as error:
            width = max((len(cells) for _, cells in start[:5] if not isinstance(cells, Unusable)), default=0)
            refusals.append((isinstance(error, AmbiguousColumns), width, str(error)))
            continue
        records = records_below_header(start, number, header, "line")
        malformed_rows = sum(isinstance(record, Record) and isinstance(record.values, Unusable) for record in records)
        candidates.append((-len(header), malformed_rows, SEPARATORS.index(separator), number, header))
    if not candidates:
        yield Record("", Unusable(f"it has no header that can be used: {max(refusals)[2]}"))
        return
    *_, choice, number, header = min(candidates)
    # Spaces after a separator belong to the cell, unless the header has them too.
    skip_spaces = (number, header) not in islice(_parse_lines(path, SEPARATORS[choice], skip_spaces=False), HEADER_ROWS)
    yield from records_below_header(
        _parse_lines(path, SEPARATORS[choice], skip_spaces=skip_spaces), number, header, "line"
    )

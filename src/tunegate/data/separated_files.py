"""CSV and TSV. Cells stay text."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tunegate.data.columns import Ambiguous, Mapped
from tunegate.data.header import HEADER_ROWS, Line, find_header, under_header
from tunegate.data.records import MAX_LINE_CHARACTERS, Record, Records, Unusable, lines_of, open_text

SEPARATORS = ",;\t|"


def _separated(path: Path, separator: str, *, spaced: bool) -> Iterator[Line]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    with open_text(path) as stream:
        reader, number = csv.reader(lines_of(stream), delimiter=separator, skipinitialspace=spaced, strict=True), 1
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


def read_separated(path: Path, mapped: Mapped) -> Records:
    """The separator is the one under which there is a header, and the fewest rows fail to fit it."""
    readings, refusals = [], []
    for separator in SEPARATORS:
        start = list(islice(_separated(path, separator, spaced=True), HEADER_ROWS))
        try:
            number, header = find_header(start, mapped)
        except ValueError as error:
            width = max((len(cells) for _, cells in start[:5] if not isinstance(cells, Unusable)), default=0)
            refusals.append((isinstance(error, Ambiguous), width, str(error)))
            continue
        records = under_header(start, number, header, "line")
        misfits = sum(isinstance(record, Record) and isinstance(record.values, Unusable) for record in records)
        readings.append((-len(header), misfits, SEPARATORS.index(separator), number, header))
    if not readings:
        yield Record("", Unusable(f"it has no header that can be used: {max(refusals)[2]}"))
        return
    *_, choice, number, header = min(readings)
    # Spaces after a separator belong to the cell, unless the header has them too.
    spaced = (number, header) not in islice(_separated(path, SEPARATORS[choice], spaced=False), HEADER_ROWS)
    yield from under_header(_separated(path, SEPARATORS[choice], spaced=spaced), number, header, "line")

"""Finds the header of a table, and turns the rows below it into records."""

from collections.abc import Iterable, Sequence
from typing import Any

from tunegate.data.columns import AmbiguousColumns, ColumnMapping, find_parts, normalize_name
from tunegate.data.records import Record, Records, Skipped, Unusable

HEADER_ROWS = 50

Line = tuple[int, Sequence[Any] | Unusable]
"""A row of a table: the number of the line on which it starts, and its cells."""


def _is_blank(cells: Sequence[Any]) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)


def find_header(start: Sequence[Line], columns: ColumnMapping) -> tuple[int, list[str]]:
    """Return the number and cells of the first line that has usable column names, or raise ValueError."""
    rows = [(number, list(map(str, cells))) for number, cells in start if not isinstance(cells, Unusable)]
    text_only_headers = []
    for number, cells in rows:
        try:
            if find_parts(tuple(cells), columns).keys() != {"text"}:
                return number, cells
            # A lone "text" could be a title, so look for a better header first.
            text_only_headers.append((number, cells))
        except AmbiguousColumns:
            raise
        except ValueError:
            continue
    if not text_only_headers:
        widest = max((cells for _, cells in rows), key=lambda cells: sum(map(bool, cells)), default=[])
        find_parts(tuple(widest), columns)  # This raises the error that says which columns are missing.
    return text_only_headers[0]


def records_below_header(lines: Iterable[Line], header_line: int, header: list[str], unit: str) -> Records:
    """Yield a record for each row below the header. `unit` is what a row is called in messages, such as "line"."""
    width = max(position for position, name in enumerate(header) if name.strip()) + 1
    names = list(map(normalize_name, header[:width]))
    max_cells = None
    for number, cells in lines:
        place = f"{unit} {number}"
        if isinstance(cells, Unusable):
            yield Record(place, cells)
        elif _is_blank(cells) or number == header_line:
            continue
        elif number < header_line or list(map(normalize_name, cells[:width])) == names:
            yield Skipped(f"{place}, {'above the header' if number < header_line else 'the header again'}")
        elif sorted(map(normalize_name, cells[:width])) == sorted(names):
            yield Record(place, Unusable("it is the header again, in another order: keep such parts in separate files"))
        elif unit == "line" and (not _is_blank(cells[width:]) or len(cells) > (max_cells or len(cells))):
            cause = f"it has {len(cells)} cells, and the header {width}: put a cell that holds the separator in quotes"
            yield Record(place, Unusable(cause))
        else:
            max_cells = max_cells or max(len(cells), len(header))  # Some programs end every row with a separator.
            yield Record(place, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False)))

"""Finds a table's header, and pairs the rows under it with its names."""

from collections.abc import Iterable, Sequence
from typing import Any

from tunegate.data.columns import Ambiguous, Mapped, find_parts, fold
from tunegate.data.records import Record, Records, Skipped, Unusable

HEADER_ROWS = 50

Line = tuple[int, Sequence[Any] | Unusable]
"""The number of a row's first line, and its cells."""


def _is_blank(cells: Sequence[Any]) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)


def find_header(start: Sequence[Line], mapped: Mapped) -> tuple[int, list[str]]:
    """The first row whose cells name a row's parts. Raises ValueError without one."""
    rows = [(number, list(map(str, cells))) for number, cells in start if not isinstance(cells, Unusable)]
    plain = []
    for number, cells in rows:
        try:
            if find_parts(tuple(cells), mapped).keys() != {"text"}:
                return number, cells
            plain.append((number, cells))  # it could be a title
        except Ambiguous:
            raise
        except ValueError:
            continue
    if not plain:
        widest = max((cells for _, cells in rows), key=lambda cells: sum(map(bool, cells)), default=[])
        find_parts(tuple(widest), mapped)  # for its refusal
    return plain[0]


def under_header(lines: Iterable[Line], header_line: int, header: list[str], unit: str) -> Records:
    width = max(position for position, name in enumerate(header) if name.strip()) + 1
    names, most_cells = list(map(fold, header[:width])), None
    for number, cells in lines:
        place = f"{unit} {number}"
        if isinstance(cells, Unusable):
            yield Record(place, cells)
        elif _is_blank(cells) or number == header_line:
            continue
        elif number < header_line or list(map(fold, cells[:width])) == names:
            yield Skipped(f"{place}, {'above the header' if number < header_line else 'the header again'}")
        elif sorted(map(fold, cells[:width])) == sorted(names):
            yield Record(place, Unusable("it is the header again, in another order: keep such parts in separate files"))
        elif unit == "line" and (not _is_blank(cells[width:]) or len(cells) > (most_cells or len(cells))):
            cause = f"it has {len(cells)} cells, and the header {width}: put a cell that holds the separator in quotes"
            yield Record(place, Unusable(cause))
        else:
            most_cells = most_cells or max(len(cells), len(header))  # some programs end every row in a separator
            yield Record(place, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False)))

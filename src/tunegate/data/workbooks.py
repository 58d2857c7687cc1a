"""Reads xlsx workbooks. Each cell is read as the text that a spreadsheet displays for it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from tunegate.data.columns import AmbiguousColumns, ColumnMapping
from tunegate.data.header import HEADER_ROWS, Line, find_header, records_below_header
from tunegate.data.records import Record, Records, Skipped, Unusable
from tunegate.data.sources import of_split

MAX_WORKBOOK_BYTES = 2 << 30
MAX_COLUMNS = 1000


def _displayed_text(cell: Any, formula_cell: Any) -> str | Unusable:
    """Return the text that a spreadsheet displays for a cell, or Unusable if that depends on the locale."""
    value = cell.value
    pattern = cell.number_format
    if cell.data_type == "e":
        return Unusable(f"cell {cell.coordinate} holds the error {value}")
    if value is None and cell.data_type == "n" and formula_cell.data_type == "f":
        return Unusable(
            f"cell {formula_cell.coordinate} is a formula without a result: open and save it in a spreadsheet"
        )
    if value is None or isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n", "\n", value or "")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and pattern in ("General", "@"):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if isinstance(value, int | float) and (digits := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", pattern)):
        places = len(digits[2] or "")
        number = (Decimal(str(value)) * (100 if digits[3] else 1)).quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP)
        return f"{number:0{len(pattern) - len(digits[3])}.{places}f}{digits[3]}"
    if isinstance(value, datetime.date) and pattern.replace("\\", "").removesuffix(";@") == "yyyy-mm-dd":
        return f"{value:%Y-%m-%d}"
    return Unusable(f"cell {cell.coordinate} is a number or date shown as {pattern}: format it as Text, and retype it")


def _sheet_lines(sheet: Any, formulas: Any) -> Iterator[Line]:
    """Yield the rows of `sheet`, which holds computed values. `formulas` is the same workbook with its formulas."""
    both = (sheet, formulas[sheet.title])
    for reading in both:
        reading.reset_dimensions()  # Some programs store wrong dimensions, which would hide rows.
    rows = zip(*(reading.iter_rows() for reading in both), strict=True)
    for number, (cells, formula_cells) in enumerate(rows, start=1):
        yield number, list(map(_displayed_text, cells[:MAX_COLUMNS], formula_cells))


def read_workbook(path: Path, columns: ColumnMapping, *, held_out: bool) -> Records:
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise ValueError("it unpacks to more than 2 GiB")
    with (
        path.open("rb") as stream,
        warnings.catch_warnings(action="ignore"),  # openpyxl warns about styles, which do not matter here.
        closing(load_workbook(stream, read_only=True, data_only=True)) as book,
        closing(load_workbook(stream, read_only=True)) as formulas,
    ):
        headers = {}
        refusals = []
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            try:
                headers[sheet.title] = find_header(list(islice(_sheet_lines(sheet, formulas), HEADER_ROWS)), columns)
            except AmbiguousColumns as error:
                yield Record(f"sheet {sheet.title}", Unusable(str(error)))
                return
            except ValueError as error:
                refusals.append(f"sheet {sheet.title} has no header that can be used: {error}")
        if not headers:
            yield Record("", Unusable(refusals[0] if refusals else "it has no visible sheet"))
            return
        try:
            chosen = of_split(headers, held_out=held_out)
        except ValueError as error:
            yield Record(
                "", Unusable(f"{error}: name that sheet test, or leave test, val, dev and eval out of its name")
            )
            return
        for sheet in book.worksheets:
            if sheet.title in chosen:
                yield from records_below_header(
                    _sheet_lines(sheet, formulas), *headers[sheet.title], f"sheet {sheet.title}, row"
                )
            else:
                yield Skipped(f"sheet {sheet.title}")

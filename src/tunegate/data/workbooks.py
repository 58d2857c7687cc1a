"""xlsx workbooks. A cell is read as the text that it shows."""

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

from tunegate.data.columns import Ambiguous, Mapped
from tunegate.data.header import HEADER_ROWS, Line, find_header, under_header
from tunegate.data.records import Record, Records, Skipped, Unusable
from tunegate.data.sources import of_split

MAX_WORKBOOK_BYTES = 2 << 30
MAX_COLUMNS = 1000


def _shown(cell: Any, written: Any) -> str | Unusable:
    """What the spreadsheet shows, where that is the same in every country."""
    value, pattern = cell.value, cell.number_format
    if cell.data_type == "e":
        return Unusable(f"cell {cell.coordinate} holds the error {value}")
    if value is None and cell.data_type == "n" and written.data_type == "f":
        return Unusable(f"cell {written.coordinate} is a formula without a result: open and save it in a spreadsheet")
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
    """`formulas` is the workbook as it was written, and `sheet` holds the results."""
    both = (sheet, formulas[sheet.title])
    for reading in both:
        reading.reset_dimensions()  # some programs store wrong ones, which would hide rows
    for number, (cells, written) in enumerate(zip(*(reading.iter_rows() for reading in both), strict=True), start=1):
        yield number, list(map(_shown, cells[:MAX_COLUMNS], written))


def read_workbook(path: Path, mapped: Mapped, *, held_out: bool) -> Records:
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise ValueError("it unpacks to more than 2 GiB")
    with (
        path.open("rb") as stream,
        warnings.catch_warnings(action="ignore"),  # of styles, which do not matter
        closing(load_workbook(stream, read_only=True, data_only=True)) as book,
        closing(load_workbook(stream, read_only=True)) as formulas,
    ):
        headers, refusals = {}, []
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            try:
                headers[sheet.title] = find_header(list(islice(_sheet_lines(sheet, formulas), HEADER_ROWS)), mapped)
            except Ambiguous as error:
                yield Record(f"sheet {sheet.title}", Unusable(str(error)))
                return
            except ValueError as error:
                refusals.append(f"sheet {sheet.title} has no header that can be used: {error}")
        if not headers:
            yield Record("", Unusable(refusals[0] if refusals else "it has no visible sheet"))
            return
        chosen = of_split(headers, held_out=held_out)
        for sheet in book.worksheets:
            if sheet.title in chosen:
                yield from under_header(
                    _sheet_lines(sheet, formulas), *headers[sheet.title], f"sheet {sheet.title}, row"
                )
            else:
                yield Skipped(f"sheet {sheet.title}")

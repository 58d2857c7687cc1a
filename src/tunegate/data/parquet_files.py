"""Reads Parquet files, loading only the columns that are used."""

import math
from pathlib import Path
from typing import Any

from tunegate.data.columns import ColumnMapping, find_parts, unused_keys
from tunegate.data.records import Record, Records, Skipped, Unusable


def _without_nulls(value: Any) -> Any:
    """Drop null keys and turn NaN into None. Parquet pads each object in a column with the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def read_parquet(path: Path, columns: ColumnMapping) -> Records:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as table:
        try:
            used = list(dict.fromkeys(find_parts(tuple(table.schema_arrow.names), columns).values()))
        except ValueError as error:
            yield Record("", Unusable(str(error)))
            return
        yield from (Skipped(f"column {name}") for name in unused_keys(tuple(table.schema_arrow.names), columns))
        rows = (row for batch in table.iter_batches(1000, columns=used) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield Record(f"row {number}", {key: _without_nulls(value) for key, value in row.items()})

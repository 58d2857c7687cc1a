"""The options of `tunegate compare`."""

from typing import Annotated

from pydantic import Field

from tunegate.config.pipeline import Columns, Count, DataSource, Text
from tunegate.config.quality import Judge, MetricNames
from tunegate.core.strict import StrictModel


class CompareOptions(StrictModel):
    data: DataSource
    metric: MetricNames = Field(default_factory=list)
    columns: Columns = Columns()
    system: Text | None = None
    judge: Judge | None = None
    max_rows: Annotated[int, Field(ge=1, le=100_000)] = 500
    max_new_tokens: Count = "auto"

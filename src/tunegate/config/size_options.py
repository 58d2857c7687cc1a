"""The options of `tunegate size`."""

from typing import Annotated

from pydantic import AfterValidator, Field

from tunegate.config import values
from tunegate.config.aws import Prices, Region
from tunegate.config.load import Load
from tunegate.engines.catalog import DEFAULT_ENGINE


class SizeOptions(Load):
    engine: Annotated[str, AfterValidator(values.deployable_engine)] = DEFAULT_ENGINE
    price: Prices = Field(default_factory=dict)
    region: Region | None = None
    revision: str | None = None
    base: str | None = None

    @property
    def load(self) -> Load:
        return Load(**self.model_dump(include=set(Load.model_fields)))

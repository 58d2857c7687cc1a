"""The options of `tunegate export` and `export_model`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from tunegate.config import values
from tunegate.core.strict import StrictModel
from tunegate.engines.catalog import DEFAULT_ENGINE
from tunegate.engines.plan import Dtype, ExportFormat

DTYPE_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16", "fp32": "float32"}


def _dtype(value: object) -> str | None:
    name = str(value).strip().lower().removeprefix("torch.")
    return None if name == "auto" else DTYPE_SPELLINGS.get(name, name)


class ExportOptions(StrictModel):
    engine: Annotated[str, AfterValidator(values.deployable_engine)] = DEFAULT_ENGINE
    base: Annotated[str, BeforeValidator(str)] | None = None
    dtype: Annotated[Dtype | None, BeforeValidator(_dtype)] = None
    quantize: Annotated[ExportFormat | None, BeforeValidator(values.quantization)] = None
    merge_onto: Literal["original", "nf4"] = "original"
    revision: str | None = None
    overwrite: bool = False

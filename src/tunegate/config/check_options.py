"""The options of `tunegate check` and `check_model`."""

from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tunegate.config import values
from tunegate.config.pipeline import Environment, Waiver
from tunegate.config.problems import refusal
from tunegate.core.strict import StrictModel
from tunegate.engines.catalog import DEFAULT_ENGINE
from tunegate.engines.instances import Hardware, instances, parse_memory

Count = Annotated[int, Field(ge=1, le=1024)]


def _memory(value: object) -> int:
    size_bytes = value if type(value) is int and value >= 1 << 30 else parse_memory(str(value))
    if size_bytes is None:
        raise refusal(f"{value} is not the size of a GPU's memory.", "Write it as 16GiB, 24GB or 22888MiB.")
    return size_bytes


class CheckOptions(StrictModel):
    engine: Annotated[str, AfterValidator(values.known_engine)] = DEFAULT_ENGINE
    instance: Annotated[str, AfterValidator(values.known_instance)] | None = None
    gpus: Count | None = None
    gpu_memory: Annotated[int, BeforeValidator(_memory)] | None = None
    shards: Count | None = None
    quantize: Annotated[str | None, AfterValidator(values.quantization)] = None
    env: Environment = Field(default_factory=dict)
    quick: bool = False
    ask_engine: bool = False
    tools: bool = False
    revision: str | None = None
    base: Annotated[str, BeforeValidator(str)] | None = None
    waivers: list[Waiver] = Field(default_factory=list)

    @model_validator(mode="after")
    def _one_kind_of_hardware(self) -> Self:
        if self.instance and (self.gpus or self.gpu_memory):
            raise refusal(
                "An instance type already determines its GPUs.", "Give --instance, or --gpus and --gpu-memory."
            )
        return self

    @property
    def hardware(self) -> Hardware:
        if self.instance:
            return instances()[self.instance]
        return Hardware(gpus=self.gpus or (1 if self.gpu_memory else None), gpu_memory_bytes=self.gpu_memory)

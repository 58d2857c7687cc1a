"""The serving plan: resolved once, judged by the gate, and launched by deploy."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class ServingPlan(BaseModel):
    model_config = ConfigDict(frozen=True)

    backend: Literal["local"] = "local"
    engine: str
    instance: str | None = None
    gpus: int | None = None
    shards: int = 1
    dtype: Literal["float16", "bfloat16"] = "float16"

    def __str__(self) -> str:
        place = f" on {self.instance}" if self.instance else ""
        return f"{self.engine}{place}, {self.shards} shard{'s' * (self.shards != 1)}, {self.dtype}"

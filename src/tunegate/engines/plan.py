"""The serving plan, with its hardware. It is resolved once, judged by the gate, and launched unchanged."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from tunegate.core.shipped import read_shipped

MIB = 1 << 20
GIB = 1 << 30
AMPERE = 8.0  # GPUs have bfloat16 and FlashAttention 2 from this compute capability on.
# A card sold as 16 GB has 16 GiB, so both spellings mean the same.
MEMORY = re.compile(r"(\d{1,7}(?:\.\d+)?) ?(?:([gm])(?:i?b?))?", re.IGNORECASE)


@dataclass(frozen=True)
class Hardware:
    instance: str | None = None
    gpus: int | None = None
    gpu_memory_bytes: int | None = None
    gpu: str | None = None
    capability: float | None = None
    ram_bytes: int | None = None
    disk_gb: int = 0
    """If an instance has a local disk, SageMaker accepts no volume size and no volume key for it."""

    def is_below(self, capability: float) -> bool:
        """Return whether the GPU is known to be older than this compute capability."""
        return self.capability is not None and self.capability < capability

    @property
    def total_gpu_bytes(self) -> int:
        return (self.gpus or 0) * (self.gpu_memory_bytes or 0)

    @property
    def plan_fields(self) -> dict[str, Any]:
        """Return what a `ServingPlan` stores of this. An instance's name stands for its GPU's size and capability."""
        own = {} if self.instance else {"gpu_memory_bytes": self.gpu_memory_bytes, "capability": self.capability}
        return {"instance": self.instance, "gpus": self.gpus, **own}


@cache
def _data() -> Any:
    return read_shipped("engines", "instances.yaml")


def offered_instances() -> list[Hardware]:
    """List the instance types that may be suggested as alternatives."""
    return [instances()[name] for name in _data()["offered"]]


@cache
def instances() -> Mapping[str, Hardware]:
    data = _data()
    known = {}
    for name, (count, gpu, ram_gib, disk_gb) in data["instances"].items():
        facts = data["gpus"][gpu]
        known[name] = Hardware(name, count, facts["memory_mib"] * MIB, gpu, facts["capability"], ram_gib * GIB, disk_gb)
    return known | {name: Hardware(name, 0, ram_bytes=int(gib * GIB)) for name, gib in data["cpu_instances"].items()}


def parse_memory(text: str) -> int | None:
    """Parse a size such as `24GB` into bytes, or return None if it is no size for a GPU. A bare number is GiB."""
    match = MEMORY.fullmatch(text.strip())
    size_bytes = int(float(match[1]) * (MIB if (match[2] or "").lower() == "m" else GIB)) if match else 0
    return size_bytes if GIB <= size_bytes <= 1024 * GIB else None


Dtype = Literal["float16", "bfloat16", "float32"]
ExportFormat = Literal["fp8"]
"""A quantized form in which an export can store the weights."""


class ServingPlan(BaseModel):
    model_config = ConfigDict(frozen=True)

    backend: Literal["local", "sagemaker", "vllm"] = "local"
    engine: str
    instance: str | None = None
    gpus: int | None = None
    gpu_memory_bytes: int | None = None
    """It is set only if no instance type is named."""
    capability: float | None = None
    """The compute capability of the oldest GPU, if no instance type is named and it is known."""
    shards: int = 1
    dtype: Dtype = "float16"
    quantize: str | None = None
    env: dict[str, str] = {}
    """These are the container's variables, including the token limits. They never hold a secret."""
    tools: bool = False
    """Whether requests will carry tools, so that the gates judge the template and the parsers too."""
    image: str | None = None
    host_image: str | None = None
    """This is sent to SageMaker as InferenceAmiVersion."""

    @property
    def hardware(self) -> Hardware:
        own = Hardware(self.instance, self.gpus, self.gpu_memory_bytes, capability=self.capability)
        return instances().get(self.instance or "", own)

    def __str__(self) -> str:
        place = f" on {self.instance}" if self.instance else ""
        if self.gpus and not self.instance:
            size = f" of {self.gpu_memory_bytes / GIB:g} GiB" if self.gpu_memory_bytes else ""
            place = f" on {self.gpus} GPU{'s' * (self.gpus != 1)}{size}"
        precision = ", ".join(filter(None, [self.dtype, self.quantize, "with tools" * self.tools]))
        return f"{self.engine}{place}, {self.shards} shard{'s' * (self.shards != 1)}, {precision}"

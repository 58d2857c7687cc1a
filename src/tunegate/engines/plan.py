"""The serving plan, which is resolved once, judged by the gate, and then launched unchanged."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from tunegate.engines.instances import GIB, Hardware, instances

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
        return instances().get(self.instance or "") or Hardware(self.instance, self.gpus, self.gpu_memory_bytes)

    def __str__(self) -> str:
        place = f" on {self.instance}" if self.instance else ""
        if self.gpus and not self.instance:
            size = f" of {self.gpu_memory_bytes / GIB:g} GiB" if self.gpu_memory_bytes else ""
            place = f" on {self.gpus} GPU{'s' * (self.gpus != 1)}{size}"
        precision = ", ".join(filter(None, [self.dtype, self.quantize, "with tools" * self.tools]))
        return f"{self.engine}{place}, {self.shards} shard{'s' * (self.shards != 1)}, {precision}"

"""The SageMaker instances that a run would use, and for how long at most."""

from dataclasses import dataclass
from typing import Literal

from tunegate.artifact.checkpoint import Checkpoint
from tunegate.artifact.files import ModelFiles
from tunegate.config.pipeline import Pipeline
from tunegate.engines.instances import GIB

LARGE_BYTES = 4 * GIB
PLAIN_EXPORT_INSTANCE = "ml.m5.2xlarge"


@dataclass(frozen=True)
class Demand:
    stage: str
    kind: Literal["job", "endpoint"]
    instance: str
    count: int
    hours: float = 0
    """For a job."""
    spot: bool = False
    scales: bool = False

    @property
    def quota(self) -> str:
        use = "endpoint" if self.kind == "endpoint" else "spot training job" if self.spot else "training job"
        return f"{self.instance} for {use} usage"


@dataclass(frozen=True)
class Needs:
    demands: list[Demand]
    model_bytes: int
    training_disk_bytes: int
    export_disk_bytes: int

    @property
    def export_instance(self) -> str | None:
        return next((demand.instance for demand in self.demands if demand.stage == "export"), None)


def _exports_in_a_job(pipeline: Pipeline, files: ModelFiles, model_bytes: int) -> bool:
    if pipeline.export.backend != "auto":
        return pipeline.export.backend == "sagemaker"
    if pipeline.data:
        return pipeline.trains_on_sagemaker
    is_here = files.source != "hub" and not files.label.startswith("s3://")
    return pipeline.serves_on_sagemaker and model_bytes > LARGE_BYTES and not is_here


def sagemaker_needs(pipeline: Pipeline, files: ModelFiles, base: Checkpoint, forecast: Checkpoint) -> Needs:
    train, export, serve = pipeline.train, pipeline.export, pipeline.serve
    base_bytes, model_bytes = (
        sum(part.files.sizes.get(name, 0) for name in part.weight_files) for part in (base, forecast)
    )
    demands = []
    if pipeline.trains_on_sagemaker and train.instance:
        demands.append(Demand("train", "job", train.instance, train.nodes, train.max_hours, train.spot))
    if _exports_in_a_job(pipeline, files, model_bytes):
        # The training instance is known to hold the model, which evaluation loads.
        instance = export.instance or (pipeline.data and train.instance) or PLAIN_EXPORT_INSTANCE
        demands.append(Demand("export", "job", instance, 1, export.max_hours))
    if serve and pipeline.serves_on_sagemaker and serve.instance:
        demands.append(Demand("serve", "endpoint", serve.instance, serve.count, scales=bool(serve.autoscaling)))
    whole = model_bytes if pipeline.data and train.method == "full" else 0
    # A checkpoint of full training has 12 bytes for a parameter. Two are kept while a third is written.
    checkpoints = 3 * 12 * sum(base.parameter_counts) // train.nodes if whole else 0
    return Needs(demands, model_bytes, base_bytes + whole + checkpoints, base_bytes + whole + model_bytes)

"""`Compute` runs the heavy stages: training, export and evaluation. It also lists the instances that it would rent."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from tunegate.core.errors import StageFailed
from tunegate.core.reuse import Key, Reuse
from tunegate.engines.plan import ExportFormat
from tunegate.model.storage.files import ModelFiles
from tunegate.stages.evaluate.job import EvaluateJob, Evaluation
from tunegate.stages.export.plan import Source, Tuning
from tunegate.stages.train.job import TrainJob, TrainResult
from tunegate.stages.train.settings import Hardware, Machine
from tunegate.stages.train.training_memory import TrainingMemory
from tunegate.store.runs import Run


class JobStopped(StageFailed):
    """A job was ended from outside, as by its time limit. That says nothing about what it computed."""


class Duration(NamedTuple):
    """An estimate of the time that a job computes. Evaluation is part of the export job."""

    stage: Literal["train", "export"]
    seconds: float
    least_seconds: float = 0
    """The time that it would take at the peaks of the hardware's data sheet."""


@dataclass(frozen=True)
class Workload:
    """The sizes of a run's work."""

    models: Sequence[ModelFiles]
    """The models that a job has to fetch."""
    model_bytes: int
    evaluated_bytes: int
    """The largest model that evaluation loads. Beside a quantized export, that is its base in 16 bits."""
    training_disk_bytes: int
    export_disk_bytes: int
    training_memory: TrainingMemory | None
    ranks: int
    is_evaluated: bool
    durations: Sequence[Duration] = ()


@dataclass(frozen=True)
class Demand:
    """The instances that one stage would rent."""

    stage: str
    kind: Literal["job", "endpoint"]
    instance: str
    count: int
    hours: float = 0
    """The longest that a job may run."""
    spot: bool = False
    scales: bool = False
    fallbacks: tuple[str, ...] = ()
    """These types are rented in place of `instance` if it has no capacity."""
    trials: int = 1
    """How many trainings may each take those hours."""

    @property
    def choices(self) -> list["Demand"]:
        return [replace(self, instance=name, fallbacks=()) for name in (self.instance, *self.fallbacks)]


@dataclass(frozen=True)
class Price:
    most_usd: float
    """What the run's instances cost if every step takes as long as it may."""
    live_usd_per_hour: float
    computing_usd: float | None = None
    """What the jobs cost for the time that they are estimated to compute."""


JobStage = Literal["train", "export"]


@dataclass(frozen=True)
class TrainingRequest:
    key: Key
    reuse: Reuse
    job: TrainJob
    hardware: Hardware
    base: ModelFiles
    disk_bytes: int
    earlier_adapter: ModelFiles | None = None
    devices: Mapping[str, str] = field(default_factory=dict)
    """The variables that choose among this machine's GPUs."""
    slot: str = "train"
    """The name under which the run keeps the result. Each trial of a sweep has one for each round."""
    beside: Sequence[str] = ()
    """The keys of the jobs that may run at the same time."""


@dataclass(frozen=True)
class Trained:
    result: TrainResult
    files: ModelFiles
    """The saved adapter, or the whole weights after full training."""
    digest: str
    key: str
    """The key under which the back end keeps this result."""


@dataclass(frozen=True)
class ExportRequest:
    """The model to export, and the models to compare it with. A remote back end does both in one job."""

    source: Source
    inputs: Mapping[str, ModelFiles]
    """The pipeline's model under "model", and under "base" its base if it is an adapter."""
    trained: Trained | None
    engine: str
    tuning: Tuning | None
    evaluation: EvaluateJob | None
    live: ModelFiles | None
    reuse_export: Reuse
    reuse_evaluation: Reuse
    disk_bytes: int
    needs_local_copy: bool
    """Whether the host loads the model from this machine's disk."""
    quantize: ExportFormat | None = None
    serving_instance: str | None = None
    live_adapter: Path | None = None
    """The adapter on this machine as which the live model is served, if the new model has the same base."""


@dataclass(frozen=True)
class Exported:
    place: str
    """The folder or S3 prefix that holds the export."""
    files: ModelFiles
    digest: str
    changes: list[str]
    evaluation: Evaluation | None = None
    """The evaluation, if the export's job has already done it."""


class Compute(Protocol):
    """A place where jobs run. Each method that does work waits for it, and reuses an earlier result where it may."""

    def machine(self) -> Machine:
        """Describe what training would run on."""

    def demands(self, stage: JobStage, *, holder: str | None = None) -> list[Demand]:
        """List the instances that the stage would rent. `holder` is a type that can load the model to evaluate it."""

    def train(self, run: Run, request: TrainingRequest) -> Trained:
        """Train the model. An interrupt stops the job, and a later call resumes from its last checkpoint."""

    def fit(self, run: Run, request: TrainingRequest) -> TrainResult:
        """Do the work of `train` without opening the weights. A job that pauses has none, and keeps its checkpoint."""

    def start_early(self, run: Run, request: TrainingRequest) -> bool:
        """Start a job that `fit` will wait for. Return False if there is no room for it beside the others."""

    def side_by_side(self) -> AbstractContextManager[None]:
        """Stop the jobs that were started early, if the block fails."""

    def drop_checkpoints(self, request: TrainingRequest) -> None:
        """Delete what the training could go on from."""

    def export(self, run: Run, request: ExportRequest) -> Exported:
        """Write the model that will be served."""

    def keep_export(self, run: Run, request: ExportRequest, exported: Exported) -> None:
        """Let later runs reuse an export that has passed its gate."""

    def evaluate(self, run: Run, request: ExportRequest, exported: Exported) -> Evaluation | None:
        """Compare the export with its base and the live model. Return None if the request asks for no evaluation."""

    def stop_jobs(self) -> None:
        """Stop the jobs that killed runs of this pipeline have left. Nothing happens if there are none."""

    def remove_outputs(self, old: Run, kept: Sequence[Run]) -> bool:
        """Delete what an old run's jobs stored outside its folder, unless a kept run or a release needs it.

        Return False if the run has jobs on another back end, which has to remove them before the run can go.
        """

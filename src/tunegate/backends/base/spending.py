"""Describes the instances that a run would rent, for the checks that come before anything is spent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tunegate.artifact.files import ModelFiles
from tunegate.train.memory import TrainingMemory


@dataclass(frozen=True)
class Workload:
    """The sizes of a run's work."""

    models: Sequence[ModelFiles]
    """The models that a job has to fetch."""
    model_bytes: int
    training_disk_bytes: int
    export_disk_bytes: int
    training_memory: TrainingMemory | None
    ranks: int
    is_evaluated: bool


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

    @property
    def choices(self) -> list["Demand"]:
        return [replace(self, instance=name, fallbacks=()) for name in (self.instance, *self.fallbacks)]


@dataclass(frozen=True)
class Price:
    most_usd: float
    """What the run's instances cost if every step takes as long as it may."""
    live_usd_per_hour: float

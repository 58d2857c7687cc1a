"""The stored history of what a pipeline has served on SageMaker. It lies on S3, where any machine can read it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from tunegate.config.aws import Autoscaling
from tunegate.core.records import read_record, write_record
from tunegate.engines.plan import ServingPlan
from tunegate.store.receipts import Receipt
from tunegate.store.releases import StoredRelease
from tunegate.store.runs import pipeline_folder

CloudState = Literal["candidate", "promoting", "live", "replaced", "rolled-back", "rejected", "stopped", "removed"]


class CloudRelease(StoredRelease):
    name: str
    """The name of the release's SageMaker model, endpoint config and candidate endpoint."""
    state: CloudState = "candidate"
    was_live: bool = False
    model_data: str
    model_data_digest: str | None = None
    receipt: Receipt
    count: int
    autoscaling: Autoscaling | None = None
    example_request: dict[str, Any]
    training_key: str | None = None
    previous_config: str | None = None
    """The endpoint config that was in service when this release's promotion began."""
    component: dict[str, Any] | None = None
    """For an endpoint that scales to zero, this specifies the inference component that serves the release."""
    component_config: str | None = None
    """The name of that endpoint's config, which holds no model."""
    is_registered: bool = False
    """If so, the model registry points at its files, and they are never removed."""
    captures: bool = False
    """If so, its config keeps the traffic, and its candidate has another config."""

    @property
    def candidate_config(self) -> str:
        return f"{self.name}-c" if self.captures else self.name

    @property
    def was_taken_down(self) -> bool:
        return self.state == "stopped" and self.was_live and not self.rolled_back

    @property
    def plan(self) -> ServingPlan:
        return self.receipt.plan

    @property
    def plans(self) -> dict[str, ServingPlan]:
        """Map the name of each of the release's SageMaker models to its plan. A fallback has a model of its own."""
        return {self.name: self.plan} | {f"{self.name}-{n}": plan for n, plan in enumerate(self.receipt.fallbacks, 2)}

    @property
    def model(self) -> str:
        return self.model_data

    @property
    def model_digest(self) -> str | None:
        return self.model_data_digest

    @property
    def judged_suites(self) -> dict[str, str]:
        return self.receipt.suites


class Shared(BaseModel):
    format: Literal[1] = 1
    writer: str = ""
    written_at: datetime | None = None


class Lease(Shared):
    held: bool = False


class CloudReleases(Shared):
    name: str
    kms_key: str | None = None
    history: list[CloudRelease] = Field(default_factory=list)


class UsedRegions(BaseModel):
    """The regions that a pipeline has run in. `status` and `down` look on AWS only if there are any."""

    format: Literal[1] = 1
    regions: list[str]


def used_regions(name: str) -> list[str]:
    path = pipeline_folder(name) / "aws.json"
    remedy = "Delete it. Until a run on AWS writes it again, give --region to status, rollback and down."
    return read_record(path, UsedRegions, remedy).regions if path.exists() else []


def note_region(name: str, region: str) -> None:
    others = [used for used in used_regions(name) if used != region]
    write_record(pipeline_folder(name) / "aws.json", UsedRegions(regions=[region, *others]))

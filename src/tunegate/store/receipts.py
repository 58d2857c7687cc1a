"""The stored proof that a model passed its gates."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from tunegate.config.pipeline import Waiver
from tunegate.core.findings import Finding
from tunegate.engines.plan import ServingPlan


class Receipt(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    issued_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    artifact_digest: str
    plan: ServingPlan
    fallbacks: list[ServingPlan] = Field(default_factory=list)
    """The plans for other instance types, which passed the same gates."""
    suites: dict[str, str]
    waivers: list[Waiver]
    findings: list[Finding]
    not_checked: list[str]

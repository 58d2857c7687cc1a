"""What the serving suites judge, apart from the serving plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from tunegate.artifact.adapter import Adapter
from tunegate.artifact.checkpoint import Checkpoint
from tunegate.engines.launch import Launch
from tunegate.engines.variables import Secret
from tunegate.facts.tables import Scalar


@dataclass(frozen=True)
class Subject:
    checkpoint: Checkpoint
    """With an adapter, the model that the two would make."""
    caller: Literal["pipeline", "check"] = "pipeline"
    why_no_values: str = "they are read once the model is exported"
    adapter: Adapter | None = None
    is_exported: bool = False
    """Whether this is the forecast of an export."""
    secrets: Sequence[Secret] = ()

    @cached_property
    def as_corrected(self) -> "Subject":
        """For an alternative: its variables hold no secret, and the address is taken as it was meant."""
        files = self.checkpoint.files
        if not self.secrets and all(problem.kind != "address" for problem in files.storage_problems):
            return self
        files = replace(
            files, storage_problems=[problem for problem in files.storage_problems if problem.kind != "address"]
        )
        return replace(self, checkpoint=replace(self.checkpoint, files=files), secrets=())


def engine_context(launch: Launch) -> dict[str, Scalar]:
    return {"engine": launch.engine.name, "family": launch.engine.family, "loader": launch.loader}

"""What a run was asked to do, and what its stages hand on."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import get_args

from tunegate.artifact.files import ModelFiles
from tunegate.backends.sagemaker.account import Account
from tunegate.backends.sagemaker.shared_runs import SharedRuns
from tunegate.backends.sagemaker.stages import RemoteExport
from tunegate.config.pipeline import Pipeline, Stage, Start
from tunegate.core import progress
from tunegate.core.errors import GateBlocked, StageFailed
from tunegate.core.findings import Report
from tunegate.evaluate.job import Evaluation
from tunegate.run.live import Rival, find_rival
from tunegate.run.planning import Plan
from tunegate.store.identity import Reuse
from tunegate.store.runs import Run, stored_runs
from tunegate.train.job import TrainResult


@dataclass(frozen=True)
class RunOptions:
    force: bool = False
    start_from: Start = "auto"
    approve: Callable[[Run, float], None] | None = None
    """Takes the hours to wait, and raises unless someone approves."""
    flow_run_id: str | None = None


class PipelineRun:
    plan: Plan
    model_key: str
    artifact_digest: str
    trained: ModelFiles | None = None
    train_result: TrainResult | None = None
    remote_export: RemoteExport | None = None
    evaluation: Evaluation | None = None
    leased_account: Account | None = None
    shared: SharedRuns | None = None
    require_lease: Callable[[], None] | None = None

    def __init__(self, pipeline: Pipeline, source: Path, options: RunOptions | None = None) -> None:
        self.pipeline, self.source, self.options = pipeline, source, options or RunOptions()
        self.stored = Run.new(pipeline.name, pipeline.model_dump(mode="json"))
        self.record = self.stored.record
        self.record.source, self.record.flow_run_id = str(source), self.options.flow_run_id
        self.examples = self.stored.folder / "data"
        self.held = ExitStack()
        """What is let go of when the run ends."""

    @property
    def is_leased(self) -> bool:
        return self.leased_account is not None

    @property
    def account(self) -> Account:
        assert self.leased_account is not None, "only a run that holds the lease acts on AWS"
        return self.leased_account

    @cached_property
    def rival(self) -> Rival:
        """Once training has ended."""
        return find_rival(self.pipeline, self.leased_account, self.record.weights)

    def reuse(self, stage: Stage) -> Reuse:
        start, stages = self.options.start_from, get_args(Stage)
        if start == "auto" or (stage == "train" and self._retries_finished_training()):
            return "may"
        if stages.index(stage) >= stages.index(start):
            return "never"
        return "must" if stage == "train" else "may"  # nobody who skips training expects hours of it

    def _retries_finished_training(self) -> bool:
        """Prefect's Retry keeps the parameters, and so would start from training again."""
        earlier = (run.record for run in stored_runs(self.record.name) if self.record.flow_run_id)
        return any(record.flow_run_id == self.record.flow_run_id and record.weights for record in earlier)

    def save(self) -> None:
        if self.require_lease:
            self.require_lease()
        self.stored.save()
        if self.shared:
            self.shared.push(self.stored)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.record.stage = name
        progress.emit(progress.StageStarted(name))
        started, passed = time.monotonic(), False
        try:
            self.save()
            yield
            passed = True
        except OSError as error:
            subject, remedy = error.filename or name, "Check the free disk space and the permissions."
            raise StageFailed.of(f"{name}.failed", subject, f"{error.strerror or error}.", remedy) from None
        finally:
            self.record.stage_seconds[name] = seconds = round(time.monotonic() - started, 1)
            progress.emit(progress.StageEnded(name, seconds, passed))
        self.stored.save()

    def enforce(self, reports: dict[str, Report]) -> None:
        for gate, report in reports.items():
            self.record.gates[gate] = report
            progress.emit(progress.GateJudged(gate, report))
        combined = sum(reports.values(), Report())
        if combined.errors:
            raise GateBlocked(combined)

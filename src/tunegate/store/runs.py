"""Each pipeline's folder and lock on this machine, the record and outputs of each run, and the store of runs."""

import json
import secrets
import shutil
import socket
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal

from filelock import FileLock, Timeout
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tunegate.config.quality import is_field
from tunegate.core.errors import Report, StageFailed
from tunegate.core.privacy import mask
from tunegate.core.records import parse_record, read_record, write_record
from tunegate.core.system.home import home, private_folder
from tunegate.stages.evaluate.scoring.scores import Scorecard, shared_score
from tunegate.stages.serve.sizing.forecasts import LoadResult, Sizing

RECORD_FILE = "run.json"
REPORT_FILE = "report.html"


class InProgress(StageFailed):
    """Another process on this machine holds the pipeline's lock."""


def this_machine() -> str:
    """Return a name for this machine. It has a random part, because containers share host names and paths."""
    path = home() / "machine-id"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                path.write_text(f"{socket.gethostname()}-{secrets.token_hex(4)}", encoding="utf-8")
    return path.read_text(encoding="utf-8")


def pipeline_folder(name: str) -> Path:
    return home() / "pipelines" / name


def pipeline_names() -> list[str]:
    return sorted(path.name for path in (home() / "pipelines").glob("*") if path.is_dir())


@contextmanager
def pipeline_lock(name: str) -> Iterator[None]:
    """Hold the pipeline on this machine, or raise InProgress. The operating system frees it if the holder dies."""
    (private_folder("pipelines") / name).mkdir(exist_ok=True)
    try:
        held = FileLock(pipeline_folder(name) / "lock").acquire(blocking=False)
    except Timeout:
        remedy = "Wait for it to end, or stop it."
        raise InProgress.of("run.in-progress", name, "A run of this pipeline is in progress.", remedy) from None
    with held:
        yield


class Endpoint(BaseModel):
    name: str
    url: str | None = None
    """Only a local endpoint has a URL."""
    example_request: Annotated[str, AfterValidator(mask)]

    @property
    def address(self) -> str:
        """Return the URL or the name at which it is asked."""
        return self.url or self.name

    @property
    def place(self) -> str:
        return self.url or f"the SageMaker endpoint {self.name}"


class Metrics(BaseModel):
    # A blocked run keeps the NaN that blocked it.
    model_config = ConfigDict(ser_json_inf_nan="strings")

    base_loss: float | None = None
    tuned_loss: float
    live_loss: float | None = None
    answers: dict[str, dict[str, float | None]] = Field(default_factory=dict)
    """Each score on the held-out rows, for `base`, `tuned` and `live`."""

    @property
    def losses(self) -> str:
        named = {"base": self.base_loss, "live": self.live_loss, "new": self.tuned_loss}
        return ", ".join(f"{loss:.4g} {name}" for name, loss in named.items() if loss is not None)


class EarlierAdapter(BaseModel):
    run_id: str | None = None
    """The run that released it, if one did."""
    place: str
    commit: str | None = None
    digest: str
    lora: dict[str, Any] = Field(default_factory=dict)
    """The options that it was trained with."""


class AnswerPair(BaseModel):
    prompt: str
    base: str
    tuned: str


class LossPoint(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    step: int
    loss: float


class StageResult(BaseModel):
    key: str
    """A digest of all that decided the result."""
    made_by: str
    files: list[str]
    digest: str
    folder: str | None = None
    """Where the run that made it stored it. By default that is the stage's folder."""


class Trial(BaseModel):
    """One combination of a sweep's options."""

    options: dict[str, Any]
    key: str
    """The key of an ordinary training with these options."""
    score: float | None = None
    """Its best loss on the validation rows, or its best `metric_for_best_model`."""
    chosen: bool = False
    share: float = 0
    """The share of its steps at which it was last compared with the others."""
    steps: int = 0
    failure: str | None = None

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.options.items())


class RunRecord(BaseModel):
    format: Literal[1] = 1
    run_id: str
    name: str
    started_at: datetime
    state: Literal["running", "passed", "blocked", "failed", "interrupted"] = "running"
    pipeline: dict[str, Any]
    source: str | None = None
    """The path of the pipeline file."""
    started_by: str | None = None
    """The deployment that started the run, with the `config` parameter as it was given."""
    machine: str | None = None
    serving: str | None = None
    """The engine and the hardware that the model was judged for."""
    split_system: str | None = None
    """The split was drawn as if `data.system` were this. Version 0.2 stored none, and drew it with `data.system`."""
    model_commit: str | None = None
    data_digest: str | None = None
    data_commits: dict[str, str] = Field(default_factory=dict)
    training_key: str | None = None
    """A digest of all that decides what training gives."""
    earlier_training_keys: list[str] = Field(default_factory=list)
    """The keys under which an earlier version may have stored the same training."""
    weights: str | None = None
    """The digest of the trained weights."""
    release_key: str | None = None
    """A digest of all that decides the release."""
    inputs_key: str | None = None
    """A digest of the run's input files and settings. A later run with the same digest needs no plan."""
    versions: dict[str, str] = Field(default_factory=dict)
    flow_run_id: str | None = None
    up_to_date_with: str | None = None
    """The run whose release made this one up to date."""
    stage: str | None = None
    """The last stage that began."""
    results: dict[str, StageResult] = Field(default_factory=dict)
    losses: list[LossPoint] = Field(default_factory=list)
    validation_losses: list[LossPoint] = Field(default_factory=list)
    kept_step: int | None = None
    trials: list[Trial] = Field(default_factory=list)
    """The trials of a sweep, the best first."""
    training_gib: float | None = None
    approval: str | None = None
    stage_seconds: dict[str, float] = Field(default_factory=dict)
    jobs: dict[str, str] = Field(default_factory=dict)
    """The SageMaker job of each stage and trial, recorded before it is created."""
    gates: dict[str, Report] = Field(default_factory=dict)
    failure: Report | None = None
    export_changes: list[str] = Field(default_factory=list)
    artifact: str | None = None
    metrics: Metrics | None = None
    scorecard: Scorecard | None = None
    continued_from: list[EarlierAdapter] = Field(default_factory=list)
    """The adapter that training went on from, and then those before it."""
    answers: list[AnswerPair] = Field(default_factory=list)
    traffic: list[AnswerPair] = Field(default_factory=list)
    """The captured requests whose answers changed most. The live model's answer stands as `base`."""
    endpoint: Endpoint | None = None
    sizing: Sizing | None = None
    load: LoadResult | None = None
    published: dict[str, str] = Field(default_factory=dict)
    """The address of the model in each place that it was published to."""

    @property
    def report(self) -> Report:
        """Combine every gate's findings. Validation supersedes the plan's forecast of the export."""
        gates = [report for gate, report in self.gates.items() if gate != "base-model" or "artifact" not in self.gates]
        return sum(gates, Report()) + (self.failure or Report())

    @property
    def system(self) -> str | None:
        data: dict[str, str | None] = self.pipeline.get("data") or {}
        return data.get("system")

    def shared(self) -> "RunRecord":
        """Return the record as it may leave the machine: without rows, answers, or the names of their JSON fields."""
        card = self.scorecard
        metrics = self.metrics
        if card:
            lines = [line for line in card.lines if not is_field(line.score)]
            named = [line for line in card.lines if is_field(line.score)]
            fields = [line.model_copy(update={"score": shared_score(line.score)}) for line in named]
            card = Scorecard(lines=lines, unnamed=fields, worse_rows=card.worse_rows)
        if metrics:
            answers = {score: values for score, values in metrics.answers.items() if not is_field(score)}
            metrics = metrics.model_copy(update={"answers": answers})
        changes: dict[str, object] = {
            "gates": {gate: report.shared() for gate, report in self.gates.items()},
            "failure": self.failure and self.failure.shared(),
            "scorecard": card,
            "metrics": metrics,
            "answers": [],
            "traffic": [],
            "endpoint": self.endpoint and self.endpoint.model_copy(update={"example_request": ""}),
            "load": self.load and self.load.model_copy(update={"first_error": ""}),
        }
        return self.model_copy(update=changes)

    def shuns(self, users: Collection["RunRecord"]) -> bool:
        """Say whether a result was blocked in a run that used it, and passed in none. A Retry wants it all the same."""
        if self.flow_run_id and any(user.flow_run_id == self.flow_run_id for user in users):
            return False
        states = {user.state for user in users}
        return "blocked" in states and "passed" not in states

    def reused_from(self, stage: str) -> str | None:
        result = self.results.get(stage)
        return result.made_by if result and result.made_by != self.run_id else None

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.report.to_dict(),
            **self.model_dump(mode="json", include={"run_id", "artifact", "load", "published", "trials"}),
            "training": {"kept_step": self.kept_step or self.losses[-1].step} if self.losses else None,
            "up_to_date": bool(self.up_to_date_with),
            "report": str(Run(self).report),
            "metrics": self.metrics and self.metrics.model_dump(mode="json", exclude_none=True),
            "endpoint": self.endpoint.model_dump(include={"name", "url"}, exclude_none=True) if self.endpoint else None,
        }


def run_folder(name: str, run_id: str) -> Path:
    return pipeline_folder(name) / "runs" / run_id


class Run:
    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self.folder = run_folder(record.name, record.run_id)
        self.artifact = self.folder / "model"
        self.receipt = self.folder / "receipt.json"
        self.report = self.folder / REPORT_FILE
        self.card = self.folder / "model-card.md"
        self._lock = self.folder / "lock"

    @classmethod
    def new(cls, name: str, pipeline: dict[str, Any]) -> "Run":
        now = datetime.now(UTC)
        run_id = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        return cls(RunRecord(run_id=run_id, name=name, started_at=now, pipeline=pipeline))

    def save(self) -> None:
        write_record(self.folder / RECORD_FILE, self.record)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """Mark the run as alive. It has a lock of its own, so that `status` never holds up the next run."""
        with FileLock(self._lock):
            try:
                yield
            finally:
                self._lock.unlink(missing_ok=True)

    @property
    def was_killed(self) -> bool:
        """Say whether the run's process died. Only its own machine can tell, and only until the record is closed."""
        if self.record.state != "running" or not self._lock.exists():
            return False
        with suppress(OSError), FileLock(self._lock, blocking=False):
            return True
        return False


def stored_runs(name: str, mentioning: Collection[str] = ()) -> Iterator[Run]:
    """Yield a pipeline's runs, the newest first.

    With `mentioning`, only records whose text has one of those values are parsed, because a schedule leaves thousands.
    A record that is damaged, was written by a later release or was moved here from elsewhere is skipped.
    """
    values = [json.dumps(value, ensure_ascii=False).encode(errors="replace") for value in mentioning]

    def read(paths: Iterable[Path]) -> Iterator[Run]:
        for path in paths:
            with suppress(StageFailed, OSError):
                content = path.read_bytes()
                if not values or any(value in content for value in values):
                    run = Run(parse_record(content, path, RunRecord))
                    if run.folder == path.parent:
                        yield run

    paths = sorted((pipeline_folder(name) / "runs").glob(f"*/{RECORD_FILE}"), reverse=True)
    # An id gives only the second, so the records say which of that second's runs came last.
    for _, same_second in groupby(paths, key=lambda path: path.parent.name.rpartition("-")[0]):
        yield from sorted(read(same_second), key=lambda run: run.record.started_at.timestamp(), reverse=True)


def stored_record(name: str, run_id: str) -> RunRecord | None:
    """Return one run's record, or None if it is gone or cannot be read."""
    with suppress(StageFailed, OSError):
        return read_record(run_folder(name, run_id) / RECORD_FILE, RunRecord)
    return None


class RunStore:
    """One pipeline's runs and reusable results. A subclass may mirror them to where other machines find them.

    A run always works in a folder on this machine. File names are relative to that folder.
    """

    def __init__(self, name: str, require_control: Callable[[], None] = lambda: None) -> None:
        """Open the store. `require_control` must raise if another machine has taken the pipeline over."""
        self.name = name
        self._require_control = require_control

    def locked(self) -> AbstractContextManager[None]:
        """Hold the pipeline, or raise InProgress if another run on this machine has it."""
        return pipeline_lock(self.name)

    def catch_up(self) -> list[Run]:
        """Learn of the runs that other machines have stored, and return those whose records were fetched."""
        return []

    def save(self, run: Run) -> None:
        """Store the run's record. This raises once another machine has taken the pipeline over."""
        self._require_control()
        run.save()

    def runs(self, mentioning: Collection[str] = ()) -> Iterator[Run]:
        """Yield the runs, the newest first. With `mentioning`, records that have none of those values are skipped."""
        return stored_runs(self.name, mentioning)

    def keep_files(self, run: Run, names: Iterable[str]) -> None:
        """Store these files of the run for every machine that uses this store. In a folder, they already are."""

    def fetch_files(self, made_by: str, names: Iterable[str], into: Run) -> None:
        """Bring files that the run `made_by` stored into a run's folder. A file that is gone is left out."""

    def runs_needed_by(self, kept: Sequence[Run]) -> set[str]:
        """Return the ids of the other runs that hold results of the kept ones."""
        return set()  # A run that reuses a result links the files into its own folder.

    def remove(self, run: Run) -> None:
        """Delete the run's record and files."""
        shutil.rmtree(run.folder)

"""Opens a run, and records and reports it however it ends."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunegate.backends.sagemaker.jobs import stop_others
from tunegate.config.pipeline import Pipeline
from tunegate.core import progress
from tunegate.core.errors import GateBlocked, StageFailed, TunegateError, unexpected
from tunegate.core.findings import Report
from tunegate.core.home import home
from tunegate.report.page import write_report
from tunegate.run.events import RunEnded
from tunegate.run.retention import prune
from tunegate.run.state import PipelineRun, RunOptions
from tunegate.store.home import pipeline_lock
from tunegate.store.runs import Run, RunRecord


def _note_failure(record: RunRecord, error: BaseException) -> None:
    if isinstance(error, TunegateError):
        record.state = "blocked" if isinstance(error, GateBlocked) else "failed"
        known = record.report.findings
        record.failure = Report(findings=[f for f in error.report.findings if f not in known or f.severity == "error"])
    elif isinstance(error, Exception):
        record.state = "failed"
        record.failure = unexpected(error, home() / "logs").report
    else:
        record.state = "interrupted"
        record.failure = StageFailed.of(
            "run.interrupted", record.run_id, "The run was stopped.", "Run it again."
        ).report


def record_refusal(stored: Run, error: TunegateError) -> None:
    """Of a run that could not begin."""
    _note_failure(stored.record, error)
    _store(stored)
    progress.emit(RunEnded(stored.record))


@contextmanager
def _tidying(what: str) -> Iterator[None]:
    """How the run ended stands, whatever happens here."""
    try:
        yield
    except (TunegateError, OSError) as error:
        progress.note(f"{what} failed: {error}")


def _store(stored: Run) -> None:
    with _tidying("writing the run's record"):  # a full disk must not keep anyone from being told
        stored.save()
        write_report(stored)


@contextmanager
def recorded(pipeline: Pipeline, source: Path, options: RunOptions | None = None) -> Iterator[PipelineRun]:
    """Holds the pipeline's lock, and from the plan on its lease."""
    run = PipelineRun(pipeline, source, options)
    with run.held:
        try:
            run.held.enter_context(pipeline_lock(pipeline.name))
        except TunegateError as error:
            record_refusal(run.stored, error)
            raise
        try:
            run.held.enter_context(run.stored.under_way())
            yield run
            run.record.state = "passed"
        except BaseException as error:
            _note_failure(run.record, error)
            raise
        finally:
            shutil.rmtree(run.examples, ignore_errors=True)
            _store(run.stored)
            with _tidying("tidying up"):
                run.save()  # which stops here if the lease is lost
                if run.record.state == "passed" and run.is_leased:
                    stop_others(run.account)
                # Without the lease it is not known which runs the releases on AWS need.
                if run.record.state in ("passed", "blocked", "failed") and run.is_leased == pipeline.uses_aws:
                    prune(run)
            progress.emit(RunEnded(run.record))

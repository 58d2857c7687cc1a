"""Opens a run inside a flow."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from prefect import State
from prefect.runtime import flow_run
from prefect.states import Completed

from tunegate.config.loading import find_pipeline_file, load_pipeline, read_notified, read_pipeline_name
from tunegate.config.pipeline import Start
from tunegate.core import progress
from tunegate.core.errors import ConfigError, TunegateError
from tunegate.core.switches import disable_telemetry
from tunegate.report.summary import outcome
from tunegate.run.lifecycle import record_refusal, recorded
from tunegate.run.state import PipelineRun, RunOptions
from tunegate.store.home import pipeline_names
from tunegate.store.runs import Run, stored_runs
from tunegate.tasks.approval import ask_for_approval
from tunegate.tasks.events import forward
from tunegate.tasks.notifications import load_blocks

has_ui: ContextVar[bool] = ContextVar("has_ui", default=True)
"""False on an ephemeral server, where nobody could answer a paused run."""


def _hide_traceback(record: logging.LogRecord) -> bool:
    """Prefect logs every failure with its traceback. Ours say all there is to say in their findings."""
    if record.exc_info and isinstance(error := record.exc_info[1], TunegateError):
        record.msg, record.args, record.exc_info = "%s", (error,), None
    return True


def _name_and_notified(path: Path) -> tuple[str, list[str]] | None:
    """Someone who broke the file on Friday should hear of it. If it cannot say whom to tell, its last run can."""
    try:
        return read_pipeline_name(path), read_notified(path)
    except ConfigError:
        records = (run.record for name in pipeline_names() for run in stored_runs(name))
        last = next((record for record in records if record.source == str(path)), None)
        return (last.name, last.pipeline.get("notify", [])) if last else None


@contextmanager
def pipeline_run(config: str, overrides: Sequence[str], start_from: Start, *, force: bool) -> Iterator[PipelineRun]:
    disable_telemetry()
    for logger in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(logger).addFilter(_hide_traceback)
    path = find_pipeline_file(Path(config))
    try:
        pipeline = load_pipeline(path, overrides)
        load_blocks(pipeline.notify)
    except TunegateError as error:
        if known := _name_and_notified(path):
            with progress.listening(partial(forward, known[1])):
                record_refusal(Run.new(known[0], {}), error)
        raise
    approve = partial(ask_for_approval, pipeline.notify) if has_ui.get() else None
    options = RunOptions(force, start_from, approve, flow_run.id)
    with progress.listening(partial(forward, pipeline.notify)), recorded(pipeline, path, options) as run:
        yield run


def completed(run: PipelineRun) -> State[None]:
    return Completed(name="Up to date" if run.record.up_to_date_with else "Completed", message=outcome(run.record))

"""One Prefect task for each stage. There are few on purpose: Prefect's SQLite server is easily locked."""

from typing import Any

from prefect import State, task
from prefect.cache_policies import NO_CACHE

from tunegate.core.errors import TransientFailure
from tunegate.run import evaluate as evaluate_stage
from tunegate.run import export as export_stage
from tunegate.run import plan as plan_stage
from tunegate.run import serve as serve_stage
from tunegate.run import train as train_stage
from tunegate.run import validate as validate_stage
from tunegate.run.state import PipelineRun


def _is_transient(_task: Any, _task_run: Any, state: State[Any]) -> bool:
    """A gate would only block again, so nothing but a failed download or call to AWS is retried."""
    return isinstance(state.data, TransientFailure)


# Prefect's cache would take a result on trust. The stages verify their own before they reuse one.
stage = task(
    cache_policy=NO_CACHE,
    persist_result=False,
    retries=2,
    retry_delay_seconds=[2.0, 10.0],
    retry_condition_fn=_is_transient,
)


@stage
def plan(run: PipelineRun) -> None:
    plan_stage.plan(run)


@stage
def train(run: PipelineRun) -> None:
    train_stage.train(run)


@stage
def export(run: PipelineRun) -> None:
    export_stage.export(run)


@stage
def validate(run: PipelineRun) -> None:
    validate_stage.validate(run)


@stage
def evaluate(run: PipelineRun) -> None:
    evaluate_stage.evaluate(run)


# A release that failed has been undone, and is not made twice under one name.
@task(cache_policy=NO_CACHE, persist_result=False)
def serve(run: PipelineRun) -> None:
    serve_stage.serve(run)

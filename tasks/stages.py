"""One Prefect task for each stage and trial. There are few on purpose, as Prefect's SQLite server locks easily."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from prefect.utilities.annotations import opaque

from tunegate.pipeline.steps import evaluate as evaluate_stage
from tunegate.pipeline.steps import export as export_stage
from tunegate.pipeline.steps import plan as plan_stage
from tunegate.pipeline.steps import publish as publish_stage
from tunegate.pipeline.steps import serve as serve_stage
from tunegate.pipeline.steps import train as train_stage
from tunegate.pipeline.steps.sweep import train_trial
from tunegate.tasks.reporting import hiding_rows
from tunegate.tasks.retries import Inputs, Result, as_task


def _stage_task(stage: Callable[Inputs, Result], *, retries: bool = True, **options: Any) -> Callable[Inputs, Result]:
    prefect_task: Any = as_task(hiding_rows()(stage), retries=retries).with_options(persist_result=False, **options)

    @wraps(stage)
    def call(*values: Inputs.args, **named: Inputs.kwargs) -> Result:
        # Prefect would otherwise walk and copy the arguments, which hold locks, tokenizers and all the rows.
        result: Result = prefect_task(*map(opaque, values), **named)
        return result

    return call


plan = _stage_task(plan_stage.plan)
train = _stage_task(train_stage.train)
trial = _stage_task(train_trial, name="trial", task_run_name="{label}")
export = _stage_task(export_stage.export)
validate = _stage_task(export_stage.validate)
evaluate = _stage_task(evaluate_stage.evaluate)
# A release that failed has been undone, and is not made twice under one name.
serve = _stage_task(serve_stage.serve, retries=False)
publish = _stage_task(publish_stage.publish, retries=False)

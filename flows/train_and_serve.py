"""The train-and-serve flow."""

from typing import Annotated, Any

from prefect import State, flow
from pydantic import Field, WithJsonSchema

from tunegate.config.pipeline import Start
from tunegate.engines.plan import instances
from tunegate.tasks import stages
from tunegate.tasks.context import after_cancel, after_crash, as_overrides, completed, pipeline_run

GPU_INSTANCES: list[Any] = [name for name, kind in instances().items() if kind.gpus]


def _optional(title: str, **schema: Any) -> WithJsonSchema:
    """Describe an optional parameter. Prefect's form names its two tabs after types, unless they have titles."""
    return WithJsonSchema({"anyOf": [{"type": "null", "title": "As in the file"}, {"title": title, **schema}]})


Overrides = Annotated[list[str] | None, _optional("With changes", type="array", items={"type": "string"})]
Data = Annotated[str | None, _optional("Other data", type="string")]
Instance = Annotated[str | None, _optional("Another instance", type="string", enum=GPU_INSTANCES)]
Shards = Annotated[Annotated[int, Field(ge=1)] | None, _optional("Another number", type="integer", minimum=1)]


@flow(name="train-and-serve", persist_result=False, on_cancellation=[after_cancel], on_crashed=[after_crash])
def train_and_serve(
    config: str,
    overrides: Overrides = None,
    data: Data = None,
    instance: Instance = None,
    shards: Shards = None,
    start_from: Start = "auto",
    force: bool = False,
) -> State[None]:
    """Fine-tune a model and serve it, stopping at the first gate that fails.

    Args:
        config: The path of the pipeline file, on the machine that runs the flow.
        overrides: Changes to that file for this run, each as KEY=VALUE, such as train.sft.learning_rate=1e-4.
        data: Other training data: a file, a folder, an s3:// address or a Hub dataset.
        instance: Another SageMaker instance type to serve on. It never repeats the training.
        shards: The number of GPUs to split the served model over.
        start_from: The first stage to do again. With auto, each stage whose inputs are unchanged is reused.
        force: Release even though nothing has changed. Training is still reused, unless it is the stage to start from.
    """
    chosen = as_overrides({"data": data, "instance": instance, "shards": shards})
    with pipeline_run(config, [*(overrides or []), *chosen], start_from, force=force) as run:
        plan = stages.plan(run)
        if plan is not None:  # There is no plan when the live release is up to date.
            trained = stages.train(run, plan, stages.trial) if plan.training else None
            artifact = stages.export(run, plan, trained)
            validated = stages.validate(run, plan, artifact)
            approved = stages.evaluate(run, plan, validated)
            if run.pipeline.serve:
                stages.serve(run, plan, approved)
        if run.pipeline.publish.hub or run.pipeline.publish.registry:
            stages.publish(run)
    return completed(run)

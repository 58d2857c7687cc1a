"""Finds settings that are each valid but contradict one another."""

from collections.abc import Iterator

from tunegate.config.pipeline import Pipeline, Train
from tunegate.config.problems import Problem
from tunegate.config.values import HUB_DATASETS


def conflicts(pipeline: Pipeline) -> Iterator[Problem]:
    yield from _training_conflicts(pipeline.train)
    yield from _quality_conflicts(pipeline)
    if pipeline.publish.hub and pipeline.publish.hub.lower() == pipeline.model.lower():
        yield Problem("publish.hub", "It would replace the model that this pipeline starts from.", "Name another.")
    if not (data := pipeline.data):
        return
    if data.revision and not str(data.train or data.held_out).startswith(HUB_DATASETS):
        yield Problem("data.revision", "Only a dataset on the Hub has revisions.", "Remove it.")
    if data.chat_template and not data.train:
        remedy = "Save it in the model's folder, as chat_template.jinja."
        yield Problem("data.chat_template", "Only training gives a model another template.", remedy)


def _training_conflicts(train: Train) -> Iterator[Problem]:
    for key in ("lora", "continue_from"):
        if train.method == "full" and getattr(train, key):
            yield Problem(f"train.{key}", "Full training has no adapter.", "Remove it, or set train.method to lora.")
    if getattr(train, other := "sft" if train.objective == "dpo" else "dpo"):
        remedy = f"Move them to train.{train.objective}, or set train.objective to {other}."
        yield Problem(
            f"train.{other}", f"The objective is {train.objective}, so these options would be unused.", remedy
        )


def _quality_conflicts(pipeline: Pipeline) -> Iterator[Problem]:
    quality = pipeline.quality
    for key in ("metrics", "min", "judge") if not pipeline.data else ():
        if getattr(quality, key):
            yield Problem(f"quality.{key}", "There are no rows to score.", "Add data.held_out.")
    if "judge" in (*quality.metrics, *quality.min) and not quality.judge:
        yield Problem("quality.judge", "The metric judge needs a model to ask.", "Add quality.judge.url.")
    for number, case in enumerate(quality.cases if isinstance(quality.cases, list) else ()):
        if not case.model_dump(exclude={"prompt", "system", "tools"}, exclude_none=True):
            remedy = "Add exact, contains, pattern, json_schema or tool_call."
            yield Problem(f"quality.cases[{number}]", "It expects nothing, so it cannot fail.", remedy)

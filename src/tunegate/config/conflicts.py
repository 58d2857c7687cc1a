"""Finds settings that are each valid but contradict one another."""

from collections.abc import Iterator

from tunegate.config.pipeline import Pipeline
from tunegate.config.problems import Problem
from tunegate.config.values import HUB_DATASETS


def conflicts(pipeline: Pipeline) -> Iterator[Problem]:
    if pipeline.train.method == "full" and pipeline.train.lora:
        yield Problem("train.lora", "Full training has no adapter.", "Remove it, or set train.method to lora.")
    if pipeline.data and pipeline.data.revision and not pipeline.data.train.startswith(HUB_DATASETS):
        yield Problem("data.revision", "Only a dataset on the Hub has revisions.", "Remove it.")
    for number, case in enumerate(pipeline.quality.cases):
        if not case.model_dump(exclude={"prompt", "system", "tools"}, exclude_none=True):
            remedy = "Add exact, contains, pattern, json_schema or tool_call."
            yield Problem(f"quality.cases[{number}]", "It expects nothing, so it cannot fail.", remedy)

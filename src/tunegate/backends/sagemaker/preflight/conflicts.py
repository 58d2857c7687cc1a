"""Settings that SageMaker would refuse."""

import re
from collections.abc import Iterator

from tunegate.config.pipeline import Serve, Train
from tunegate.config.problems import Problem
from tunegate.engines.catalog import MODEL_FOLDER, load_engine
from tunegate.engines.plan import instances

MAX_VARIABLES = 96  # SageMaker takes 100, and tunegate adds up to four.
MAX_VARIABLE_BYTES = 1024


def training_conflicts(train: Train) -> Iterator[Problem]:
    if train.instance is None:
        yield Problem("train.instance", "Training on SageMaker needs an instance type.", "Name one: ml.g5.2xlarge.")
    if train.instances[1:] and train.spot:
        yield Problem("train.instance", "SageMaker takes only one type for a spot job.", "Name one, or remove spot.")
    if len({bool(instances()[name].gpus) for name in train.instances}) > 1:
        yield Problem("train.instance", "A job has one image, for GPUs or for CPUs.", "Name types of one kind.")


def serving_conflicts(serve: Serve) -> Iterator[Problem]:
    if serve.instance is None or not all(instances()[name].gpus for name in serve.instances):
        yield Problem("serve.instance", "Serving on SageMaker needs a GPU instance type.", "Name one: ml.g5.2xlarge.")
    if serve.canary_percent and serve.count < 2:
        message = "A canary is at most half of the instances, so it needs two."
        yield Problem("serve.canary_percent", message, "Raise serve.count, or remove it.")
    if (scaling := serve.autoscaling) and scaling.max_count < serve.count:
        yield Problem("serve.autoscaling.max_count", "It is below serve.count, the least number.", "Raise it.")
    if scaling and (scaling.min_count or 0) > serve.count:
        message = "It is above serve.count, with which the endpoint starts."
        yield Problem("serve.autoscaling.min_count", message, "Raise serve.count.")
    if serve.scales_to_zero and serve.canary_percent:
        message = "An endpoint that scales to zero is updated one copy at a time, and has no canary."
        yield Problem("serve.canary_percent", message, "Remove it.")
    if serve.scales_to_zero and serve.alarms and serve.count < 2:
        message = "SageMaker watches alarms while it updates at most half of the copies, so that needs two."
        yield Problem("serve.alarms", message, "Raise serve.count, or remove them.")
    for key, is_set in {"host": not serve.is_on_loopback, "key_variable": serve.key_variable, "tls": serve.tls}.items():
        if is_set:
            yield Problem(f"serve.{key}", "SageMaker has its own address, and IAM guards it.", "Remove it.")
    if serve.adapter:
        yield Problem("serve.adapter", "On SageMaker, tunegate serves merged models.", "Remove it.")
    if serve.capture and serve.scales_to_zero:
        message = "The releases of an endpoint that scales to zero share a config, so none has a capture of its own."
        yield Problem("serve.capture", message, "Remove it, or raise serve.autoscaling.min_count to 1.")
    yield from _variables(serve)


def _variables(serve: Serve) -> Iterator[Problem]:
    known = load_engine(serve.named_engine).variables
    if len(serve.env) > MAX_VARIABLES:
        yield Problem("serve.env", f"There is room for {MAX_VARIABLES} variables.", "Remove some.")
    for name, value in serve.env.items():
        key = f"serve.env.{name}"
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            yield Problem(key, "SageMaker refuses this name.", "Use letters, digits and underscores.")
        elif max(len(name), len(value.encode())) > MAX_VARIABLE_BYTES:
            yield Problem(key, f"SageMaker takes up to {MAX_VARIABLE_BYTES} bytes.", "Shorten it.")
        elif name in known and known[name].setting == "model" and value.rstrip("/") != MODEL_FOLDER:
            yield Problem(key, "The endpoint would load another model than the one that was judged.", "Remove it.")

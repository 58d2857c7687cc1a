"""Estimates how long training and evaluation take, from the tokens to compute and the hardware's data sheet."""

import math
import os
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tunegate.backends.compute import Demand, Duration
from tunegate.engines.plan import GIB, Hardware, instances
from tunegate.model.checkpoint import Checkpoint
from tunegate.pipeline.plan.data_plan import DataPlan
from tunegate.pipeline.plan.evaluation_plan import EvaluationPlan
from tunegate.pipeline.plan.training_plan import TrainingPlan
from tunegate.stages.data.rows import questions_of
from tunegate.stages.data.split import Split
from tunegate.stages.evaluate.job import MOST_BATCH_PROMPTS
from tunegate.stages.serve.sizing.speed import count_work, gpu_named
from tunegate.stages.train.halving import whole_trainings
from tunegate.stages.train.passes import model_obstacle
from tunegate.stages.train.prefix_tree import added_nodes

# transformers reaches about these shares of a GPU's data sheet.
COMPUTE_SHARE = 0.35
MEMORY_SHARE = 0.6
# Python takes about this long to start one layer's kernels.
LAYER_SECONDS = 6e-4
STAGE_WORK = {"train": "training", "export": "evaluation"}
CORE_FLOPS = 6e10
CPU_BYTES_PER_SECOND = 2e10


class Rates(NamedTuple):
    """One device's speed."""

    flops: float
    bytes_per_second: float
    value_bytes: int


def _rates(hardware: Hardware) -> Rates | None:
    """Return None for a GPU whose data sheet is not known."""
    if not hardware.gpus:
        # A rented CPU has at least a core for each 8 GiB.
        cores = (hardware.ram_bytes or 0) / (8 * GIB) if hardware.instance else os.cpu_count() or 1
        return Rates(max(1, cores) * CORE_FLOPS, CPU_BYTES_PER_SECOND, 4)
    # A driver's name for a GPU has other words around that of its data sheet.
    names = (hardware.gpu, *(word + size for word in re.split("[ -]", hardware.gpu or "") for size in ("", " 80GB")))
    gpu = next(filter(None, map(gpu_named, names)), None)
    return gpu and Rates(gpu.tflops * 1e12 * COMPUTE_SHARE, gpu.memory_gbs * 1e9 * MEMORY_SHARE, 2)


def _active_parameters(model: Checkpoint) -> float:
    """Count the weights that one token is multiplied by."""
    sizes = model.geometry
    if model.layout is None:
        return sum(model.parameter_counts)
    work = count_work(model.layout)
    active = min(1, max(1, sizes.active_experts) / work.experts) if work.experts else 0
    return work.dense_values + active * work.expert_values + sizes.vocabulary * sizes.hidden


def _training_seconds(training: TrainingPlan, base: Checkpoint, rates: Rates) -> float:
    # The backward pass is as large as the forward one, and twice that if it also makes the weights' gradients.
    passes = 2 + (training.method == "full") + training.steps.recomputes + (training.objective == "dpo")
    devices = training.hardware.ranks if training.hardware.device == "cuda" else 1
    return 2 * passes * _active_parameters(base) * training.steps.computed_tokens / (rates.flops * devices)


def _evaluation(
    evaluation: EvaluationPlan, held_out: Split, model: Checkpoint, hardware: Hardware, rates: Rates, others: int
) -> Duration:
    """`others` is the number of models that the new one is compared with."""
    sample = [example for row in held_out.drawn for example in row.examples]
    rows = [*evaluation.held_out.rows, *evaluation.live.rows]
    if not (sample and rows):
        return Duration("export", 0)
    questions = max(1, len(questions_of(*rows)))
    scale = len(rows) / len(held_out.drawn)
    ids = sorted(example.input_ids for example in sample)
    tokens = scale * sum(map(len, ids))
    read = 2 * tokens if model_obstacle(model.config) else scale * sum(added_nodes(ids))
    answer = scale * sum(example.trained_tokens for example in sample) / questions

    sizes = model.geometry
    weights_bytes = sum(model.parameter_counts) * rates.value_bytes
    token_bytes = (4 + rates.value_bytes) * sum(layers * each.kv_heads * each.head_dim for each, layers in sizes.caches)
    context = min(read, tokens) / questions
    free_bytes = max(0, hardware.total_gpu_bytes - weights_bytes) / 2 if hardware.gpus else 4e9
    limit = evaluation.held_out.answer_tokens or evaluation.live.answer_tokens
    batch = max(1, min(MOST_BATCH_PROMPTS, questions, free_bytes // max(1, token_bytes * (2 * context + limit))))
    multiplying = 2 * _active_parameters(model) / rates.flops

    def seconds(answer_tokens: float, steps: float) -> float:
        # The GPUs of a spread model take turns, so they are as fast as one.
        step = max(weights_bytes / rates.bytes_per_second, sizes.layers * LAYER_SECONDS)
        each = multiplying + token_bytes * (context + answer_tokens / 2) / rates.bytes_per_second
        return read * multiplying + math.ceil(questions / batch) * steps * step + questions * answer_tokens * each

    # The new model answers at the length of the references. Another may go on to the limit.
    likely = seconds(answer, min(limit, held_out.longest_answer_tokens)) + others * seconds(limit, limit)
    return Duration("export", likely, seconds(answer, answer) * COMPUTE_SHARE)


def estimate_durations(
    rows: DataPlan, evaluation: EvaluationPlan, model: Checkpoint, demands: Sequence[Demand], others: int
) -> list[Duration]:
    """Estimate each stage whose hardware is known. That of this machine is looked up only for training."""
    training = rows.training
    hardware = {demand.stage: instances()[demand.instance] for demand in demands if demand.kind == "job"}
    if training and not training.machine.is_rented:
        own = training.machine.node
        hardware = {"export": own} | hardware | {"train": own if training.hardware.device == "cuda" else Hardware()}
    rates = {stage: _rates(each) for stage, each in hardware.items()}
    durations = []
    if training and (speed := rates.get("train")):
        mean = statistics.fmean(_training_seconds(trial, model, speed) for trial in rows.trials)
        durations.append(Duration("train", mean * whole_trainings(len(rows.trials))))
    if rows.data and model.is_causal and (speed := rates.get("export")):
        durations.append(_evaluation(evaluation, rows.data.held_out, model, hardware["export"], speed, others))
    return [duration for duration in durations if duration.seconds]


def describe_durations(durations: Sequence[Duration]) -> list[str]:
    def spoken(seconds: float) -> str:
        return f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{math.ceil(seconds / 60)} min"

    parts = [f"{STAGE_WORK[each.stage]} {spoken(each.seconds)}" for each in durations]
    return [f"a rough estimate of the time: {', '.join(parts)}"] if parts else []

"""Chooses trees or TRL's batches, the size of a pass and the checkpointing, for the rows and the memory at hand."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunegate.config.pipeline import Train
from tunegate.model.checkpoint import Checkpoint
from tunegate.stages.data.split import Split
from tunegate.stages.train import passes, settings
from tunegate.stages.train.job import PassPlan
from tunegate.stages.train.training_memory import TrainingMemory, estimate_training

# Larger passes are no faster.
CPU_PASS_TOKENS = 1024
GPU_PASS_TOKENS = 4096
# A CPU takes seconds for a pass, and a training of so few of them meets its largest soon enough.
LEAST_TRIED_PASSES = 20
USED_MEMORY_SHARE = 0.8
# A pass that holds more than TRL's batch would must fit even if its activations are estimated too low.
ACTIVATIONS_MARGIN = 2.5
# A narrower model's matrices are too small to gain from bfloat16 on a CPU.
LEAST_BFLOAT16_WIDTH = 512
CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")
TURNED_OFF = "train.share_prefixes is false"


@dataclass(frozen=True)
class StepPlan:
    passes: PassPlan
    memory: TrainingMemory
    recomputes: bool
    tokens: int
    """The tokens in the rows of all the steps."""
    computed_tokens: int

    @property
    def summary(self) -> str:
        if self.passes.no_trees:
            return f"its {self.tokens:,} tokens are computed row by row: {self.passes.no_trees}"
        saved = f"about {self.computed_tokens:,} of its {self.tokens:,} tokens"
        return f"rows that start alike share those tokens, which leaves {saved} to compute"


class Shape(NamedTuple):
    tokens: int
    recomputes: bool


def _room_bytes(machine: settings.Machine, hardware: settings.Hardware) -> float:
    """Return one rank's memory, or 0 if it is not known."""
    if hardware.device == "cpu":
        return (machine.node.ram_bytes or 0) * machine.nodes / hardware.ranks
    free = (gpu.free_bytes for gpu in machine.local_gpus[: hardware.ranks])
    return min(free, default=machine.node.gpu_memory_bytes or 0)


def _speed_options(
    train: Train, base: Checkpoint, machine: settings.Machine, hardware: settings.Hardware
) -> dict[str, Any]:
    import torch

    is_open = "bf16" not in train.options and train.method != "qlora" and base.geometry.hidden >= LEAST_BFLOAT16_WIDTH
    is_native = hardware.device == "cpu" and not machine.is_rented and torch.cpu.get_capabilities().get("avx512_bf16")
    return {"bf16": True} if is_open and is_native else {}


def _keeps_more(train: Train, lora: Mapping[str, Any], base: Checkpoint) -> bool:
    """Say whether each layer would keep what the estimate does not count: a copy of its weights, or a state."""
    copies = (
        base.geometry.active_experts,
        lora.get("target_parameters"),
        lora.get("use_dora"),
        train.options.get("fp16"),
    )
    return any(copies) or bool(passes.model_obstacle(base.config))


def _total_tokens(sft: Mapping[str, Any], rows: Split, ranks: int) -> int:
    in_an_epoch = rows.tokens + rows.rejected_tokens
    if sft.get("max_steps", -1) <= 0:
        return round(in_an_epoch * float(sft.get("num_train_epochs", 3)))
    steps = settings.count_steps({**sft, "max_steps": -1, "num_train_epochs": 1}, rows, ranks)
    return round(in_an_epoch * int(sft["max_steps"]) / steps)


def _fitting(wanted: Shape, least_tokens: int, may_keep: bool, fits: Callable[[Shape], bool]) -> Shape:
    """Do without checkpointing if half the wanted pass then fits. Otherwise halve the pass until it does."""
    kept = (Shape(max(least_tokens, wanted.tokens // parts), recomputes=False) for parts in (1, 2))
    shape = next(filter(fits, kept), wanted) if may_keep else wanted
    while shape.tokens > least_tokens and not fits(shape):
        shape = shape._replace(tokens=max(least_tokens, shape.tokens // 2))
    return shape


def plan_steps(
    train: Train,
    sft: Mapping[str, Any],
    lora: Mapping[str, Any],
    base: Checkpoint,
    rows: Split,
    *,
    trained: int,
    machine: settings.Machine,
    hardware: settings.Hardware,
) -> StepPlan:
    longest = rows.longest_example_tokens
    objective = train.objective
    sample = passes.SampledSteps(rows, sft, objective)
    is_on = bool(train.share_prefixes and base.is_causal and sample.item_tokens)
    rules = passes.Rules("this model cannot train on these rows" if train.share_prefixes else TURNED_OFF, False)
    rules = passes.find_rules(base.config, sft, lora, objective, longest) if is_on else rules
    options = _speed_options(train, base, machine, hardware)
    value_bytes = 2 if options or settings.trains_in_bfloat16(train, hardware) else 4
    room = _room_bytes(machine, hardware)
    on_gpu = hardware.device == "cuda"
    batch = passes.batch_tokens(sft, longest, objective)
    item = passes.item_tokens(sft, longest, objective)

    def memory(shape: Shape, ranks: int = hardware.ranks) -> TrainingMemory:
        sizes = {"ranks": ranks, "value_bytes": value_bytes, **shape._asdict()}
        return estimate_training(base, train.method, trained, objective=objective, **sizes)

    def fits(shape: Shape) -> bool:
        needed = memory(shape)
        is_bolder = shape.tokens > batch or shape.recomputes != recomputes
        margin = is_bolder * (ACTIVATIONS_MARGIN - 1) * needed.activations_bytes
        return needed.required_bytes + margin <= USED_MEMORY_SHARE * room if room else shape.tokens <= batch

    is_set = any(key.startswith(CHECKPOINTING) for key in sft)
    recomputes = all(sft.get(key) is not False for key in CHECKPOINTING)
    is_eager = is_on and passes.needs_eager_attention(base.config, sft.get("attn_implementation"))
    may_keep = is_on and bool(room) and not (is_set or is_eager or _keeps_more(train, lora, base))
    fitting = Shape(batch, recomputes=False) if may_keep and fits(Shape(batch, False)) else Shape(batch, recomputes)
    shape = _fitting(fitting, item if rules.regroups else batch, False, fits)
    no_trees = rules.no_trees
    computed = sample.tokens
    if not no_trees:
        tree = shape
        if rules.regroups:
            # Each pass computes a shared prefix anew, and has FSDP gather the model.
            wanted = max(GPU_PASS_TOKENS, batch) if on_gpu else max(CPU_PASS_TOKENS, 2 * longest)
            wanted = min(wanted, batch) if is_eager else wanted
            wanted = int(min(wanted, rules.most_tokens, 1.25 * max(sample.trees(math.inf), default=0)))
            tree = _fitting(Shape(max(item, wanted), recomputes), item, may_keep, fits)
        nodes = sum(sample.trees(tree.tokens if rules.regroups else None))
        # With flash attention, TRL joins the rows without padding.
        is_padded = objective == "dpo" or not (sft.get("padding_free") or settings.may_have_flash(sft, machine))
        ordinary = sample.padded_tokens(passes.PADDING_STEP) if is_padded else sample.tokens
        if on_gpu and is_eager and settings.may_have_flash(sft, machine):
            no_trees = "for this model, trees would need eager attention in place of flash attention"
        elif on_gpu and not sample.trees_pay_on_a_gpu(base.config, nodes, ordinary):
            no_trees = "the rows share too little for trees to beat the GPU's own kernels"
        else:
            shape, computed = tree, nodes

    options |= {} if shape.recomputes or is_set else {"activation_checkpointing": False}
    gathered = memory(Shape(longest, recomputes=True)).required_bytes + memory(shape, 1).weights_bytes
    gathered += 4 * trained
    tokens = _total_tokens(sft, rows, hardware.ranks)
    computed_tokens = round(tokens * computed / sample.tokens)
    plan = PassPlan(
        no_trees=no_trees,
        most_tokens=shape.tokens if rules.regroups and (not no_trees or shape.tokens < batch) else None,
        options=options,
        tries_largest=on_gpu or computed_tokens / hardware.ranks > LEAST_TRIED_PASSES * shape.tokens,
        probes_share=is_on,
        fits_gathered=gathered <= USED_MEMORY_SHARE * room,
    )
    return StepPlan(plan, memory(shape), shape.recomputes, tokens, computed_tokens)

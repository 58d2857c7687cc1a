"""The trainer's options with their defaults, and whether the hardware can follow them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tunegate.config.defaults import FULL_DEFAULTS, LORA_DEFAULTS, SFT_DEFAULTS
from tunegate.config.pipeline import Train
from tunegate.config.problems import Problem
from tunegate.core.errors import ConfigError
from tunegate.data.split import Split
from tunegate.engines.instances import instances
from tunegate.engines.launch import AMPERE

MOST_CPU_RANKS = 64
# Their attention keeps the rows of a pack apart, which a test shows for each.
PACKED_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "granite")
# Packing makes each step larger and their number smaller, which small data cannot afford.
LEAST_PACKED_STEPS = 200


@dataclass(frozen=True)
class Hardware:
    device: Literal["cpu", "cuda"]
    ranks: int

    def __str__(self) -> str:
        unit = "GPU" if self.device == "cuda" else "CPU rank"
        return f"FSDP2 over {self.ranks} {unit}s" if self.ranks > 1 else f"one {unit}"


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def choose_hardware(train: Train) -> Hardware:
    """`train.ranks` counts those of one machine."""
    instance = train.instance if train.backend == "sagemaker" else None
    gpus = (instances()[instance].gpus or 0) if instance else gpu_count()
    machine = instance or "this machine"
    on_cpu = train.device == "cpu" or (train.device == "auto" and not gpus)
    if not on_cpu and not gpus:
        raise ConfigError.of("config.invalid", "train.device", f"There are 0 GPUs in {machine}.", "Use auto or cpu.")
    ranks = train.ranks if isinstance(train.ranks, int) else 1 if on_cpu else gpus
    if ranks > (MOST_CPU_RANKS if on_cpu else gpus):
        limit = f"the CPU takes at most {MOST_CPU_RANKS}" if on_cpu else f"{machine} has {gpus} GPUs"
        remedy = "Lower train.ranks or leave it out. To train without a GPU, set train.device: cpu."
        raise ConfigError.of("config.invalid", "train.ranks", f"Training needs {ranks} ranks, and {limit}.", remedy)
    return Hardware("cpu" if on_cpu else "cuda", ranks * (train.nodes if instance else 1))


def sft_options(train: Train) -> dict[str, Any]:
    steps = {"save_strategy": "steps"} if "save_steps" in train.sft else {}
    return SFT_DEFAULTS | (FULL_DEFAULTS if train.method == "full" else {}) | steps | train.sft


def lora_options(train: Train) -> dict[str, Any]:
    return {} if train.method == "full" else LORA_DEFAULTS | train.lora


def has_bfloat16(train: Train, hardware: Hardware) -> bool:
    if hardware.device == "cpu":
        return False
    if train.backend == "sagemaker":
        return (instances()[str(train.instance)].capability or 0) >= AMPERE
    import torch

    return torch.cuda.get_device_capability()[0] >= AMPERE


def trains_in_bfloat16(train: Train, hardware: Hardware) -> bool:
    return bool(train.sft.get("bf16", has_bfloat16(train, hardware) and not train.sft.get("fp16")))


def hardware_problems(train: Train, hardware: Hardware) -> Iterator[Problem]:
    sft, is_recent = train.sft, has_bfloat16(train, hardware)
    where = "the CPU" if hardware.device == "cpu" else "a GPU from before Ampere"
    wishes = {
        "bf16": hardware.device == "cuda" and sft.get("bf16") and not is_recent,
        "tf32": sft.get("tf32") and not is_recent,
        "fp16": sft.get("fp16") and hardware.device == "cpu",
        "attn_implementation": "flash" in str(sft.get("attn_implementation")) and not is_recent,
        "use_liger_kernel": sft.get("use_liger_kernel") and hardware.device == "cpu",
    }
    for key in (key for key, is_impossible in wishes.items() if is_impossible):
        yield Problem(f"train.sft.{key}", f"It does not work on {where}.", "Remove it, or train on an A10G or newer.")
    if (
        hardware.ranks > 1
        and re.search(r"paged|bnb|8bit|32bit|ademamix", str(sft.get("optim")))
        and "torch" not in sft["optim"]
    ):
        remedy = "Remove it: FSDP already spreads the optimizer's state over the ranks."
        yield Problem("train.sft.optim", "The optimizers of bitsandbytes cannot update sharded weights.", remedy)
    is_qdora = train.method == "qlora" and train.lora.get("use_dora")
    if hardware.ranks > 1 and is_qdora and trains_in_bfloat16(train, hardware):
        message = "On a 4-bit base in bfloat16, DoRA trains weights of two types, which FSDP cannot shard together."
        yield Problem("train.lora.use_dora", message, "Remove it, or set train.method to lora.")
    if hardware.ranks > 1 and train.lora.get("trainable_token_indices"):
        remedy = "Train on one rank, or list lm_head and embed_tokens in modules_to_save instead."
        yield Problem("train.lora.trainable_token_indices", "PEFT cannot train single rows under FSDP.", remedy)


def count_steps(sft: dict[str, Any], rows: Split, ranks: int) -> int:
    """With packing, if no room were left in any pack."""
    if sft.get("max_steps", -1) > 0:
        return int(sft["max_steps"])
    examples = math.ceil(rows.tokens / sft["max_length"]) if sft.get("packing") else rows.examples
    rounded = math.floor if sft.get("dataloader_drop_last") else math.ceil
    batches = rounded(examples / (sft.get("per_device_train_batch_size", 8) * ranks))
    in_an_epoch = max(1, math.ceil(batches / sft.get("gradient_accumulation_steps", 1)))
    return math.ceil(in_an_epoch * float(sft.get("num_train_epochs", 3)))


def with_packing(sft: dict[str, Any], rows: Split, hardware: Hardware, model_type: str) -> dict[str, Any]:
    """Turns it on where that is safe, and the user has said nothing that it would change the meaning of."""
    is_open = not sft.keys() & {"packing", "padding_free", "max_steps", "train_sampling_strategy"} and sft["max_length"]
    if hardware.device != "cuda" or model_type not in PACKED_TYPES or not is_open:
        return sft
    packed = sft | {"packing": True}
    return packed if count_steps(packed, rows, hardware.ranks) >= LEAST_PACKED_STEPS else sft

"""The trainer's options with their defaults, and checks that the hardware and the model support them."""

import math
import os
import re
import shutil
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from tunegate.config.pipeline import Train
from tunegate.config.problems import Problem
from tunegate.config.trainer_options import DPO_LEARNING_RATES, FULL_DEFAULTS, LORA_DEFAULTS, SFT_DEFAULTS
from tunegate.core.errors import ConfigError
from tunegate.core.system.gpus import Gpu
from tunegate.engines.plan import AMPERE
from tunegate.engines.plan import Hardware as Node
from tunegate.model.architecture.layout import read_geometry, text_part
from tunegate.model.architecture.meta_model import auto_class, meta_model, read_config
from tunegate.stages.data.split import Split

FLASH_ATTENTION = "flash_attention_2"
LARGEST_FLASH_HEAD = 256
TINY_LAYERS = 8  # This is enough for every kind of layer of a hybrid model to occur.
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers")
WIDTHS = ("hidden_size", "n_embd", "d_model")
MOST_PARAMETERS = 100_000_000
# A key that matches is lowered to this value in the tiny copy.
TINY_SIZES = {
    r"vocab_size.*|.*intermediate_size.*|ffn_.*dim|n_inner|block_ff_dim": 32,
    r"(num|n)_(local_|routed_)?experts|num_experts_per_tok|top_k_experts": 2,
    r"num_attention_heads|num_key_value_heads|n_heads?": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
}
TOLERANCE = 1e-3
MOST_CPU_RANKS = 64
# Packing makes each step larger and their number smaller, which small data cannot afford.
LEAST_PACKED_STEPS = 200
EVALUATIONS = 10


def model_class(document: Mapping[str, Any]) -> Any:
    config = read_config(document)
    return auto_class(config)._model_mapping[type(config)]


def only_attends(document: Mapping[str, Any]) -> bool:
    """Return whether attention is the only way in which one token can affect the next."""
    sizes = read_geometry(read_config(document).to_dict())
    attending = sum(layers for _, layers in sizes.caches) + sizes.shared_layers
    return attending == sizes.layers and not model_class(document)._is_stateful


def flash_attention_problem(document: Mapping[str, Any]) -> str | None:
    """Say why the model cannot use FlashAttention 2, or return None if it can."""
    own = model_class(document)
    kernels = getattr(own, "_compatible_flash_implementations", None)
    if not own._supports_flash_attn or (kernels is not None and FLASH_ATTENTION not in kernels):
        return f"{own.__name__} does not support it"
    sizes = read_geometry(read_config(document).to_dict())
    largest = max([sizes.head_dim, *(cache.head_dim for cache, _ in sizes.caches)])
    problem = f"it has heads of size {largest}, and the limit is {LARGEST_FLASH_HEAD}"
    return problem if largest > LARGEST_FLASH_HEAD else None


def _tiny_config(document: Mapping[str, Any]) -> Any:
    full = read_config({**text_part(read_config(document).to_dict()), "quantization_config": None}).to_dict()
    sizes = read_geometry(full)
    layers = min(sizes.layers, TINY_LAYERS)
    tiny = {
        key: value[:layers] if isinstance(value, list) and len(value) == sizes.layers else value
        for key, value in full.items()
    }
    for pattern, most in TINY_SIZES.items():
        tiny |= {
            key: min(value, most) for key, value in full.items() if type(value) is int and re.fullmatch(pattern, key)
        }
    tiny |= {key: layers for key in LAYER_COUNTS if key in full}
    if sizes.heads:
        width = read_geometry(tiny).heads * (sizes.hidden // sizes.heads)
        # The kernels for experts take only multiples of 8. A model with its own head size can have any width.
        tiny |= {key: math.ceil(width / 8) * 8 if full.get("head_dim") else width for key in WIDTHS if key in full}
    left_out = ("per_layer_config", "quantization_config", "dtype")
    return read_config({key: value for key, value in tiny.items() if key not in left_out} | {"pad_token_id": None})


def keeps_rows_apart(document: Mapping[str, Any]) -> bool | None:
    """Try whether rows that are joined into one sequence stay apart. None means that no tiny copy could be built."""
    import torch

    def second_row(model: Any, first: list[int]) -> Any:
        ids = torch.tensor([[*first, 4, 5, 6]])
        positions = torch.tensor([[0, 1, 2, 0, 1, 2]])
        return model(input_ids=ids, position_ids=positions, use_cache=False).logits[0, len(first) :]

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        try:
            config = _tiny_config(document)
            if meta_model(config.to_dict()).num_parameters() > MOST_PARAMETERS:
                return None
            model = auto_class(config).from_config(config, trust_remote_code=False).eval()
            for parameter in model.parameters():  # The usual start is so close to zero that a leak would not show.
                parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1)
            before = second_row(model, [1, 2, 3])
            after = second_row(model, [7, 8, 9])
        except Exception:  # A class may refuse such small sizes in any way.
            return None
    return bool((before - after).abs().max() <= TOLERANCE * before.abs().max())


@dataclass(frozen=True)
class Machine:
    """The hardware that a back end offers for training."""

    name: str
    gpus: int = 0
    compute_capability: float = 0
    nodes: int = 1
    is_rented: bool = False
    deciding_settings: tuple[str | int | None, ...] = ()
    """The back end's settings that can change the trained weights, such as its image."""
    local_gpus: tuple[Gpu, ...] = ()
    """The GPUs of this machine in the order in which training takes them: those that nothing else holds come first."""

    node: Node = field(default_factory=Node)
    """The name and the memory of one node's GPUs, and its RAM, as far as they are known."""

    @property
    def idle_gpus(self) -> int:
        """Count the GPUs that training takes by default. If other processes hold them all, it has to share."""
        return sum(not gpu.is_busy for gpu in self.local_gpus) or self.gpus


@dataclass(frozen=True)
class Hardware:
    """The part of a machine that training uses."""

    device: Literal["cpu", "cuda"]
    ranks: int
    has_bfloat16: bool = False

    def __str__(self) -> str:
        unit = "GPU" if self.device == "cuda" else "CPU rank"
        return f"FSDP2 over {self.ranks} {unit}s" if self.ranks > 1 else f"one {unit}"


def choose_hardware(train: Train, machine: Machine) -> Hardware:
    """Resolve `train.device` and `train.ranks`. The setting is for one node, and the result is the total."""
    gpus = machine.gpus
    on_cpu = train.device == "cpu" or (train.device == "auto" and not gpus)
    if not on_cpu and not gpus:
        message = f"There are 0 GPUs in {machine.name}."
        raise ConfigError.of("config.invalid", "train.device", message, "Use auto or cpu.")
    ranks = train.ranks if isinstance(train.ranks, int) else 1 if on_cpu else machine.idle_gpus
    if ranks > (MOST_CPU_RANKS if on_cpu else gpus):
        limit = f"the CPU takes at most {MOST_CPU_RANKS}" if on_cpu else f"{machine.name} has {gpus} GPUs"
        remedy = "Lower train.ranks or leave it out. To train without a GPU, set train.device: cpu."
        raise ConfigError.of("config.invalid", "train.ranks", f"Training needs {ranks} ranks, and {limit}.", remedy)
    has_bfloat16 = not on_cpu and machine.compute_capability >= AMPERE
    return Hardware("cpu" if on_cpu else "cuda", ranks * machine.nodes, has_bfloat16)


def missing_compiler() -> str | None:
    """Say what Triton lacks here for building a kernel's launcher, if it is installed and lacks anything."""
    if not find_spec("triton"):
        return None
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "a C compiler"
    return None if Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file() else "Python's headers"


def sft_options(train: Train) -> dict[str, Any]:
    """Return the trainer's options with their defaults, for either objective."""
    steps = {"save_strategy": "steps"} if "save_steps" in train.options else {}
    rate = {"learning_rate": DPO_LEARNING_RATES[train.method]} if train.objective == "dpo" else {}
    return SFT_DEFAULTS | (FULL_DEFAULTS if train.method == "full" else {}) | rate | steps | train.options


def lora_options(train: Train) -> dict[str, Any]:
    return {} if train.method == "full" else LORA_DEFAULTS | train.lora


def may_have_flash(sft: Mapping[str, Any], machine: Machine) -> bool:
    """Say whether flash attention may be in use. SageMaker's images have it."""
    named = sft.get("attn_implementation")
    return "flash" in named if named else machine.is_rented or bool(find_spec("flash_attn"))


def trains_in_bfloat16(train: Train, hardware: Hardware) -> bool:
    return bool(train.options.get("bf16", hardware.has_bfloat16 and not train.options.get("fp16")))


def hardware_problems(train: Train, hardware: Hardware) -> Iterator[Problem]:
    sft = train.options
    is_recent = hardware.has_bfloat16
    section = f"train.{train.objective}"
    where = "the CPU" if hardware.device == "cpu" else "a GPU from before Ampere"
    wishes = {
        "bf16": hardware.device == "cuda" and sft.get("bf16") and not is_recent,
        "tf32": sft.get("tf32") and not is_recent,
        "fp16": sft.get("fp16") and hardware.device == "cpu",
        "attn_implementation": "flash" in str(sft.get("attn_implementation")) and not is_recent,
        "use_liger_kernel": sft.get("use_liger_kernel") and hardware.device == "cpu",
    }
    for key in (key for key, is_impossible in wishes.items() if is_impossible):
        yield Problem(f"{section}.{key}", f"It does not work on {where}.", "Remove it, or train on an A10G or newer.")
    optimizer = str(sft.get("optim"))
    if hardware.ranks > 1 and re.search(r"paged|bnb|8bit|32bit|ademamix", optimizer) and "torch" not in optimizer:
        remedy = "Remove it: FSDP already spreads the optimizer's state over the ranks."
        yield Problem(f"{section}.optim", "The optimizers of bitsandbytes cannot update sharded weights.", remedy)
    is_qdora = train.method == "qlora" and train.lora.get("use_dora")
    if hardware.ranks > 1 and is_qdora and trains_in_bfloat16(train, hardware):
        message = "On a 4-bit base in bfloat16, DoRA trains weights of two types, which FSDP cannot shard together."
        yield Problem("train.lora.use_dora", message, "Remove it, or set train.method to lora.")
    if hardware.ranks > 1 and train.lora.get("trainable_token_indices"):
        remedy = "Train on one rank, or list lm_head and embed_tokens in modules_to_save instead."
        yield Problem("train.lora.trainable_token_indices", "PEFT cannot train single rows under FSDP.", remedy)


def with_validation(sft: dict[str, Any], rows: Split, steps: int, batch: int) -> dict[str, Any]:
    """Add the intervals at which the best checkpoint is looked for, unless they are set."""
    if not len(rows):
        message = "The best checkpoint is chosen on some of the training rows, and there are too few to spare one."
        raise ConfigError.of("config.invalid", "data.train", message, "Add rows, or keep the last checkpoint.")
    interval = math.ceil(steps / EVALUATIONS)
    return {"eval_strategy": "steps", "eval_steps": interval, "per_device_eval_batch_size": batch} | sft


def count_steps(sft: dict[str, Any], rows: Split, ranks: int) -> int:
    """Count the optimizer steps. With packing this is a lower bound, as it takes every pack to be full."""
    if sft.get("max_steps", -1) > 0:
        return int(sft["max_steps"])
    examples = math.ceil(rows.tokens / sft["max_length"]) if sft.get("packing") else rows.examples
    rounded = math.floor if sft.get("dataloader_drop_last") else math.ceil
    batches = rounded(examples / (sft.get("per_device_train_batch_size", 8) * ranks))
    in_an_epoch = max(1, math.ceil(batches / sft.get("gradient_accumulation_steps", 1)))
    return math.ceil(in_an_epoch * float(sft.get("num_train_epochs", 3)))


def with_packing(sft: dict[str, Any], rows: Split, hardware: Hardware, config: Mapping[str, Any]) -> dict[str, Any]:
    """Turn packing on if it is safe for the model and changes the meaning of none of the user's options."""
    is_open = not sft.keys() & {"packing", "padding_free", "max_steps", "train_sampling_strategy"} and sft["max_length"]
    packed = sft | {"packing": True}
    is_useful = (
        hardware.device == "cuda" and is_open and count_steps(packed, rows, hardware.ranks) >= LEAST_PACKED_STEPS
    )
    return packed if is_useful and keeps_rows_apart(config) else sft


def require_model_supports(sft: Mapping[str, Any], config: Mapping[str, Any], section: str = "sft") -> None:
    """Raise ConfigError for an option that the user chose, and that would crash this model or train it wrongly."""
    if sft.get("attn_implementation") == FLASH_ATTENTION and (cause := flash_attention_problem(config)):
        message = f"This model cannot use FlashAttention 2: {cause}."
        raise ConfigError.of("config.invalid", f"train.{section}.attn_implementation", message, "Remove it.")
    # Wrapped packing lets rows see each other by design.
    joins = {
        "packing": sft.get("packing") and sft.get("packing_strategy") != "wrapped",
        "padding_free": sft.get("padding_free"),
    }
    for key in filter(joins.get, joins):
        # Flash attention keeps rows apart by their positions, whatever the model does with its mask.
        has_flash = "flash" in str(sft.get("attn_implementation"))
        if not only_attends(config) or (not has_flash and keeps_rows_apart(config) is False):
            message = "It joins rows into one sequence, and in this model each would see the rows before it."
            raise ConfigError.of("config.invalid", f"train.sft.{key}", message, "Remove it.")

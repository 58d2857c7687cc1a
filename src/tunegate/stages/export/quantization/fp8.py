"""Quantizes an export to FP8 in the compressed-tensors form: a scale for each output, and none for activations.

Each step is rounded to the model's own dtype, as llm-compressor rounds it, so that both give the same bytes.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tunegate.core.errors import StageFailed
from tunegate.engines.loading.stored_forms import ROUTER
from tunegate.model.architecture.layout import OTHER_TOWER, PREDICTION_HEAD, Shape, is_expert_stack
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.weights.values import as_floats
from tunegate.stages.export.weights.floats import FP8_VALUES, Floats, from_float32, round_to, scratch
from tunegate.stages.export.weights.recipes import Derived, Fill, Output, Stored, Weights
from tunegate.stages.export.weights.saved_form import FUSED

FP8 = "F8_E4M3"
LARGEST = 448
EPSILON = {"BF16": 2.0**-7, "F16": 2.0**-10, "F32": 2.0**-23}
# Engines have FP8 kernels for attention and feed-forward layers. Recurrent and convolutional layers lose too much.
QUANTIZED = re.compile(r"\.\d+\.(self_attn|self_attention|attn|attention|mlp|feed_forward|block_sparse_moe|experts)\.")
# Of the types that store a layer's experts in one tensor, transformers loads only these from single experts.
SPLITTABLE = ("qwen3_5_moe",)
NUMBER = re.compile(r"\b\d+\b")
BOTH = {"num_bits": 8, "type": "float", "symmetric": True}
SCHEME = {
    "targets": ["Linear"],
    "weights": BOTH | {"strategy": "channel", "dynamic": False},
    "input_activations": BOTH | {"strategy": "token", "dynamic": True},
}


@cache
def _codes(dtype: str) -> NDArray[np.uint8]:
    """Map the bits of each 16-bit float to the nearest FP8 byte, with ties to the even one."""
    sizes = as_floats(np.arange(1 << 15, dtype=np.uint16), "F16" if dtype == "F16" else "BF16")
    finite = FP8_VALUES[FP8][:127]
    with np.errstate(invalid="ignore"):
        below, above = (np.searchsorted((finite[:-1] + finite[1:]) / 2, sizes, side) for side in ("left", "right"))
    codes = np.where(below % 2, above, below).astype(np.uint8)
    return np.concatenate([codes, codes | 0x80])


@dataclass(frozen=True, eq=False)
class Quantized(Derived):
    """A matrix whose rows are scaled into FP8's range. `encode` takes them as `base` computes them."""

    dtype: str
    scales: dict[int, Floats] = field(default_factory=dict)
    """The scales that are not written yet, by the first row of their block."""

    def prepare(self) -> Fill:
        return self.base.prepare()

    def row_scales(self, values: Floats) -> Floats:
        """Return each row's scale, and round the values to the model's dtype."""
        if not (isinstance(self.base, Stored) and self.base.tensor.dtype == self.dtype):
            round_to(values, self.dtype)
        scales: Floats = np.maximum(values.max(axis=1), -values.min(axis=1)) / np.float32(LARGEST)
        round_to(scales, self.dtype)
        scales[scales == 0] = EPSILON[self.dtype]
        return scales

    def encode(self, start: int, values: Floats, out: NDArray[np.uint8]) -> None:
        self.scales[start] = scales = self.row_scales(values)
        values /= scales[:, None]
        halves = scratch("raw", (values.size,), np.uint16)
        if self.dtype == "F32":
            # The lower bits only matter in that they break a tie, so one sticky bit stands for them.
            lower, upper = values.reshape(-1).view(np.uint16).reshape(-1, 2).T
            np.bitwise_or(upper, lower != 0, out=halves)
        else:
            from_float32(values, self.dtype, halves.view(np.uint8))
        np.take(_codes(self.dtype), halves, out=out, mode="wrap")


@dataclass(frozen=True)
class Scales(Derived):
    """The scales of a quantized matrix. They come from its encoding, or else it is read once more."""

    base: Quantized

    @property
    def shape(self) -> Shape:
        return (self.base.rows, 1)

    def prepare(self) -> Fill:
        blocks = [self.base.scales.pop(start) for start in sorted(self.base.scales)]
        if sum(map(len, blocks)) != self.rows:
            blocks = [self.base.row_scales(block) for block in self.base.blocks()]
        scales = np.concatenate(blocks)[:, None]
        return lambda start, out: np.copyto(out, scales[start : start + len(out)])


@dataclass(frozen=True)
class _Rows(Derived):
    """One expert's matrix, out of a stack of them."""

    first: int
    count: int

    @property
    def shape(self) -> Shape:
        return (self.count, self.base.columns)

    def prepare(self) -> Fill:
        fill = self.base.prepare()
        return lambda start, out: fill(self.first + start, out)


def _refusal(source: Checkpoint, cause: str) -> StageFailed:
    remedy = "Export it without quantizing. An engine can also quantize as it loads, with serve.quantize."
    return StageFailed.of("export.quantize", source.files.label, f"It cannot be stored as FP8, as {cause}.", remedy)


def _is_language_layer(name: str) -> bool:
    return bool(QUANTIZED.search(name)) and not OTHER_TOWER.search(name) and not PREDICTION_HEAD.search(name)


def _with_split_experts(source: Checkpoint, weights: Weights) -> Iterator[tuple[str, Output]]:
    """Give each expert its own matrices, which is the only form in which engines load quantized ones."""
    for name, output in weights.outputs.items():
        if not (is_expert_stack(name, output.recipe.shape) and _is_language_layer(name)):
            yield name, output
            continue
        if not (fused := FUSED.fullmatch(name)) or not source.model_type.startswith(SPLITTABLE):
            raise _refusal(source, f"{source.model_type} keeps its experts in a form of its own")
        parts = ["down_proj"] if fused[2] == "down_proj" else ["gate_proj", "up_proj"]
        experts = output.recipe.shape[0]
        rows = output.recipe.shape[1] // len(parts)
        for number in range(experts * len(parts)):
            expert, part = divmod(number, len(parts))
            matrix = _Rows(output.recipe, number * rows, rows)
            yield f"{fused[1]}.{expert}.{parts[part]}.weight", Output(output.dtype, matrix)


def _pattern(module: str) -> str:
    """Match a module in every layer. Engines rename a model's outer parts, so only the end of the name is used."""
    if tower := OTHER_TOWER.search(module) or PREDICTION_HEAD.search(module):
        return f"re:.*{re.escape(tower[0])}.*"
    inner = NUMBER.split(module)[-1].lstrip(".") if NUMBER.search(module) else module.rpartition(".")[2]
    prefix = "(short_)?" if inner.startswith("conv.") else ""  # vLLM's name for LFM2's `conv` is `short_conv`.
    return rf"re:(.*\.)?{prefix}{re.escape(inner)}$"


def quantize(source: Checkpoint, weights: Weights) -> None:
    """Replace the planned linear layers by their FP8 values and scales."""
    layout = source.layout
    if layout is None or layout.transposed or not source.is_causal:
        raise _refusal(source, f"{source.model_type} is not a causal model with linear layers that tunegate knows")
    matrix_dtypes = {output.dtype for output in weights.outputs.values() if len(output.recipe.shape) > 1}
    if matrix_dtypes - {*EPSILON, "I64"}:
        raise _refusal(source, f"its weights are stored as {source.packing.stored}")
    outputs = {}
    ignored = {"lm_head", _pattern(layout.head.removesuffix(".weight"))}
    count = 0
    for name, output in _with_split_experts(source, weights):
        outputs[name] = output
        if len(output.recipe.shape) != 2 or not name.endswith(".weight"):
            continue
        if _is_language_layer(name) and not ROUTER.fullmatch(name):
            matrix = Quantized(output.recipe, output.dtype)
            outputs |= {name: Output(FP8, matrix), f"{name}_scale": Output(output.dtype, Scales(matrix))}
            count += 1
        else:
            ignored.add(_pattern(name.removesuffix(".weight")))
    if not count:
        raise _refusal(source, "it has no attention or feed-forward layers")
    weights.outputs = outputs
    weights.config_edits["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": SCHEME},
        "ignore": sorted(ignored),
    }
    weights.changes.append(f"quantized {count:,} layers to FP8")

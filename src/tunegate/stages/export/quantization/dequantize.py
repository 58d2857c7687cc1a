"""Presents weights that are stored by bitsandbytes, in FP8 or in MXFP4 as floats, a block of rows at a time.

The arithmetic for bitsandbytes is that of its own kernels.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunegate.core.errors import StageFailed
from tunegate.model.architecture.layout import Shape, text_part
from tunegate.model.checkpoint import CONFIG, QUANTIZER_FILES, Checkpoint
from tunegate.model.packing import FLOAT, FP8_DTYPES, MXFP4_BLOCK
from tunegate.model.weights.headers import DTYPE_BYTES, Tensor
from tunegate.model.weights.values import FLOAT_DTYPES
from tunegate.stages.export.weights.floats import DTYPE_CODES, EVERY_BYTE, FP8_VALUES, Floats, scratch
from tunegate.stages.export.weights.recipes import Derived, Fill, Recipe, Stored

NF4_BLOCK = 64
MAX_STATE_BYTES = 4096
# The sixteen values of NormalFloat4 (Dettmers et al., QLoRA, appendix E).
NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)


QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# These scales are for activations and the cache, which float weights have no use for.
OTHER_SCALE = re.compile(r"[._](input_scale(_ub)?|activation_scale)$|\.(kv|[qkv])_scale$")
E2M1 = np.array([sign * value for sign in (1, -1) for value in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


@dataclass(frozen=True)
class Packed(Recipe):
    """A linear layer that is stored in quantized form."""

    parts: Mapping[str, Stored]
    """The layer's stored tensors, keyed by the part of their name after the module's, such as `weight.absmax`."""
    sizes: Shape

    @property
    def shape(self) -> Shape:
        return self.sizes

    def damaged_error(self, cause: str) -> StageFailed:
        remedy = "Quantize the model again, or use its float weights."
        return StageFailed.of("export.damaged", self.parts["weight"].tensor.name, f"{cause}.", remedy)


class Packed8Bit(Packed):
    def prepare(self) -> Fill:
        layout = self.parts.get("weight_format")
        if layout and layout.raw().any():
            raise self.damaged_error("Its 8-bit values are stored in a tile order that is specific to one kind of GPU")
        scales = self.parts["SCB"].to_array() * np.float32(1 / 127)

        def fill(start: int, out: Floats) -> None:
            raw = self.parts["weight"].read(start * self.columns, scratch("raw", (out.size,), np.uint8))
            np.multiply(raw.view(np.int8).reshape(out.shape), scales[start : start + len(out)], out=out)

        return fill


class Packed4Bit(Packed):
    def _scales(self) -> tuple[int, Floats]:
        """Return the number of values in a quantization block, and the scale of each block."""
        record = next(part for ending, part in self.parts.items() if "quant_state" in ending)
        try:
            state = json.loads(record.raw().tobytes()) if record.tensor.size_bytes <= MAX_STATE_BYTES else {}
            block = int(state["blocksize"])
            shape = tuple(state["shape"])
            # With double quantization, the scales are quantized too.
            if self.parts["weight.absmax"].tensor.dtype == "U8":
                scales = self.parts["weight.nested_quant_map"].to_array()[self.parts["weight.absmax"].raw(), 0]
                groups = np.arange(len(scales)) // state["nested_blocksize"]
                outer = self.parts["weight.nested_absmax"].to_array()[groups, 0]
                scales = scales * outer + np.float32(state["nested_offset"])
            else:
                scales = self.parts["weight.absmax"].to_array().reshape(-1)
        except (ValueError, KeyError, TypeError, IndexError):
            raise self.damaged_error("Its quant_state cannot be read") from None
        if shape != self.sizes or block < 2 or block % 2 or len(scales) != math.ceil(math.prod(shape) / block):
            cause = f"Its quant_state describes {list(shape)}, and config.json implies {list(self.sizes)}"
            raise self.damaged_error(cause)
        return block, scales

    def prepare(self) -> Fill:
        block, scales = self._scales()
        code = self.parts["weight.quant_map"].to_array().reshape(-1)
        # This table gives both values of a byte in one look-up. The high four bits hold the first value.
        pairs = np.stack([code[EVERY_BYTE >> 4], code[EVERY_BYTE & 15]], axis=1).view(np.uint64).reshape(-1)
        weight = self.parts["weight"]

        def fill(start: int, out: Floats) -> None:
            first, skipped = divmod(start * self.columns, block)
            count = math.ceil((skipped + out.size) / block)
            is_aligned = count * block == out.size
            values = out.reshape(count, block) if is_aligned else scratch("unpacked", (count, block))
            raw = scratch("raw", (count * block // 2,), np.uint8)
            weight.read(first * block // 2, raw[: weight.tensor.size_bytes - first * block // 2])
            numbers = scratch("numbers", raw.shape, np.intp)
            np.copyto(numbers, raw)
            np.take(pairs, numbers, out=values.reshape(-1).view(np.uint64), mode="wrap")
            values *= scales[first : first + count, None]
            if not is_aligned:
                np.copyto(out.reshape(-1), values.reshape(-1)[skipped : skipped + out.size])

        return fill


class RoundedToNf4(Derived):
    """Float weights as QLoRA saw them in training: rounded to nf4 in blocks of 64 values."""

    def prepare(self) -> Fill:
        fill_base = self.base.prepare()
        bounds = (NF4[:-1] + NF4[1:]) / 2
        # Blocks can span rows. Every `step` rows, a block and a row start at the same value.
        step = NF4_BLOCK // math.gcd(self.columns, NF4_BLOCK)

        def fill(start: int, out: Floats) -> None:
            first = start // step * step
            rows = min(math.ceil((start + len(out)) / step) * step, self.rows) - first
            blocks = np.zeros((math.ceil(rows * self.columns / NF4_BLOCK), NF4_BLOCK), np.float32)
            values = blocks.reshape(-1)[: rows * self.columns].reshape(rows, self.columns)
            fill_base(first, values)
            scales = np.abs(blocks).max(axis=1, keepdims=True)
            np.multiply(NF4[np.searchsorted(bounds, blocks * (1 / np.maximum(scales, 1e-38)))], scales, out=blocks)
            np.copyto(out, values[start - first :][: len(out)])

        return fill


def _powers_of_two(exponents: NDArray[np.uint8]) -> Floats:
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)


@dataclass(frozen=True)
class Fp8(Packed):
    """A matrix, or a stack of experts' matrices, with a scale for the whole, for each row or for each block."""

    block: tuple[int, int] | None

    def prepare(self) -> Fill:
        weight = self.parts["weight"]
        scale = self.parts["scale"]
        *_, rows, columns = self.shape
        matrices = self.rows // rows
        values = scale.to_array() if scale.tensor.dtype in FLOAT_DTYPES else _powers_of_two(scale.raw())
        across = scale.shape[-1] if len(scale.shape) == len(self.shape) else 1
        if not values.size or values.size % (matrices * across):
            raise self.damaged_error(f"Its scales have the shape {list(scale.shape)}, which does not fit it")
        scales = values.reshape(matrices, -1, across)
        height, width = (self._extent(*axis) for axis in zip((rows, columns), scales.shape[1:], (0, 1), strict=True))
        table = FP8_VALUES[weight.tensor.dtype]

        def fill(start: int, out: Floats) -> None:
            raw = weight.read(start * columns, scratch("raw", (out.size,), np.uint8))
            np.take(table, raw.reshape(out.shape), out=out, mode="wrap")
            matrix, row = np.divmod(np.arange(start, start + len(out)), rows)
            out *= np.repeat(scales[matrix, row // height], width, axis=1)[:, :columns]

        return fill

    def _extent(self, size: int, scales: int, axis: int) -> int:
        """Return how many values along an axis share one scale. The last block may be cut short."""
        if self.block and math.ceil(size / self.block[axis]) == scales:
            return self.block[axis]
        if size % scales:
            raise self.damaged_error(f"Its {size} values do not divide among {scales} scales")
        return size // scales


class Mxfp4(Packed):
    """Experts in blocks of 32 four-bit values. They are stored as outputs by inputs, and used the other way round."""

    def prepare(self) -> Fill:
        _, inputs, outputs = self.shape
        groups = inputs // MXFP4_BLOCK
        pairs = np.stack([E2M1[EVERY_BYTE & 15], E2M1[EVERY_BYTE >> 4]], axis=1)

        @lru_cache(maxsize=2)
        def packed(expert: int) -> tuple[NDArray[np.uint8], ...]:
            sizes = {"weight": outputs * inputs // 2, "scale": outputs * groups}
            raw = (self.parts[part].read(expert * size, np.empty(size, np.uint8)) for part, size in sizes.items())
            return tuple(each.reshape(outputs, groups, -1) for each in raw)

        def fill(start: int, out: Floats) -> None:
            while len(out):
                expert, row = divmod(start, inputs)
                count = min(len(out), inputs - row)
                first, skipped = divmod(row, MXFP4_BLOCK)
                blocks, scales = (part[:, first : math.ceil((row + count) / MXFP4_BLOCK)] for part in packed(expert))
                values = pairs[blocks].reshape(outputs, -1, MXFP4_BLOCK) * _powers_of_two(scales)
                out[:count] = values.reshape(outputs, -1)[:, skipped : skipped + count].T
                start = start + count
                out = out[count:]

        return fill


class FloatView(NamedTuple):
    checkpoint: Checkpoint
    """Its headers and its config are those of the model once it is dequantized."""
    recipes: Mapping[str, Recipe]
    """These compute the tensors that are not stored as the headers say."""

    def recipe(self, tensor: Tensor) -> Recipe:
        return self.recipes.get(tensor.name) or Stored(self.checkpoint.files, tensor)


def _block(source: Checkpoint) -> tuple[int, int] | None:
    settings = source.config.get("quantization_config")
    groups = settings.get("config_groups") if isinstance(settings, dict) else None
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"block_structure": [int(height), int(width)]}} if min(height, width) > 0:
                return height, width
    return source.packing.block


def _packed_recipes(source: Checkpoint) -> dict[str, Packed]:
    stored = {name: Stored(source.files, copies[0]) for name, copies in source.tensors.items()}
    recipes: dict[str, Packed] = {}
    block = _block(source)
    for name, weight in stored.items():
        shape = weight.shape
        stem = name.removesuffix("_blocks")
        scale = stored.get(f"{name}_scale_inv") or stored.get(f"{name}_scale") or stored.get(f"{stem}_scales")
        if not scale or not weight.tensor.size_bytes or f"{name}_zero_point" in stored:
            continue
        is_exponent = scale.tensor.dtype in ("U8", "F8_E8M0")
        dtype = weight.tensor.dtype
        if dtype in FP8_DTYPES and len(shape) > 1 and (is_exponent or scale.tensor.dtype in FLOAT_DTYPES):
            recipes[name] = Fp8({"weight": weight, "scale": scale}, shape, block)
        elif dtype == "U8" and is_exponent and shape == (*scale.shape, MXFP4_BLOCK // 2) and len(shape) == 4:
            recipes[stem] = Mxfp4({"weight": weight, "scale": scale}, (shape[0], shape[2] * MXFP4_BLOCK, shape[1]))
    return recipes


def as_floats(source: Checkpoint, only: Collection[str] | None = None) -> FloatView:
    """Dequantize the named modules, or else the whole model. If that cannot be done, the view changes nothing."""
    recipes = _packed_recipes(source) if source.packing.stored != FLOAT else {}
    if only is not None:
        recipes = {name: recipes[name] for module in only if (name := f"{module}.weight") in recipes}
    names = {recipe.parts["weight"].tensor.name: name for name, recipe in recipes.items()}
    scales = {recipe.parts["scale"].tensor.name for recipe in recipes.values()}
    dtype = DTYPE_CODES.get(source.declared_dtype, "BF16")

    def is_kept(name: str) -> bool:
        is_dequantized = only is None or name.rpartition(".")[0] in only
        return name not in scales and not (is_dequantized and OTHER_SCALE.search(name))

    def as_float(tensor: Tensor) -> Tensor:
        if (name := names.get(tensor.name)) is None:
            return tensor
        shape = recipes[name].shape
        return replace(tensor, name=name, dtype=dtype, shape=shape, size_bytes=math.prod(shape) * DTYPE_BYTES[dtype])

    headers = source.changed_headers(lambda tensor: [as_float(tensor)] if is_kept(tensor.name) else [])
    config = {key: value for key, value in source.config.items() if key not in QUANTIZATION_KEYS}
    if only is None and "quantization_config" in (text := text_part(config)):
        config["text_config"] = {key: value for key, value in text.items() if key not in QUANTIZATION_KEYS}
    config |= {} if only is None else {"quantization_config": _leaving_out(source.config, only)}
    kept = {name: document for name, document in source.documents.items() if only or name not in QUANTIZER_FILES}
    view = replace(source, all_headers=headers, documents={**kept, CONFIG: config})
    matrices = (tensor for header in view.headers for tensor in header.tensors if len(tensor.shape) > 1)
    is_whole = only is not None or all(tensor.dtype in (*FLOAT_DTYPES, "I64") for tensor in matrices)
    return FloatView(view, recipes) if recipes and is_whole else FloatView(source, {})


def _leaving_out(config: Mapping[str, Any], modules: Collection[str]) -> dict[str, Any]:
    """Return the quantization settings with these modules added to those that are kept as floats."""
    settings = dict(config.get("quantization_config") or {})
    key = next((key for key in ("ignore", "ignored_layers") if key in settings), "modules_to_not_convert")
    key = "ignore" if "config_groups" in settings else key
    listed = settings.get(key)
    return settings | {key: [*(listed if isinstance(listed, list) else []), *modules]}

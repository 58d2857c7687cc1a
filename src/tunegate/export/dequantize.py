"""The values of layers that bitsandbytes packed, computed as its own kernels do."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tunegate.artifact.layout import Shape
from tunegate.core.errors import StageFailed
from tunegate.export.floats import Floats, scratch
from tunegate.export.recipes import Derived, Fill, Recipe, Stored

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


@dataclass(frozen=True)
class Packed(Recipe):
    parts: Mapping[str, Stored]
    """By their endings after the module's name."""
    sizes: tuple[int, int]

    @property
    def shape(self) -> Shape:
        return self.sizes

    def damaged(self, cause: str) -> StageFailed:
        remedy = "Quantize the model again, or use its float weights."
        return StageFailed.of("export.damaged", self.parts["weight"].tensor.name, f"{cause}.", remedy)


class Packed8Bit(Packed):
    def prepare(self) -> Fill:
        layout = self.parts.get("weight_format")
        if layout and layout.raw().any():
            raise self.damaged("Its 8-bit values are in a tile order that is made for one GPU")
        scales = self.parts["SCB"].whole() * np.float32(1 / 127)

        def fill(start: int, out: Floats) -> None:
            raw = self.parts["weight"].read(start * self.columns, scratch("raw", (out.size,), np.uint8))
            np.multiply(raw.view(np.int8).reshape(out.shape), scales[start : start + len(out)], out=out)

        return fill


class Packed4Bit(Packed):
    def _scales(self) -> tuple[int, Floats]:
        """The size of a block, and the scale of each."""
        record = next(part for ending, part in self.parts.items() if "quant_state" in ending)
        try:
            state = json.loads(record.raw().tobytes()) if record.tensor.size_bytes <= MAX_STATE_BYTES else {}
            block, shape = int(state["blocksize"]), tuple(state["shape"])
            if self.parts["weight.absmax"].tensor.dtype == "U8":  # the scales are quantized in their turn
                scales = self.parts["weight.nested_quant_map"].whole()[self.parts["weight.absmax"].raw(), 0]
                outer = self.parts["weight.nested_absmax"].whole()[
                    np.arange(len(scales)) // state["nested_blocksize"], 0
                ]
                scales = scales * outer + np.float32(state["nested_offset"])
            else:
                scales = self.parts["weight.absmax"].whole().reshape(-1)
        except (ValueError, KeyError, TypeError, IndexError):
            raise self.damaged("Its quant_state cannot be read") from None
        if shape != self.sizes or block < 2 or block % 2 or len(scales) != math.ceil(math.prod(shape) / block):
            raise self.damaged(f"Its quant_state describes {list(shape)}, and config.json implies {list(self.sizes)}")
        return block, scales

    def prepare(self) -> Fill:
        block, scales = self._scales()
        code, every_byte = self.parts["weight.quant_map"].whole().reshape(-1), np.arange(256)
        # Both values of a byte in one look-up. The upper half comes first.
        pairs = np.stack([code[every_byte >> 4], code[every_byte & 15]], axis=1).view(np.uint64).reshape(-1)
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


class ThroughNf4(Derived):
    """Float weights as QLoRA saw them: rounded to nf4 in blocks of 64."""

    def prepare(self) -> Fill:
        inner, bounds = self.base.prepare(), (NF4[:-1] + NF4[1:]) / 2
        step = NF4_BLOCK // math.gcd(self.columns, NF4_BLOCK)  # rows after which a block starts a row again

        def fill(start: int, out: Floats) -> None:
            first = start // step * step
            rows = min(math.ceil((start + len(out)) / step) * step, self.rows) - first
            blocks = np.zeros((math.ceil(rows * self.columns / NF4_BLOCK), NF4_BLOCK), np.float32)
            values = blocks.reshape(-1)[: rows * self.columns].reshape(rows, self.columns)
            inner(first, values)
            scales = np.abs(blocks).max(axis=1, keepdims=True)
            np.multiply(NF4[np.searchsorted(bounds, blocks * (1 / np.maximum(scales, 1e-38)))], scales, out=blocks)
            np.copyto(out, values[start - first :][: len(out)])

        return fill

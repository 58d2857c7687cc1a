"""Conversions between the float types in a file and float32, in which export computes."""

import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunegate.model.packing import FP8_DTYPES
from tunegate.model.weights.values import FIRST_NONFINITE, as_floats

Floats = NDArray[np.float32]
DTYPE_CODES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
NUMPY_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
LARGEST_FINITE = {"F16": 65519.0, "BF16": 3.39e38}
CACHE_LINE_BYTES = 64
EVERY_BYTE = np.arange(256, dtype=np.uint8)
FP8_VALUES = {
    dtype: np.where(FIRST_NONFINITE[dtype] > (EVERY_BYTE & 127), as_floats(EVERY_BYTE, dtype), np.nan).astype("f4")
    for dtype in FP8_DTYPES
}

_buffers = threading.local()


def scratch(purpose: str, shape: tuple[int, ...], dtype: Any = np.float32) -> NDArray[Any]:
    """Return an uninitialized array, valid until this thread asks for another with the same `purpose`.

    The memory is reused because fresh memory costs a page fault for every 4 KiB.
    """
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    held = getattr(_buffers, purpose, None)
    if held is None or held.size < size_bytes:
        held = np.empty(size_bytes + CACHE_LINE_BYTES, np.uint8)
        held = held[-held.ctypes.data % CACHE_LINE_BYTES :]
        setattr(_buffers, purpose, held)
    return np.ndarray(shape, dtype, held)


def _from_upper_halves(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """View the memory two bytes further on, so that the upper half of each value but the last is a lower half.

    A cast to or from this view then needs no shift, which saves a pass over the values.
    """
    return bits.view(np.uint16)[1:-1].view(np.uint32)


def to_float32(raw: NDArray[np.uint8], dtype: str, out: Floats) -> None:
    """Convert the stored bytes of `dtype` values to float32, into `out`."""
    if dtype == "BF16":  # A bfloat16 is the upper 16 bits of a float32.
        bits = out.reshape(-1).view(np.uint32)
        halves = raw.view(np.uint16)
        bits[:1] = 0
        np.copyto(_from_upper_halves(bits), halves[:-1])
        bits.view(np.uint16)[-1:] = halves[-1:]
    else:
        np.copyto(out.reshape(-1), raw.view(NUMPY_TYPES[dtype]), casting="same_kind")


def fits_dtype(values: Floats, dtype: str) -> bool:
    """Return whether all the values are finite, and stay finite when converted to `dtype`."""
    flat = values.reshape(-1)
    largest = LARGEST_FINITE.get(dtype, 3.4028235e38)
    # The sum of squares is faster to compute than the maximum, and decides nearly every block.
    return float(np.dot(flat, flat)) < largest**2 or float(np.abs(flat).max(initial=0)) <= largest


def from_float32(values: Floats, dtype: str, out: NDArray[np.uint8]) -> None:
    """Convert float32 values to the bytes of `dtype`, into `out`, rounding to nearest with ties to even as torch does.

    The values must fit in `dtype`, and may be overwritten.
    """
    if dtype != "BF16":
        np.copyto(out.view(NUMPY_TYPES[dtype]), values.reshape(-1), casting="same_kind")
        return
    bits = _carry_into_upper_half(values)
    halves = out.view(np.uint16)
    np.copyto(halves[:-1], _from_upper_halves(bits), casting="unsafe")
    halves[-1:] = bits.view(np.uint16)[-1:]


def round_to(values: Floats, dtype: str) -> None:
    """Round float32 values, in place, to the nearest that `dtype` has."""
    if dtype == "BF16":
        bits = _carry_into_upper_half(values)
        bits &= 0xFFFF0000
    elif dtype == "F16":
        np.copyto(values, values.astype(np.float16))


def _carry_into_upper_half(values: Floats) -> NDArray[np.uint32]:
    """Change the values' bits so that their upper halves are the nearest bfloat16, and return them."""
    bits = values.reshape(-1).view(np.uint32)
    odd = scratch("delta", bits.shape, np.uint32)
    np.right_shift(bits, 16, out=odd)
    odd &= 1
    bits += odd
    bits += 0x7FFF
    return bits

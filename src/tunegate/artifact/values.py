"""Reads tensor bytes in blocks, so that memory does not grow with the model."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from tunegate.artifact.files import ModelFiles
from tunegate.artifact.headers import Tensor

BLOCK_BYTES = 8 << 20
FLOAT_DTYPES = {"F16": "<f2", "BF16": "<u2", "F32": "<f4", "F64": "<f8"}


class ValueSummary(NamedTuple):
    nonfinite_values: int
    largest_magnitude: float
    """Among the finite values."""


def blocks(files: ModelFiles, tensor: Tensor) -> Iterator[bytes]:
    with files.open(tensor.file) as stream:
        stream.seek(tensor.offset_bytes)
        for done in range(0, tensor.size_bytes, BLOCK_BYTES):
            yield stream.read(min(BLOCK_BYTES, tensor.size_bytes - done))


def summarise(files: ModelFiles, tensor: Tensor) -> ValueSummary:
    nonfinite, largest = 0, 0.0
    for block in blocks(files, tensor):
        values = np.frombuffer(block, dtype=FLOAT_DTYPES[tensor.dtype])
        if tensor.dtype == "BF16":
            # numpy has no bfloat16, which is the upper half of a float32.
            values = (values.astype(np.uint32) << 16).view(np.float32)
        finite = np.isfinite(values)
        nonfinite += values.size - int(np.count_nonzero(finite))
        largest = max(largest, float(np.abs(values).max(where=finite, initial=0)))
    return ValueSummary(nonfinite, largest)


def tensor_digest(files: ModelFiles, tensor: Tensor) -> str:
    digest = xxhash.xxh3_128()
    for block in blocks(files, tensor):
        digest.update(block)
    return digest.hexdigest()

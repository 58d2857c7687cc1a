"""Turns planned tensors into bytes. Worker threads read and compute ahead, while the caller hashes and writes."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from tunegate.artifact.headers import DTYPE_BYTES
from tunegate.core.errors import StageFailed
from tunegate.export.floats import fits_dtype, from_float32, scratch
from tunegate.export.recipes import Fill
from tunegate.export.weights import Output

PIECE_BYTES = 4 << 20
# A block of this many values stays in the processor's cache, yet is large enough that threads seldom wait.
CACHED_VALUES = 1 << 18
MAX_WORKERS = 8

Buffer = NDArray[np.uint8]
Job = tuple[int, Callable[[Buffer], object]]
"""The size in bytes of one piece of a tensor, and the function that fills a buffer with that piece."""


def _compute(name: str, output: Output, fill: Fill, start: int, block_rows: int, buffer: Buffer) -> None:
    """Fill `buffer` with the tensor's rows from `start` on, computing `block_rows` rows at a time."""
    columns = output.recipe.columns
    row_bytes = columns * DTYPE_BYTES[output.dtype]
    with np.errstate(all="ignore"):
        for done in range(0, buffer.size // row_bytes, block_rows):
            part = buffer[done * row_bytes : (done + block_rows) * row_bytes]
            values = scratch("values", (part.size // row_bytes, columns))
            fill(start + done, values)
            if not fits_dtype(values, output.dtype):
                raise _not_finite_error(name, output, is_overflow=bool(np.isfinite(values).all()))
            from_float32(values, output.dtype, part)


def _not_finite_error(name: str, output: Output, *, is_overflow: bool) -> StageFailed:
    if is_overflow:
        return StageFailed.of(
            "export.values", name, f"Its values are too large for {output.dtype}.", "Use --dtype bfloat16."
        )
    remedy = "The weights or the adapter are damaged. Use an earlier checkpoint, or train again."
    return StageFailed.of("export.values", name, "Some of its values are NaN or infinite.", remedy)


def _jobs(outputs: Iterable[tuple[str, Output]], *, is_remote: bool) -> Iterator[Job]:
    """Split the tensors into pieces. An unchanged tensor is copied as bytes, and any other is computed."""
    for name, output in outputs:
        if stored := output.copy_of:
            for start in range(0, output.size_bytes, PIECE_BYTES):
                yield min(PIECE_BYTES, output.size_bytes - start), partial(stored.read, start)
        elif output.size_bytes:
            fill = output.recipe.prepare()
            rows = output.recipe.rows
            row_bytes = output.size_bytes // rows
            piece_rows = max(1, PIECE_BYTES // row_bytes)
            block_rows = piece_rows if is_remote else max(1, CACHED_VALUES // output.recipe.columns)
            for start in range(0, rows, piece_rows):
                yield (
                    min(piece_rows, rows - start) * row_bytes,
                    partial(_compute, name, output, fill, start, block_rows),
                )


def tensor_bytes(outputs: Iterable[tuple[str, Output]], source: str) -> Generator[memoryview, None, None]:
    """Yield the bytes of the tensors in order, in pieces.

    The buffers are reused, so a piece is valid only until the next one is requested. `source` is the kind of storage
    that the weights are read from.
    """
    # An archive is read fastest from front to back, and S3 by many requests at once.
    workers = {"archive": 1, "s3": MAX_WORKERS}.get(source) or min(MAX_WORKERS, os.cpu_count() or 1)
    pending: deque[tuple[Future[object], Buffer, int]] = deque()
    free_buffers: list[Buffer] = []

    def next_piece() -> Iterator[memoryview]:
        future, buffer, size_bytes = pending.popleft()
        future.result()
        yield buffer[:size_bytes].data
        free_buffers.append(buffer)

    with threadpool_limits(1), ThreadPoolExecutor(workers) as pool:
        for size_bytes, work in _jobs(outputs, is_remote=source == "s3"):
            buffer = free_buffers.pop() if free_buffers else np.empty(PIECE_BYTES, np.uint8)
            buffer = buffer if buffer.size >= size_bytes else np.empty(size_bytes, np.uint8)
            pending.append((pool.submit(work, buffer[:size_bytes]), buffer, size_bytes))
            if len(pending) > workers + 2:
                yield from next_piece()
        while pending:
            yield from next_piece()

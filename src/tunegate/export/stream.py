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
from tunegate.export.floats import fits, narrow, scratch
from tunegate.export.recipes import Fill
from tunegate.export.weights import Output

PIECE_BYTES = 4 << 20
CACHED_VALUES = 1 << 18  # small enough to stay in the processor's cache, and large enough that threads seldom wait
MOST_WORKERS = 8

Buffer = NDArray[np.uint8]
Job = tuple[int, Callable[[Buffer], object]]
"""A number of bytes, and what fills a buffer with them."""


def _compute(name: str, output: Output, fill: Fill, start: int, block_rows: int, buffer: Buffer) -> None:
    columns = output.recipe.columns
    row_bytes = columns * DTYPE_BYTES[output.dtype]
    with np.errstate(all="ignore"):
        for done in range(0, buffer.size // row_bytes, block_rows):
            part = buffer[done * row_bytes : (done + block_rows) * row_bytes]
            values = scratch("values", (part.size // row_bytes, columns))
            fill(start + done, values)
            if not fits(values, output.dtype):
                raise _not_finite(name, output, is_overflow=bool(np.isfinite(values).all()))
            narrow(values, output.dtype, part)


def _not_finite(name: str, output: Output, *, is_overflow: bool) -> StageFailed:
    if is_overflow:
        return StageFailed.of(
            "export.values", name, f"Its values are too large for {output.dtype}.", "Use --dtype bfloat16."
        )
    remedy = "The weights or the adapter are damaged. Use an earlier checkpoint, or train again."
    return StageFailed.of("export.values", name, "Some of its values are NaN or infinite.", remedy)


def _jobs(outputs: Iterable[tuple[str, Output]], *, is_remote: bool) -> Iterator[Job]:
    for name, output in outputs:
        if stored := output.copy_of:
            for start in range(0, output.size_bytes, PIECE_BYTES):
                yield min(PIECE_BYTES, output.size_bytes - start), partial(stored.read, start)
        elif output.size_bytes:
            fill, rows = output.recipe.prepare(), output.recipe.rows
            row_bytes = output.size_bytes // rows
            piece_rows = max(1, PIECE_BYTES // row_bytes)
            block_rows = piece_rows if is_remote else max(1, CACHED_VALUES // output.recipe.columns)
            for start in range(0, rows, piece_rows):
                yield (
                    min(piece_rows, rows - start) * row_bytes,
                    partial(_compute, name, output, fill, start, block_rows),
                )


def tensor_bytes(outputs: Iterable[tuple[str, Output]], source: str) -> Generator[memoryview, None, None]:
    """In order. Each piece is overwritten once the next is asked for."""
    # An archive is read fastest from front to back, and S3 by many requests at once.
    workers = {"archive": 1, "s3": MOST_WORKERS}.get(source) or min(MOST_WORKERS, os.cpu_count() or 1)
    ahead: deque[tuple[Future[object], Buffer, int]] = deque()
    spare: list[Buffer] = []

    def next_piece() -> Iterator[memoryview]:
        future, buffer, size_bytes = ahead.popleft()
        future.result()
        yield buffer[:size_bytes].data
        spare.append(buffer)

    with threadpool_limits(1), ThreadPoolExecutor(workers) as pool:
        for size_bytes, work in _jobs(outputs, is_remote=source == "s3"):
            buffer = spare.pop() if spare else np.empty(PIECE_BYTES, np.uint8)
            buffer = buffer if buffer.size >= size_bytes else np.empty(size_bytes, np.uint8)
            ahead.append((pool.submit(work, buffer[:size_bytes]), buffer, size_bytes))
            if len(ahead) > workers + 2:
                yield from next_piece()
        while ahead:
            yield from next_piece()

"""Writes a planned export: safetensors shards, their index, the serving files and the manifest.

Worker threads read and compute ahead, while the caller hashes and writes.
"""

import itertools
import json
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel
from threadpoolctl import threadpool_limits

from tunegate.core.errors import StageFailed
from tunegate.model.checkpoint import CONFIG
from tunegate.model.weights.headers import DTYPE_BYTES, INDEX_FILE, SINGLE_FILE, encode_header
from tunegate.stages.export.plan import ExportPlan
from tunegate.stages.export.quantization.fp8 import Quantized, Scales
from tunegate.stages.export.weights.floats import fits_dtype, from_float32, scratch
from tunegate.stages.export.weights.recipes import ROWS_TOGETHER, Fill, Output
from tunegate.stages.export.write.destinations import MANIFEST_FILE, Target

SHARD_BYTES = 5 * 10**9
PIECE_BYTES = 4 << 20
# A block of this many values stays in the processor's cache, yet is large enough that threads seldom wait.
CACHED_VALUES = 1 << 18
MAX_WORKERS = 8

Buffer = NDArray[np.uint8]
Progress = Callable[[int, int], None]
"""A callback that takes the number of bytes written so far and the total number of bytes."""


class Job(NamedTuple):
    """One piece of a tensor."""

    size_bytes: int
    work: Callable[[Buffer], object]
    """This fills a buffer with the piece."""
    waits: bool = False
    """Whether the work needs the pieces before it to be done."""


class ExportedFile(BaseModel, frozen=True):
    size_bytes: int
    digest: str


class Manifest(BaseModel, frozen=True):
    """Describes an export. It holds no time and no local path, so the same input gives the same bytes."""

    format: Literal[1] = 1
    engine: str
    hub_model: str | None = None
    """The model as NAME@COMMIT, if the weights or the base model came from the Hub."""
    merged_onto: Literal["original", "nf4", "dequantized"] | None = None
    changes: list[str]
    files: dict[str, ExportedFile] = {}


def _shards(outputs: Mapping[str, Output]) -> dict[str, dict[str, Output]]:
    """Group the tensors, in order, into files of at most SHARD_BYTES. A larger tensor gets a file of its own.

    Scales stay in the file of their matrix.
    """
    groups: list[dict[str, Output]] = []
    free_bytes = 0
    for name, output in outputs.items():
        if (output.size_bytes > free_bytes and not isinstance(output.recipe, Scales)) or not groups:
            groups.append({})
            free_bytes = SHARD_BYTES
        groups[-1][name] = output
        free_bytes -= output.size_bytes
    # Readers that memory-map a file need each tensor to start at a multiple of its element size.
    groups = [dict(sorted(group.items(), key=lambda item: _misalignment(item[1]))) for group in groups]
    if len(groups) == 1:
        return {SINGLE_FILE: groups[0]}
    return {f"model-{number:05d}-of-{len(groups):05d}.safetensors": group for number, group in enumerate(groups, 1)}


def _misalignment(output: Output) -> int:
    """Return a sort key that puts last the tensors whose size would leave the next tensor misaligned."""
    return 8 - DTYPE_BYTES[output.dtype] if output.size_bytes % 8 else 0


def write_plan(plan: ExportPlan, manifest: Manifest, target: Target, progress: Progress | None = None) -> Manifest:
    """Write the export to the target, and return the manifest with each file's size and digest filled in.

    Nothing is published until every file is written and the safetensors library has accepted every weight file.
    """
    shards = _shards(plan.weights.outputs)
    small_files = {name: write() for name, write in sorted(plan.small_files.items())}
    weights_bytes = sum(output.size_bytes for output in plan.weights.outputs.values())
    if len(shards) > 1:
        weight_map = dict(sorted((name, file) for file, shard in shards.items() for name in shard))
        index = {"metadata": {"total_size": weights_bytes}, "weight_map": weight_map}
        small_files[INDEX_FILE] = (json.dumps(index, indent=2) + "\n").encode()
    headers = {
        file: encode_header({name: (output.dtype, output.recipe.shape) for name, output in shard.items()})
        for file, shard in shards.items()
    }
    total_bytes = weights_bytes + sum(map(len, (*headers.values(), *small_files.values())))
    written: dict[str, ExportedFile] = {}
    done_bytes = 0

    def hash_and_count(name: str, pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        nonlocal done_bytes
        digest = xxhash.xxh3_128()
        start = done_bytes
        for piece in pieces:
            hashed = hasher.submit(digest.update, piece)
            yield piece
            hashed.result()  # The next piece may reuse this one's memory.
            done_bytes += len(piece)
            if progress:
                progress(done_bytes, total_bytes)
        written[name] = ExportedFile(size_bytes=done_bytes - start, digest=f"xxh3-128:{digest.hexdigest()}")

    with target.publishing(total_bytes, last=CONFIG) as write, ThreadPoolExecutor(1) as hasher:
        plan.source.files.fetch(plan.source.weight_files)
        for file, shard in shards.items():
            with closing(tensor_bytes(shard.items(), plan.source.files.source)) as pieces:
                write(file, hash_and_count(file, itertools.chain([headers[file]], pieces)))
        for name, content in small_files.items():
            write(name, hash_and_count(name, [content]))
        manifest = manifest.model_copy(update={"files": dict(sorted(written.items()))})
        write(MANIFEST_FILE, [manifest.model_dump_json(indent=2).encode() + b"\n"])
    return manifest


def _compute(name: str, output: Output, fill: Fill, start: int, block_rows: int, buffer: Buffer) -> None:
    """Fill `buffer` with the tensor's rows from `start` on, computing `block_rows` rows at a time."""
    recipe = output.recipe
    columns = output.recipe.columns
    float_dtype = recipe.dtype if isinstance(recipe, Quantized) else output.dtype
    row_bytes = columns * DTYPE_BYTES[output.dtype]
    with np.errstate(all="ignore"):
        for done in range(0, buffer.size // row_bytes, block_rows):
            part = buffer[done * row_bytes : (done + block_rows) * row_bytes]
            values = scratch("values", (part.size // row_bytes, columns))
            fill(start + done, values)
            if not fits_dtype(values, float_dtype):
                raise _not_finite_error(name, float_dtype, is_overflow=bool(np.isfinite(values).all()))
            if isinstance(recipe, Quantized):
                recipe.encode(start + done, values, part)
            else:
                from_float32(values, output.dtype, part)


def _compute_whole(name: str, output: Output, buffer: Buffer) -> None:
    _compute(name, output, output.recipe.prepare(), 0, output.recipe.rows, buffer)


def _not_finite_error(name: str, dtype: str, *, is_overflow: bool) -> StageFailed:
    if is_overflow:
        return StageFailed.of("export.values", name, f"Its values are too large for {dtype}.", "Use --dtype bfloat16.")
    remedy = "The weights or the adapter are damaged. Use an earlier checkpoint, or train again."
    return StageFailed.of("export.values", name, "Some of its values are NaN or infinite.", remedy)


def _whole_groups(rows: int) -> int:
    """Round down to whole groups, which a low-rank update multiplies fastest. Fewer rows than a group stay."""
    return rows - rows % ROWS_TOGETHER if rows >= ROWS_TOGETHER else max(1, rows)


def _jobs(outputs: Iterable[tuple[str, Output]], *, is_remote: bool) -> Iterator[Job]:
    """Split the tensors into pieces. An unchanged tensor is copied as bytes, and any other is computed."""
    for name, output in outputs:
        if stored := output.copy_of:
            for start in range(0, output.size_bytes, PIECE_BYTES):
                yield Job(min(PIECE_BYTES, output.size_bytes - start), partial(stored.read, start))
        elif isinstance(output.recipe, Scales):
            yield Job(output.size_bytes, partial(_compute_whole, name, output), waits=True)
        elif output.size_bytes:
            fill = output.recipe.prepare()
            rows = output.recipe.rows
            row_bytes = output.size_bytes // rows
            piece_rows = _whole_groups(PIECE_BYTES // row_bytes)
            block_rows = piece_rows if is_remote else _whole_groups(CACHED_VALUES // output.recipe.columns)
            for start in range(0, rows, piece_rows):
                work = partial(_compute, name, output, fill, start, block_rows)
                yield Job(min(piece_rows, rows - start) * row_bytes, work)


def tensor_bytes(outputs: Iterable[tuple[str, Output]], source: str) -> Generator[memoryview, None, None]:
    """Yield the bytes of the tensors in order, in pieces.

    The buffers are reused, so a piece is valid only until the next one is requested. `source` is the kind of storage
    that the weights are read from.
    """
    # An archive is read fastest from front to back, and S3 by many requests at once.
    workers = {"archive": 1, "s3": MAX_WORKERS}.get(source) or min(MAX_WORKERS, os.cpu_count() or 1)
    pending: deque[tuple[Callable[[], object], Buffer, int]] = deque()
    free_buffers: list[Buffer] = []

    def next_piece() -> Iterator[memoryview]:
        finish, buffer, size_bytes = pending.popleft()
        finish()
        yield buffer[:size_bytes].data
        free_buffers.append(buffer)

    with threadpool_limits(1), ThreadPoolExecutor(workers) as pool:
        for size_bytes, work, waits in _jobs(outputs, is_remote=source == "s3"):
            buffer = free_buffers.pop() if free_buffers else np.empty(PIECE_BYTES, np.uint8)
            buffer = buffer if buffer.size >= size_bytes else np.empty(size_bytes, np.uint8)
            task = partial(work, buffer[:size_bytes])
            pending.append((task if waits else pool.submit(task).result, buffer, size_bytes))
            if len(pending) > 2 * workers + 2:
                yield from next_piece()
        while pending:
            yield from next_piece()

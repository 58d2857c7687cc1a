"""safetensors headers. Parsed here because the library needs a whole local file and only says that it is bad."""

import json
import math
from dataclasses import dataclass
from typing import Any, BinaryIO

from tunegate.artifact.files import ModelFiles, file_kind

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
LFS_POINTER = b"version "

DTYPE_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    offset_bytes: int
    """From the start of the file."""
    size_bytes: int


@dataclass(frozen=True)
class Header:
    file: str
    tensors: tuple[Tensor, ...]
    required_bytes: int
    """The size that the file must have."""


def read_header(file: str, stream: BinaryIO) -> Header:
    """Raises ValueError, with the cause, for anything that is not a sound header."""
    start = stream.read(8)
    if start == LFS_POINTER:
        raise ValueError("it is a Git LFS pointer, not the weights (run git lfs pull)")
    length = int.from_bytes(start, "little")
    if len(start) < 8 or length > MAX_HEADER_BYTES:
        raise ValueError("it does not start with a safetensors header")
    text = stream.read(length)
    if len(text) < length:
        raise ValueError("it ends inside its header")
    try:
        entries = {name: entry for name, entry in json.loads(text).items() if name != "__metadata__"}
        tensors = [_tensor(name, file, entry, 8 + length) for name, entry in entries.items()]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError("its header is not a list of tensors with known dtypes, shapes and offsets") from None

    position = 8 + length
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset_bytes, tensor.size_bytes)):
        needed_bytes = math.prod(tensor.shape) * DTYPE_BYTES[tensor.dtype]
        if (tensor.offset_bytes, tensor.size_bytes) != (position, needed_bytes):
            raise ValueError(f"the bytes of {tensor.name} do not fit its shape, or do not follow the tensor before it")
        position += tensor.size_bytes
    return Header(file, tuple(tensors), position)


def _tensor(name: str, file: str, entry: Any, data_start: int) -> Tensor:
    begin, end = entry["data_offsets"]
    if entry["dtype"] not in DTYPE_BYTES or not all(type(n) is int and n >= 0 for n in (begin, end, *entry["shape"])):
        raise ValueError(name)
    return Tensor(name, file, entry["dtype"], tuple(entry["shape"]), data_start + begin, end - begin)


def read_index(files: ModelFiles) -> dict[str, str]:
    """Tensor name to file name. Raises ValueError if the index cannot be read."""
    try:
        return {name: str(file) for name, file in json.loads(files.read(INDEX_FILE))["weight_map"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError("it is not JSON with a weight_map") from None


def select_weight_files(files: ModelFiles) -> list[str]:
    """The files that make up the model for transformers. Where two sets could, both: the gate then says so."""
    selected = {SINGLE_FILE} & set(files.sizes)
    if INDEX_FILE in files.sizes:
        try:
            indexed = {file for file in read_index(files).values() if file_kind(file) == "weights"}
        except ValueError:
            indexed = set()
        # An index whose files are all gone is a leftover beside model.safetensors.
        if not selected or indexed & set(files.sizes):
            selected |= indexed
    return sorted(selected or (name for name in files.sizes if file_kind(name) == "weights"))

"""Presents weights that torch saved, as .bin files or a sharded FSDP checkpoint, as one safetensors file.

Only export opens these. Pickles are loaded weights-only and onto the meta device, which tells where each tensor's bytes
lie without reading them.
"""

import bisect
import io
import itertools
import math
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from tunegate.artifact.adapter import ADAPTER_FILE
from tunegate.artifact.files import ADAPTER_CONFIG, ModelFiles, file_kind
from tunegate.artifact.headers import DTYPE_BYTES, INDEX_FILE, SINGLE_FILE, encode_header
from tunegate.artifact.ranges import ReadRange, as_file
from tunegate.core.errors import StageFailed
from tunegate.core.extras import require_extra

PICKLES = (r"pytorch_model(-\d+-of-\d+)?\.bin", r"pytorch_model_fsdp\.bin", r"adapter_model\.bin")
SHARDED = re.compile(r"((?:.*/)?pytorch_model_fsdp_\d+/|)__\d+_\d+\.distcp")
MAX_METADATA_BYTES = 256 << 20
DTYPES = {
    **{"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "float8_e4m3fn": "F8_E4M3"},
    **{"bool": "BOOL", "uint8": "U8", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64"},
}


class Span(NamedTuple):
    read: ReadRange
    offset_bytes: int
    size_bytes: int


class Pieces(NamedTuple):
    """Describes a tensor by the spans of bytes that hold its rows, in order."""

    dtype: str
    shape: tuple[int, ...]
    spans: Sequence[Span]


def with_torch_weights(files: ModelFiles) -> tuple[ModelFiles, str | None]:
    """Replace torch's files by one safetensors file and describe the change, unless the model has safetensors."""
    if any(file_kind(name) == "weights" or name == ADAPTER_FILE for name in files.sizes):
        return files, None
    folders = sorted({match[1] for name in files.sizes if (match := SHARDED.fullmatch(name))})
    pickles = next(filter(None, ([n for n in files.sizes if re.fullmatch(p, n)] for p in PICKLES)), [])
    if not pickles and not folders:
        return files, None
    if not pickles and len(folders) > 1:
        message = f"It holds {len(folders)} checkpoints, from {folders[0]} to {folders[-1]}."
        raise StageFailed.of("export.source", files.label, message, "Name the folder of the one that you mean.")
    require_extra("train", ["torch"])
    if len(pickles) > 1 and "pytorch_model.bin" in pickles:
        raise StageFailed.of(
            "export.source", files.label, "It holds two sets of .bin weights.", "Keep the current one."
        )
    files.fetch(pickles)
    tensors = {n: pieces for name in pickles for n, pieces in _pickle(files, name)} or dict(_sharded(files, folders[0]))
    name = ADAPTER_FILE if ADAPTER_CONFIG in files.sizes and any(".lora_" in n for n in tensors) else SINGLE_FILE
    what = "the .bin weights" if pickles else "the sharded FSDP checkpoint"
    return _with_file(files, name, tensors, pickles), f"consolidated {what} as safetensors"


def _unusable(name: str, cause: str) -> StageFailed:
    return StageFailed.of("export.source", name, f"{cause}.", "Load the model, and save it again with save_pretrained.")


def _from_memory(content: bytes, offset: int, buffer: memoryview) -> None:
    buffer[:] = memoryview(content)[offset : offset + len(buffer)]


def _load(read: ReadRange, start: int, size_bytes: int, name: str) -> Iterator[tuple[Any, Pieces]]:
    """Yield the keys and tensors that one `torch.save` wrote. A tensor that was saved alone has the key None."""
    import torch

    def load(device: str) -> dict[Any, Any]:
        try:
            loaded = torch.load(as_file(read, size_bytes, start), map_location=device, weights_only=True)
        except pickle.UnpicklingError:
            raise _unusable(
                name, "It is damaged, or holds more than tensors, and loading that could run code"
            ) from None
        except (RuntimeError, EOFError, ValueError, KeyError, IndexError, AssertionError) as error:
            raise _unusable(name, f"torch cannot read it: {str(error).partition('. ')[0][:200]}") from None
        found = loaded if isinstance(loaded, Mapping) else {None: loaded}
        return {key: value for key, value in found.items() if isinstance(value, torch.Tensor)}

    in_memory: dict[Any, Any] = {}
    # Only the zip form, from torch 1.6 on, keeps each tensor's bytes whole and says where.
    is_zip = as_file(read, min(size_bytes, 2), start).read() == b"PK"
    tensors = load("meta") if is_zip else (in_memory := load("cpu"))
    if not tensors:
        raise _unusable(name, "It holds no tensors at its top level")
    for key, tensor in tensors.items():
        dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
        if dtype is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise _unusable(name, f"{key} is a {type(tensor).__name__} of {tensor.dtype}, not a whole plain tensor")
        width = DTYPE_BYTES[dtype]
        offset = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        if offset is not None and tensor.is_contiguous():
            span = Span(read, start + offset + tensor.storage_offset() * width, tensor.numel() * width)
        else:
            in_memory = in_memory or load("cpu")
            content = in_memory[key].detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
            span = Span(partial(_from_memory, content), 0, len(content))
        yield key, Pieces(dtype, tuple(tensor.shape), [span])


def _pickle(files: ModelFiles, name: str) -> Iterator[tuple[str, Pieces]]:
    return ((str(key), pieces) for key, pieces in _load(partial(files.read_at, name), 0, files.sizes[name], name))


class _Record(SimpleNamespace):
    """Stands for any class in a checkpoint's .metadata, so that nothing which the file names is ever called."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {})

    __hash__ = object.__hash__  # type: ignore[assignment]


class _MetadataReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else _Record


def _sharded(files: ModelFiles, folder: str) -> Iterator[tuple[str, Pieces]]:
    def lost(what: str) -> StageFailed:
        remedy = "Gather the files from every node. If they are gone, so are those weights."
        return StageFailed.of("export.lost-weights", folder or files.label, f"The checkpoint lacks {what}.", remedy)

    name = f"{folder}.metadata"
    if name not in files.sizes:
        raise lost("its .metadata")
    try:
        metadata = _MetadataReader(
            as_file(partial(files.read_at, name), min(files.sizes[name], MAX_METADATA_BYTES))
        ).load()
        shapes = {
            key: tuple(entry.size) for key, entry in metadata.state_dict_metadata.items() if hasattr(entry, "size")
        }
        places = [
            (index.fqn, tuple(index.offset), folder + place.relative_path, int(place.offset), int(place.length))
            for index, place in metadata.storage_data.items()
            if index.fqn in shapes
        ]
    except (pickle.UnpicklingError, EOFError, AttributeError, TypeError, ValueError, IndexError, KeyError):
        raise _unusable(name, "It is not the metadata of a torch.distributed checkpoint") from None
    for _, _, file, start, size_bytes in places:
        if files.sizes.get(file, -1) < start + size_bytes:
            raise lost(f"the end of {file}" if file in files.sizes else file)

    # accelerate saves the state dict under the key "model".
    outer = (
        "model."
        if all(key.startswith("model.") for key in shapes)
        and not any(re.match(r"model\.(layers|norm)\.", k) for k in shapes)
        else ""
    )
    for key, group in itertools.groupby(sorted(places), key=lambda place: place[0]):
        chunks = [
            (corner, next(_load(partial(files.read_at, file), start, size_bytes, file))[1])
            for _, corner, file, start, size_bytes in group
        ]
        if any(any(corner[1:]) or chunk.shape[1:] != shapes[key][1:] for corner, chunk in chunks):
            raise _unusable(name, f"{key} is split along its columns, as by tensor parallelism")
        dtype = chunks[0][1].dtype
        spans = [span for _, chunk in chunks for span in chunk.spans]
        if sum(span.size_bytes for span in spans) != math.prod(shapes[key]) * DTYPE_BYTES[dtype]:
            raise lost(f"rows of {key}")
        yield key.removeprefix(outer), Pieces(dtype, shapes[key], spans)


def _with_file(files: ModelFiles, name: str, tensors: Mapping[str, Pieces], replaced: Sequence[str]) -> ModelFiles:
    header = encode_header({key: (pieces.dtype, pieces.shape) for key, pieces in tensors.items()})
    spans = [Span(partial(_from_memory, header), 0, len(header))]
    spans += [span for pieces in tensors.values() for span in pieces.spans if span.size_bytes]
    ends = list(itertools.accumulate(span.size_bytes for span in spans))

    def read_at(file: str, offset: int, buffer: memoryview) -> None:
        if file != name:
            return files.read_at(file, offset, buffer)
        while buffer:
            number = bisect.bisect_right(ends, offset)
            span = spans[number]
            count = min(len(buffer), ends[number] - offset)
            span.read(span.offset_bytes + span.size_bytes - (ends[number] - offset), buffer[:count])
            offset = offset + count
            buffer = buffer[count:]
        return None

    sizes = {file: size for file, size in files.sizes.items() if file not in (*replaced, INDEX_FILE)}
    return replace(
        files,
        sizes=sizes | {name: ends[-1]},
        open_start=lambda file: io.BytesIO(header) if file == name else files.peek(file),
        read_at=read_at,
        fetch=lambda _: None,
        contents=files.contents or {},
    )

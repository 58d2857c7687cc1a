"""Validation of exported weight files by the `safetensors` library, which is what the engines load them with.

tunegate writes the format itself, so this is an independent check of the writer. The library parses the header, and
confirms that the tensors' offsets, shapes and dtypes cover the file exactly. It reads no tensor values.
"""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tunegate.core.errors import StageFailed

LENGTH_BYTES = 8  # A file starts with the length of its JSON header, as a little-endian integer of this size.
LIBRARY_MAX_HEADER_BYTES = 100_000_000


def verify_file(name: str, path: Path) -> None:
    """Raise StageFailed unless the library accepts the file at `path`. The error calls the file `name`."""
    try:
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        message = f"The safetensors library rejects this file as tunegate wrote it ({error}). Nothing was published."
        remedy = "Export again. If the error comes back, report it as a fault in tunegate."
        raise StageFailed.of("export.invalid-output", name, message, remedy) from None


def verified_stream(name: str, pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Yield the pieces of a file that is never whole on disk, and after the last one verify it as `verify_file` does.

    The library is given a sparse temporary file with the header and the size of the bytes that were yielded.
    """
    header = bytearray()
    size_bytes = 0
    for piece in pieces:
        unread = memoryview(piece)
        while unread and (missing_bytes := _header_end(header) - len(header)):
            header += unread[:missing_bytes]
            unread = unread[missing_bytes:]
        size_bytes += len(piece)
        yield piece
    try:
        with tempfile.NamedTemporaryFile(prefix="tunegate-", suffix=".safetensors") as stand_in:
            stand_in.write(header)
            stand_in.truncate(size_bytes)
            stand_in.flush()
            verify_file(name, Path(stand_in.name))
    except OSError as error:
        message = f"The temporary file that is needed to validate it could not be used: {error}."
        remedy = "Set TMPDIR to a writable folder on a file system that supports sparse files."
        raise StageFailed.of("export.write", name, message, remedy) from None


def _header_end(start: bytearray) -> int:
    """Return the offset at which the header ends, as far as these first bytes of the file tell."""
    if len(start) < LENGTH_BYTES:
        return LENGTH_BYTES
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    # The library rejects a longer header by its length alone, so none of it has to be kept.
    return LENGTH_BYTES + (length if length <= LIBRARY_MAX_HEADER_BYTES else 0)

"""Destinations of an export. After a kill or a full disk, nothing at the destination looks like a finished model."""

import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from tunegate.core.errors import ConfigError, StageFailed
from tunegate.core.s3 import bucket_and_key
from tunegate.model.checkpoint import is_own_module
from tunegate.model.storage.files import NEEDED_KINDS, file_kind
from tunegate.model.storage.s3_files import as_prefix, connect

LENGTH_BYTES = 8  # A file starts with the length of its JSON header, as a little-endian integer of this size.
LIBRARY_MAX_HEADER_BYTES = 100_000_000
SPARE_BYTES = 16 << 20
PART_BYTES = 16 << 20
PARTS_AT_ONCE = 4
MANIFEST_FILE = "tunegate-export.json"


Write = Callable[[str, Iterable[bytes | memoryview]], None]
"""A function that writes one file, given its name and its content in pieces."""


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
        if len(header) < _header_end(header):
            header += piece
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
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    # The library rejects a longer header by its length alone, so none of it has to be kept.
    return LENGTH_BYTES + (length if length <= LIBRARY_MAX_HEADER_BYTES else 0)


class Target(Protocol):
    label: str

    def require_writable(self) -> None:
        """Raise ConfigError if the destination holds something that may not be replaced."""

    def publishing(self, size_bytes: int, last: str) -> AbstractContextManager[Write]:
        """Provide a function that writes files, and publish them when the block ends without an error.

        The file named `last` appears after all the others, so its presence shows that the export is complete.
        """


def _require_replaceable(label: str, names: list[str], *, overwrite: bool) -> None:
    """Raise ConfigError unless `names` is empty, or `overwrite` is set and all of them are a model's files."""
    if names and not overwrite:
        raise ConfigError.of("export.exists", label, "It is not empty.", "Name another place, or add --overwrite.")
    served = (*NEEDED_KINDS, "notice")
    is_export = MANIFEST_FILE in names
    holds_a_model = is_export or any(file_kind(name) == "weights" for name in names)
    own = (name == MANIFEST_FILE or file_kind(name) in served or (is_export and is_own_module(name)) for name in names)
    if foreign := [name for name, is_own in zip(names, own, strict=True) if not (is_own and holds_a_model)]:
        message = f"It holds {foreign[0]}, which is not one of a model's files, and --overwrite would delete it."
        raise ConfigError.of("export.exists", label, message, "Move that away, or name another place.")


class Folder:
    """A local folder. Files are written to a hidden staging folder, verified there, and then moved into place."""

    def __init__(self, path: Path, *, overwrite: bool = False) -> None:
        self.label = str(path)
        self._path = path.resolve()
        self._overwrite = overwrite
        # A mount point, such as a training job's /opt/ml/model, cannot be renamed, and the working directory should
        # not be. For these two, the staging folder is inside the destination and the files are moved one by one.
        self._in_place = self._path.is_mount() or self._path == Path.cwd()
        self._staging = (self._path if self._in_place else self._path.parent) / f".{self._path.name}.partial"
        self._lock = self._staging.with_suffix(".lock")

    def _existing_entries(self) -> list[Path]:
        found = self._path.iterdir() if self._path.is_dir() else ()
        return sorted(path for path in found if path not in (self._staging, self._lock) and path.name != "lost+found")

    def require_writable(self) -> None:
        if self._path.exists() and not self._path.is_dir():
            raise ConfigError.of("export.exists", self.label, "This is a file.", "Name a folder.")
        names = [f"{path.name}/" if path.is_dir() else path.name for path in self._existing_entries()]
        _require_replaceable(self.label, names, overwrite=self._overwrite)

    @contextmanager
    def publishing(self, size_bytes: int, last: str) -> Iterator[Write]:
        try:
            self._staging.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._lock, blocking=False):
                try:
                    shutil.rmtree(self._staging, ignore_errors=True)  # A killed export may have left one.
                    self._require_free_space(size_bytes)
                    self._staging.mkdir()
                    yield lambda name, pieces: self._write(f"{name}.partial" if name == last else name, pieces)
                    self._publish(last)
                finally:
                    shutil.rmtree(self._staging, ignore_errors=True)
                    self._lock.unlink(missing_ok=True)
        except Timeout:
            message = "Another export is writing here."
            raise StageFailed.of("export.in-progress", self.label, message, "Wait for it.") from None
        except (OSError, EOFError) as error:
            remedy = "Check the free disk space and the permissions, and that the source has not changed."
            message = f"The export could not be written: {error}."
            raise StageFailed.of("export.write", self.label, message, remedy) from None

    def _require_free_space(self, size_bytes: int) -> None:
        free_bytes = shutil.disk_usage(self._staging.parent).free
        if free_bytes < size_bytes + SPARE_BYTES:
            message = f"The export takes {size_bytes / 1e9:.2f} GB, and the disk has {free_bytes / 1e9:.2f} GB free."
            remedy = "Free some space, or write to another disk or to S3."
            raise StageFailed.of("export.space", self.label, message, remedy)

    def _write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        with (self._staging / name).open("wb") as stream:
            stream.writelines(pieces)
        if name.endswith(".safetensors"):
            verify_file(name, self._staging / name)

    def _publish(self, last: str) -> None:
        self.require_writable()
        (self._staging / f"{last}.partial").rename(self._staging / last)
        if self._in_place:
            for path in sorted(self._existing_entries(), key=lambda path: path.name != last):
                path.unlink()
            for path in sorted(self._staging.iterdir(), key=lambda path: path.name == last):
                path.rename(self._path / path.name)
            return
        replaced = self._staging.with_suffix(".replaced")
        shutil.rmtree(replaced, ignore_errors=True)
        with suppress(FileNotFoundError):
            self._path.rename(replaced)
        self._staging.rename(self._path)
        shutil.rmtree(replaced, ignore_errors=True)


class Prefix:
    """An S3 prefix. Large files stay unfinished uploads, which no listing shows, until all are there."""

    def __init__(self, uri: str, *, overwrite: bool = False) -> None:
        if not bucket_and_key(uri)[1].strip("/"):
            raise ConfigError.of("config.invalid", uri, "This is a whole bucket.", "Name a prefix: s3://BUCKET/model/.")
        self.label = as_prefix(uri)
        self._overwrite = overwrite
        self._s3 = connect(self.label)
        self._uploads: dict[str, tuple[str, list[dict[str, Any]]]] = {}
        self._small_files: dict[str, bytes] = {}

    def require_writable(self) -> None:
        # The S3 console marks an empty folder with an object. It is removed later, as it would fail the deployment.
        present = [name for name in self._s3.objects(self.label) if name]
        _require_replaceable(self.label, present, overwrite=self._overwrite)

    @contextmanager
    def publishing(self, size_bytes: int, last: str) -> Iterator[Write]:
        with suppress(StageFailed):  # A killed export leaves unfinished uploads, which S3 bills for.
            for upload in self._s3.listed("list_multipart_uploads", self.label, "Uploads"):
                if "/" not in (name := upload["Key"].removeprefix(bucket_and_key(self.label)[1])):
                    self._s3.call("abort_multipart_upload", self.label + name, UploadId=upload["UploadId"])
        try:
            yield self._write
            self._publish(last)
        finally:
            for name, (upload, _) in self._uploads.items():
                with suppress(StageFailed):
                    self._s3.call("abort_multipart_upload", self.label + name, UploadId=upload)

    def _write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        if not name.endswith(".safetensors"):
            self._small_files[name] = b"".join(pieces)
            return
        uri = self.label + name
        upload = self._s3.call("create_multipart_upload", uri, ChecksumAlgorithm="CRC32")["UploadId"]
        parts: list[dict[str, Any]] = []
        self._uploads[name] = (upload, parts)

        def send(number: int, content: bytes) -> dict[str, Any]:
            arguments = {"UploadId": upload, "PartNumber": number, "ChecksumAlgorithm": "CRC32"}
            reply = self._s3.call("upload_part", uri, **arguments, Body=content)
            return {"PartNumber": number} | {key: reply[key] for key in ("ETag", "ChecksumCRC32") if key in reply}

        sending: deque[Future[dict[str, Any]]] = deque()
        with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
            for number, content in enumerate(_in_parts(verified_stream(name, pieces)), start=1):
                sending.append(pool.submit(send, number, content))
                if len(sending) > PARTS_AT_ONCE:
                    parts.append(sending.popleft().result())
            parts += [future.result() for future in sending]

    def _publish(self, last: str) -> None:
        self.require_writable()
        s3 = self._s3
        prefix = self.label
        for name in sorted(s3.objects(prefix), key=lambda name: (name != last, name.endswith(".safetensors"))):
            s3.call("delete_object", prefix + name)
        for name, (upload, parts) in list(self._uploads.items()):
            s3.call("complete_multipart_upload", prefix + name, UploadId=upload, MultipartUpload={"Parts": parts})
            del self._uploads[name]
        for name in sorted(self._small_files, key=lambda name: name == last):
            s3.call("put_object", prefix + name, Body=self._small_files[name])


def _in_parts(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    held = bytearray()
    for piece in pieces:
        held += piece
        if len(held) >= PART_BYTES:
            yield bytes(held)
            held.clear()
    if held:
        yield bytes(held)

"""An export to an S3 prefix. Large files stay unfinished uploads, which no listing shows, until all are there."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from tunegate.artifact.s3 import bucket_and_key, connect, explained
from tunegate.core.errors import ConfigError
from tunegate.export.targets import Write, require_replaceable

PART_BYTES = 16 << 20
PARTS_AT_ONCE = 4


class Prefix:
    def __init__(self, uri: str, *, overwrite: bool = False) -> None:
        self._bucket, key = bucket_and_key(uri)
        if not key.strip("/"):
            raise ConfigError.of("config.invalid", uri, "This is a whole bucket.", "Name a prefix: s3://BUCKET/model/.")
        self._prefix, self._overwrite = key.removesuffix("/") + "/", overwrite
        self.label = f"s3://{self._bucket}/{self._prefix}"
        self._client = connect(uri)
        self._uploads: dict[str, tuple[str, list[dict[str, Any]]]] = {}
        self._small_files: dict[str, bytes] = {}

    def _place(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _listed(self, operation: str, key: str) -> list[Any]:
        pages = self._client.get_paginator(operation).paginate(Bucket=self._bucket, Prefix=self._prefix)
        return [item for page in pages for item in page.get(key, [])]

    def _present(self) -> list[str]:
        return [item["Key"].removeprefix(self._prefix) for item in self._listed("list_objects_v2", "Contents")]

    def require_free(self) -> None:
        with explained(self.label):
            # The console's marker of an empty folder is no content, and is removed: it would fail the deployment.
            require_replaceable(self.label, [name for name in self._present() if name], overwrite=self._overwrite)

    @contextmanager
    def publishing(self, size_bytes: int, last: str) -> Iterator[Write]:
        from botocore.exceptions import BotoCoreError, ClientError

        with explained(self.label):
            with suppress(ClientError):  # what a killed export left, and is billed for
                for upload in self._listed("list_multipart_uploads", "Uploads"):
                    if "/" not in (name := upload["Key"].removeprefix(self._prefix)):
                        self._client.abort_multipart_upload(**self._place(name), UploadId=upload["UploadId"])
            try:
                yield self._write
                self._publish(last)
            finally:
                for name, (upload, _) in self._uploads.items():
                    with suppress(BotoCoreError, ClientError):
                        self._client.abort_multipart_upload(**self._place(name), UploadId=upload)

    def _write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        if not name.endswith(".safetensors"):
            self._small_files[name] = b"".join(pieces)
            return
        upload = self._client.create_multipart_upload(**self._place(name), ChecksumAlgorithm="CRC32")["UploadId"]
        parts: list[dict[str, Any]] = []
        self._uploads[name] = (upload, parts)

        def send(number: int, content: bytes) -> dict[str, Any]:
            arguments = {"UploadId": upload, "PartNumber": number, "ChecksumAlgorithm": "CRC32"}
            reply = self._client.upload_part(**self._place(name), **arguments, Body=content)
            return {"PartNumber": number} | {key: reply[key] for key in ("ETag", "ChecksumCRC32") if key in reply}

        sending: deque[Future[dict[str, Any]]] = deque()
        with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
            for number, content in enumerate(_in_parts(pieces), start=1):
                sending.append(pool.submit(send, number, content))
                if len(sending) > PARTS_AT_ONCE:
                    parts.append(sending.popleft().result())
            parts += [future.result() for future in sending]

    def _publish(self, last: str) -> None:
        self.require_free()
        for name in sorted(self._present(), key=lambda name: (name != last, name.endswith(".safetensors"))):
            self._client.delete_object(**self._place(name))
        for name, (upload, parts) in list(self._uploads.items()):
            self._client.complete_multipart_upload(
                **self._place(name), UploadId=upload, MultipartUpload={"Parts": parts}
            )
            del self._uploads[name]
        for name in sorted(self._small_files, key=lambda name: name == last):
            self._client.put_object(**self._place(name), Body=self._small_files[name])


def _in_parts(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    held = bytearray()
    for piece in pieces:
        held += piece
        if len(held) >= PART_BYTES:
            yield bytes(held)
            held.clear()
    if held:
        yield bytes(held)

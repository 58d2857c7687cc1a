"""All access to S3, for models, data sets, exports and a pipeline's state. Objects are named by s3:// addresses."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

NOT_THERE = re.compile(r"NotFound|NoSuch|^404$")


def bucket_and_key(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def encryption(kms_key: str | None) -> dict[str, str]:
    """Return the request arguments that encrypt an object with this key."""
    return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}


@dataclass(frozen=True)
class S3:
    client: Any
    explained: Callable[[str], AbstractContextManager[None]]
    """A context manager that takes an operation's name, and turns its failure into a finding that suits the caller."""

    def call(self, operation: str, uri: str, **request: Any) -> Any:
        bucket, key = bucket_and_key(uri)
        with self.explained(operation):
            return getattr(self.client, operation)(Bucket=bucket, Key=key, **request)

    def find(self, operation: str, uri: str, **request: Any) -> Any:
        """Like `call`, but return None if the object is not there."""
        from botocore.exceptions import ClientError

        bucket, key = bucket_and_key(uri)
        with self.explained(operation):
            try:
                return getattr(self.client, operation)(Bucket=bucket, Key=key, **request)
            except ClientError as error:
                if NOT_THERE.search(str(error.response["Error"].get("Code"))):
                    return None
                raise

    def listed(self, operation: str, prefix: str, field: str, most: int | None = None) -> list[Any]:
        """Return the items in `field` of every page of a listing."""
        bucket, key = bucket_and_key(prefix)
        with self.explained(operation):
            paginator = self.client.get_paginator(operation)
            pages = paginator.paginate(Bucket=bucket, Prefix=key, PaginationConfig={"MaxItems": most})
            return [item for page in pages for item in page.get(field, [])]

    def objects(self, prefix: str, most: int | None = None) -> dict[str, Any]:
        """Return the description of each object under the prefix, by the rest of its name."""
        key = bucket_and_key(prefix)[1]
        items = self.listed("list_objects_v2", prefix, "Contents", most)
        return {item["Key"].removeprefix(key): item for item in items}

    def read(self, uri: str) -> bytes | None:
        """Return the object's content, or None if it is not there."""
        found = self.find("get_object", uri)
        with self.explained("get_object"):
            return None if found is None else bytes(found["Body"].read())

    def read_range(self, uri: str, etag: str, offset: int, buffer: memoryview) -> None:
        """Fill the buffer. The ETag keeps an object that is replaced meanwhile from being mixed with the old one."""
        found = self.call("get_object", uri, IfMatch=etag, Range=f"bytes={offset}-{offset + len(buffer) - 1}")
        with self.explained("get_object"):
            content = found["Body"].read()
        if len(content) != len(buffer):
            raise EOFError(f"{bucket_and_key(uri)[1]} ends early")
        buffer[:] = content

    def upload(self, path: Path, uri: str, **arguments: str) -> None:
        self.call("upload_file", uri, Filename=str(path), ExtraArgs=arguments)

    def upload_missing(self, folder: Path, names: Iterable[str], prefix: str, kms_key: str | None) -> None:
        """Upload the files that the prefix lacks. The caller names the prefix for its content or its run."""
        present = self.objects(prefix)
        for name in names:
            if name not in present:
                self.upload(folder / name, prefix + name, **encryption(kms_key))

    def delete_prefix(self, prefix: str) -> None:
        for name in self.objects(prefix):
            self.call("delete_object", prefix + name)

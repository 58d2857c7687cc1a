"""A model on S3: the objects under a prefix, or one archive."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

from tunegate.artifact.archive import open_archive
from tunegate.artifact.digest import listing_digest
from tunegate.artifact.files import MAX_FILES, ModelFiles, StorageProblem, too_many_files
from tunegate.artifact.ranges import as_file
from tunegate.artifact.remote import remote_stream
from tunegate.core.errors import StageFailed, TransientFailure
from tunegate.core.extras import require_extra

ARCHIVE_ENDINGS = (".tar.gz", ".tgz", ".tar", ".zip")
MAX_NAME_BYTES = 255


def bucket_and_key(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def _nothing_at(uri: str, cause: str) -> StageFailed:
    remedy = "Check the address. A training job uploads only what it saved under /opt/ml/model."
    return StageFailed.of("model.not-found", uri, f"S3 has nothing at this address ({cause}).", remedy)


@contextmanager
def explained(uri: str) -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except exceptions.ClientError as error:
        code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status >= 500:
            raise TransientFailure.of("model.download", uri, f"S3 failed with {code}.", "Try again.") from None
        if status == 404:
            raise _nothing_at(uri, str(code)) from None
        remedy = "Check the AWS profile and region, and that it may list, read or write the objects there."
        raise StageFailed.of("model.access", uri, f"S3 refused the request ({code}).", remedy) from None
    except exceptions.ParamValidationError:
        raise StageFailed.of("model.not-found", uri, "That is no bucket's name.", "Write s3://BUCKET/KEY.") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError) as error:
        raise TransientFailure.of("model.download", uri, f"Reading S3 failed: {error}", "Check the network.") from None
    except exceptions.BotoCoreError as error:
        remedy = "Set AWS_PROFILE, or sign in with the AWS command line."
        raise StageFailed.of("model.access", uri, f"S3 cannot be read: {error}.", remedy) from None


def connect(uri: str) -> Any:
    require_extra("aws", ["boto3"])
    import boto3

    with explained(uri):
        return boto3.Session().client("s3")


def _read_range(client: Any, place: dict[str, str], uri: str, offset: int, buffer: memoryview) -> None:
    """`place` holds the object's ETag, so one that is replaced meanwhile is not mixed with the old."""
    with explained(uri):
        content = client.get_object(**place, Range=f"bytes={offset}-{offset + len(buffer) - 1}")["Body"].read()
    if len(content) != len(buffer):
        raise EOFError(f"{place['Key']} ends early")
    buffer[:] = content


def open_s3(uri: str, *, read_values: bool) -> ModelFiles:
    bucket, key = bucket_and_key(uri)
    explain = partial(explained, uri)
    client = connect(uri)
    with explain():
        if key.lower().endswith(ARCHIVE_ENDINGS):
            found = client.get_object(Bucket=bucket, Key=key)
            read = partial(_read_range, client, {"Bucket": bucket, "Key": key, "IfMatch": found["ETag"]}, uri)
            with remote_stream(lambda: found["Body"], explain) as stream:
                files = open_archive(stream, read, found["ContentLength"], uri, read_values=read_values)
            return replace(files, digest=listing_digest({"": {"Size": found["ContentLength"], "ETag": found["ETag"]}}))
        prefix = key and key.removesuffix("/") + "/"
        pages = client.get_paginator("list_objects_v2").paginate(
            Bucket=bucket, Prefix=prefix, PaginationConfig={"MaxItems": MAX_FILES + 1}
        )
        listed = {item["Key"][len(prefix) :]: item for page in pages for item in page.get("Contents", [])}
    objects = {name: item["Size"] for name, item in listed.items()}

    if not objects:
        raise _nothing_at(uri, "no object has this prefix")
    storage_problems = [too_many_files(uri)] if len(objects) > MAX_FILES else list(_refused_names(objects, uri))
    sizes = {name: size for name, size in objects.items() if name and name[-1] != "/" and len(objects) <= MAX_FILES}

    def open_whole(name: str) -> BinaryIO:
        return remote_stream(lambda: client.get_object(Bucket=bucket, Key=prefix + name)["Body"], explain)

    def read_at(name: str, offset: int, buffer: memoryview) -> None:
        _read_range(
            client, {"Bucket": bucket, "Key": prefix + name, "IfMatch": listed[name]["ETag"]}, uri, offset, buffer
        )

    def open_start(name: str) -> BinaryIO:
        return as_file(partial(read_at, name), sizes[name])

    files = ModelFiles(
        uri, sizes, open_whole, source="s3", open_start=open_start, read_at=read_at, storage_problems=storage_problems
    )
    return replace(files, digest=listing_digest(listed))


def _refused_names(objects: dict[str, int], uri: str) -> Iterator[StorageProblem]:
    """What SageMaker cannot copy from a prefix to the endpoint's disk."""
    folders = {name[:end] for name in objects for end, character in enumerate(name) if character == "/"}
    for name in objects:
        parts = name.split("/")
        if not parts[-1]:
            yield StorageProblem(name or uri, "folder-marker", "")
        elif any(part in ("", ".", "..") or len(part.encode()) > MAX_NAME_BYTES for part in parts):
            yield StorageProblem(
                name, "object-name", f"a part of it is blank, . or .., or longer than {MAX_NAME_BYTES} bytes"
            )
        elif name in folders:
            yield StorageProblem(name, "object-name", "it is both a file and a folder")

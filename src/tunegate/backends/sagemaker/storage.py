"""Folders to and from S3."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunegate.artifact.digest import listing_digest
from tunegate.artifact.s3 import bucket_and_key
from tunegate.backends.sagemaker.client import Aws, explained


def place(uri: str) -> dict[str, str]:
    bucket, key = bucket_and_key(uri)
    return {"Bucket": bucket, "Key": key}


def encryption(kms_key: str | None) -> dict[str, str]:
    return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}


def objects(aws: Aws, prefix: str) -> dict[str, Any]:
    bucket, key = bucket_and_key(prefix)
    listed = aws.listed("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=key)
    return {item["Key"].removeprefix(key): item for item in listed}


def prefix_digest(aws: Aws, prefix: str) -> str:
    return listing_digest(objects(aws, prefix))


def read(aws: Aws, uri: str) -> bytes | None:
    found = aws.find("s3", "get_object", **place(uri))
    with explained(uri):
        return None if found is None else bytes(found["Body"].read())


def upload(aws: Aws, folder: Path, names: Iterable[str], prefix: str, kms_key: str | None) -> None:
    """A prefix is named for its content or its run, so a file that is there already is the same one."""
    present = objects(aws, prefix)
    for name in names:
        if name not in present:
            arguments = {"Filename": str(folder / name), "ExtraArgs": encryption(kms_key)}
            aws.call("s3", "upload_file", **place(prefix + name), **arguments)


def delete(aws: Aws, prefix: str) -> None:
    for name in objects(aws, prefix):
        aws.call("s3", "delete_object", **place(prefix + name))

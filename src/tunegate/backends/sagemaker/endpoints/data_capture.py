"""SageMaker's own capture of an endpoint's traffic: where it goes on S3, and how it is read and bounded."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from tunegate.backends.sagemaker.aws.account import Account
from tunegate.backends.sagemaker.aws.client import Aws, with_retries
from tunegate.engines.client.completions import in_parallel
from tunegate.stages.data.read.captured import Captured, from_sagemaker
from tunegate.stages.data.rows import read_json
from tunegate.store.cloud_releases import CloudRelease
from tunegate.store.routes import expired_captures

RECENT_FILES = 2000  # A quiet endpoint writes a file for each request.
FILES_AT_ONCE = 8


def place(root: str) -> str:
    """Return the prefix of a pipeline's traffic. It lies beside the root, as S3 expires objects by a fixed prefix."""
    parent, _, name = root.rpartition("/")
    return f"{parent}-capture/{name}/"


def config(account: Account, release: CloudRelease) -> dict[str, Any]:
    """Return the DataCaptureConfig. A record does not name its model, so each release has a prefix of its own."""
    kms_key = account.settings.kms_key
    return {
        "EnableCapture": True,
        "InitialSamplingPercentage": 100,
        "DestinationS3Uri": place(account.root) + release.run_id,
        "CaptureOptions": [{"CaptureMode": "Input"}, {"CaptureMode": "Output"}],
        "CaptureContentTypeHeader": {"JsonContentTypes": ["application/json"]},  # Other types are kept in base64.
    } | ({"KmsKeyId": kms_key} if kms_key else {})


def _files(aws: Aws, prefix: str) -> list[tuple[str, float, int]]:
    """List each file's address, time and size, the newest first."""
    found = with_retries(lambda: aws.s3.objects(prefix))
    files = [(prefix + name, item["LastModified"].timestamp(), item["Size"]) for name, item in found.items()]
    return sorted(files, key=lambda file: file[1], reverse=True)


def read(aws: Aws, root: str, release: str, system: str | None) -> Iterator[Captured]:
    """Yield what one release answered, the newest first."""
    s3 = aws.s3

    def content_of(uri: str) -> bytes:
        return with_retries(partial(s3.read, uri)) or b""

    uris = [uri for uri, _, _ in _files(aws, f"{place(root)}{release}/")[:RECENT_FILES]]
    for start in range(0, len(uris), FILES_AT_ONCE):
        for content in in_parallel(content_of, uris[start : start + FILES_AT_ONCE], FILES_AT_ONCE):
            for line in reversed(content.split(b"\n")):
                with suppress(ValueError):
                    yield Captured.of(from_sagemaker(read_json(line.decode()), release), system)


def prune(aws: Aws, root: str) -> None:
    """Hold the traffic to its bounds. The stack's bucket also expires it between releases."""
    in_parallel(partial(aws.s3.call, "delete_object"), expired_captures(_files(aws, place(root))), FILES_AT_ONCE)

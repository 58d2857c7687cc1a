"""A record on S3 that two machines never both change."""

from datetime import UTC, datetime
from typing import Generic, TypeVar

from tunegate.backends.sagemaker import waiting
from tunegate.backends.sagemaker.client import Aws, Refused
from tunegate.core.errors import StageFailed
from tunegate.core.records import parse_record
from tunegate.core.s3 import encryption
from tunegate.store.cloud import Shared
from tunegate.store.home import this_machine

Record = TypeVar("Record", bound=Shared)


class Overtaken(StageFailed):
    """Another machine answers for the pipeline, and for clearing up after it."""


class SharedRecord(Generic[Record]):
    def __init__(self, aws: Aws, uri: str, empty: Record) -> None:
        self.aws, self._uri, self._empty = aws, uri, empty
        self.record, self._condition = self._read()

    def _read(self) -> tuple[Record, dict[str, str]]:
        found = self.aws.s3.find("get_object", self._uri)
        if found is None:
            return self._empty, {"IfNoneMatch": "*"}
        return parse_record(found["Body"].read(), self._uri, type(self._empty)), {"IfMatch": found["ETag"]}

    def save(self, kms_key: str | None = None) -> None:
        self.record.writer, self.record.written_at = this_machine(), datetime.now(UTC)
        request = encryption(kms_key) | self._condition
        try:
            reply = waiting.with_retries(
                lambda: self.aws.s3.call("put_object", self._uri, **request, Body=self.record.model_dump_json(indent=2))
            )
            self._condition = {"IfMatch": reply["ETag"]}
        except Refused as error:
            if error.code not in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise
            stored, condition = self._read()
            if stored.writer != self.record.writer:
                message = f"{stored.writer} changed this record meanwhile."
                raise Overtaken.of("run.in-progress", self._uri, message, "See `tunegate status`.") from None
            self._condition = condition  # an earlier write arrived, and its answer did not
            self.save(kms_key)

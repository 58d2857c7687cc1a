"""Runs on S3, with their reports and results, so that any worker can go on from where another stopped."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tunegate.backends.sagemaker import waiting
from tunegate.backends.sagemaker.client import Aws
from tunegate.core.records import parse_record, read_record
from tunegate.core.s3 import encryption
from tunegate.store.runs import RECORD_FILE, REPORT_FILE, Run, RunRecord, run_folder

RECENT_RUNS = 5


@dataclass(frozen=True)
class SharedRuns:
    aws: Aws
    root: str
    kms_key: str | None = None

    def uri(self, run_id: str, name: str = "") -> str:
        return f"{self.root}/runs/{run_id}/{name}"

    def run_ids(self) -> list[str]:
        """The newest first."""
        names = (name.partition("/") for name in self.aws.s3.objects(f"{self.root}/runs/"))
        return sorted((run_id for run_id, _, name in names if name == RECORD_FILE and run_id.strip(".")), reverse=True)

    def read(self, run_id: str) -> RunRecord | None:
        content = self.aws.s3.read(uri := self.uri(run_id, RECORD_FILE))
        return None if content is None else parse_record(content, uri, RunRecord)

    def push(self, run: Run) -> None:
        self.push_files(run, [name for name in (REPORT_FILE, RECORD_FILE) if (run.folder / name).exists()])

    def push_files(self, run: Run, names: Iterable[str]) -> None:
        def upload(name: str) -> None:
            kind = {"ContentType": "text/html; charset=utf-8"} if name == REPORT_FILE else {}
            arguments = encryption(self.kms_key) | kind
            waiting.with_retries(
                lambda: self.aws.s3.upload(run.folder / name, self.uri(run.record.run_id, name), **arguments)
            )

        for name in names:
            upload(name)

    def catch_up(self, pipeline: str) -> None:
        """Brings the records that this machine lacks or last saw unfinished, and sends those that only it saw end."""
        for position, run_id in enumerate(self.run_ids()):
            path = run_folder(pipeline, run_id) / RECORD_FILE
            own = read_record(path, RunRecord) if path.exists() else None
            if own and own.state != "running":
                if position < RECENT_RUNS and (record := self.read(run_id)) and record.state == "running":
                    self.push(Run(own))
            elif record := self.read(run_id):
                (path.parent / REPORT_FILE).unlink(missing_ok=True)
                self.pull_files(run_id, [REPORT_FILE], path.parent)
                Run(record).save()

    def pull_files(self, run_id: str, names: Iterable[str], folder: Path) -> None:
        """Those that are not there yet. One that S3 lacks is left out."""
        for name in names:
            if not (folder / name).exists() and ".." not in Path(name).parts:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                self.aws.s3.find("download_file", self.uri(run_id, name), Filename=str(folder / name))

    def remove(self, run: Run) -> None:
        self.aws.s3.delete_prefix(self.uri(run.record.run_id))

"""The release history on S3."""

from tunegate.backends.sagemaker.client import Aws
from tunegate.backends.sagemaker.shared_record import SharedRecord
from tunegate.store.cloud import CloudRelease, CloudReleases


class History(SharedRecord[CloudReleases]):
    def __init__(self, aws: Aws, root: str) -> None:
        super().__init__(aws, f"{root}/releases.json", CloudReleases(name=root.rpartition("/")[2]))
        self.root = root

    def evidence_prefix(self, release: CloudRelease) -> str:
        return f"{self.root}/evidence/{release.run_id}/"

    def save(self, kms_key: str | None = None) -> None:
        super().save(kms_key or self.record.kms_key)

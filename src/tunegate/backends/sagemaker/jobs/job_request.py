"""Bundles a job's code, and uses the SDK's ModelTrainer to upload that and to build the job's request."""

import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tunegate.backends.compute import Demand
from tunegate.backends.sagemaker.aws.account import Account
from tunegate.backends.sagemaker.aws.client import explained
from tunegate.core.reuse import Reuse
from tunegate.core.s3 import bucket_and_key
from tunegate.core.shipped import CONFIGS
from tunegate.core.system.startup import NO_TELEMETRY
from tunegate.engines.plan import instances

CAPACITY_SECONDS = 7200
LEAST_VOLUME_GB = 30
LOSS_METRIC = {"Name": "train:loss", "Regex": r'tunegate-loss .*"loss":([0-9.eE+-]+)'}
SDK_CONFIG = {"SchemaVersion": "1.0", "SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}}}
ENTRY_SCRIPT = "entry.py"
REQUIREMENTS = "requirements.txt"
# A job only takes measurements. The libraries that score and judge them are needed only where the flow runs, and the
# image's own pip must not be replaced while it installs the rest.
LIBRARIES_LEFT_OUT = (
    *("prefect", "great-expectations", "sagemaker-core", "sagemaker-train", "typer", "uvicorn", "pip"),
    *("sacrebleu", "scikit-learn", "scipy"),
)
ENTRY = """import os
import tempfile

# On the instance's large disk, and set before the Hub's library reads it.
os.environ.setdefault("HF_HOME", os.path.join(tempfile.gettempdir(), "huggingface"))
os.environ.setdefault("TUNEGATE_HOME", os.path.join(tempfile.gettempdir(), "tunegate"))

from tunegate.backends.sagemaker.jobs.container import main

main()
"""


@dataclass(frozen=True)
class JobSpec:
    demand: Demand
    key: str
    """A digest of all that decides the result."""
    image: str
    disk_bytes: int
    reuse: Reuse
    ranks_per_node: int | None = None
    """The processes that torchrun starts on each node, or None for one plain process."""
    packages: Sequence[str] = ()
    """The packages to install besides tunegate's own dependencies."""
    slot: str | None = None
    """The job's name in the run's record, unless that is its stage's."""
    beside: Sequence[str] = ()
    """The keys of the jobs that may run at the same time."""
    checkpoints_key: str | None = None
    """The key of the whole training, if this job does only a part of it."""

    @property
    def stage(self) -> str:
        return self.demand.stage

    def checkpoints(self, account: Account) -> str:
        return checkpoints_of(account, self.checkpoints_key or self.key)


def checkpoints_of(account: Account, key: str) -> str:
    """Return the prefix of the checkpoints. Attempts with the same key share it, so that a later one resumes."""
    return f"{account.root}/checkpoints/{key}/"


def job_request(account: Account, spec: JobSpec, name: str, sources: Mapping[str, str]) -> dict[str, Any]:
    """Build the request for a job of this name. `ModelTrainer.train` adds a timestamp, so a retry would run twice.

    `sources` has the folder or S3 prefix of each input channel, by the channel's name.
    """
    from sagemaker.core.helper.session_helper import Session
    from sagemaker.train import ModelTrainer, configs
    from sagemaker.train.distributed import Torchrun
    from sagemaker.train.model_trainer import Mode

    class Trainer(ModelTrainer):  # type: ignore[misc]
        def model_post_init(self, context: Any) -> None:
            """Skip the SDK's check of the role, as its local mode does. It demands permissions that no job uses."""
            self.training_mode = Mode.LOCAL_CONTAINER
            super().model_post_init(context)
            self.training_mode = Mode.SAGEMAKER_TRAINING_JOB

        def _resolve_staging_bucket(self) -> tuple[str, None]:
            """Use the pipeline's bucket. The SDK would list every bucket, and create one if it found none."""
            return account.bucket, None

    demand = spec.demand
    kms_key = account.settings.kms_key
    seconds = math.ceil(demand.hours * 3600)
    types = [choice.instance for choice in demand.choices]
    has_disk = [bool(instances()[name].disk_gb) or "d." in name for name in types]
    volume_gb = LEAST_VOLUME_GB + math.ceil(spec.disk_bytes / 1e9)
    volume = {"volume_size_in_gb": volume_gb, "volume_kms_key_id": None if any(has_disk) else kms_key}
    waiting = {"max_pending_time_in_seconds": CAPACITY_SECONDS}
    if demand.spot:  # It is allowed extra time for interruptions and for waiting for an instance.
        waiting = {"max_wait_time_in_seconds": 2 * seconds + CAPACITY_SECONDS}
    with TemporaryDirectory() as code, explained("s3:upload"):
        _write_bundle(Path(code), spec.packages)
        trainer = Trainer(
            sagemaker_session=Session(account.aws.session, sagemaker_config=SDK_CONFIG),
            role=account.role,
            base_job_name=spec.stage,
            input_s3_key_prefix=bucket_and_key(f"{account.root}/jobs/{name}")[1],
            training_image=spec.image,
            source_code=configs.SourceCode(source_dir=code, entry_script=ENTRY_SCRIPT, requirements=REQUIREMENTS),
            distributed=Torchrun(process_count_per_node=spec.ranks_per_node) if spec.ranks_per_node else None,
            compute=configs.Compute(
                instance_type=demand.instance,
                instance_count=demand.count,
                enable_managed_spot_training=demand.spot,
                **({} if all(has_disk) else volume),
            ),
            stopping_condition=configs.StoppingCondition(max_runtime_in_seconds=seconds, **waiting),
            output_data_config=configs.OutputDataConfig(
                s3_output_path=f"{account.root}/jobs", compression_type="NONE", kms_key_id=kms_key
            ),
            checkpoint_config=configs.CheckpointConfig(s3_uri=spec.checkpoints(account)),
            environment={**NO_TELEMETRY, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"},
        )
        channels = [configs.InputData(channel_name=key, data_source=source) for key, source in sources.items()]
        request: dict[str, Any] = trainer._create_training_job_args(channels, boto3=True)
    if demand.fallbacks:
        del request["ResourceConfig"]["InstanceType"]
        request["ResourceConfig"]["InstancePreferences"] = [{"InstanceType": name} for name in types]
    if spec.ranks_per_node:
        request["AlgorithmSpecification"]["MetricDefinitions"] = [LOSS_METRIC]
    return request | account.vpc | {"TrainingJobName": name, "Tags": account.tags}


def _needs(name: str, extras: Iterable[str] = ("",)) -> Iterator[str]:
    for requirement in map(Requirement, requires(name) or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            yield canonicalize_name(requirement.name)


def _direct_needs() -> list[str]:
    return sorted(set(_needs("tunegate", ("train", "aws"))) - set(LIBRARIES_LEFT_OUT))


def pinned_versions(more: Sequence[str] = ()) -> dict[str, str]:
    """Return the installed version of each library that a job needs. torch's CUDA libraries come with the image."""
    pins = {}
    waiting = [*_direct_needs(), *more]
    while waiting:
        if (name := waiting.pop()) not in pins:
            try:
                pins[name] = Version(version(name)).public
            except PackageNotFoundError:
                continue
            waiting += [] if name == "torch" else _needs(name)
    return dict(sorted(pins.items()))


def _write_bundle(folder: Path, more: Sequence[str]) -> None:
    """Write a job's code: this installed package, and the versions of the libraries that are installed beside it."""
    ignored = shutil.ignore_patterns("__pycache__", "flows", "tasks", "cli", "configs", "pipelines")
    shutil.copytree(str(resources.files("tunegate")), folder / "tunegate", ignore=ignored)
    shutil.copytree(CONFIGS, folder / "tunegate" / "configs", ignore=ignored)
    pins = "".join(f"{name}=={number}\n" for name, number in pinned_versions(more).items())
    (folder / "constraints.txt").write_text(pins, encoding="utf-8")
    (folder / REQUIREMENTS).write_text("\n".join(["-c constraints.txt", *_direct_needs(), *more, ""]), encoding="utf-8")
    (folder / ENTRY_SCRIPT).write_text(ENTRY, encoding="utf-8")

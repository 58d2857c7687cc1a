"""Training and export as SageMaker jobs: what each is given, and what decides whether it has been done before."""

import io
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel

from tunegate.artifact.files import ModelFiles
from tunegate.artifact.s3 import ARCHIVE_ENDINGS
from tunegate.artifact.values import Scan, load_scans
from tunegate.backends.sagemaker.account import Account
from tunegate.backends.sagemaker.container import CHANNEL, CONTAINER_FILE, ContainerJob
from tunegate.backends.sagemaker.export_job import EXPORT_FOLDER, SCANS_FILE, ExportJob, ExportResult
from tunegate.backends.sagemaker.images import training_image
from tunegate.backends.sagemaker.job_request import JobSpec
from tunegate.backends.sagemaker.jobs import JobOutput, run_job
from tunegate.config.options import trackers
from tunegate.core import progress
from tunegate.core.records import write_record
from tunegate.core.workers import JOB_FILE
from tunegate.data.examples import HELD_OUT_FILE, TRAIN_FILE
from tunegate.evaluate.job import EvaluateJob
from tunegate.run.planning import Plan
from tunegate.store.identity import Reuse, content_of, identity, needed_files
from tunegate.store.runs import Run
from tunegate.train.job import TrainJob, TrainResult


@dataclass(frozen=True)
class RemoteExport:
    prefix: str
    result: ExportResult
    scans: dict[str, Scan]


def _reachable(account: Account, part: str, files: ModelFiles) -> tuple[str, dict[str, str]]:
    """How a job names these files, and the channel that brings them."""
    if files.source == "hub":
        return f"{files.label}@{files.commit}", {}
    if files.label.startswith("s3://"):
        if files.label.lower().endswith(ARCHIVE_ENDINGS):
            return files.label, {}
        return CHANNEL + part, {part: files.label.removesuffix("/") + "/"}
    prefix = f"{account.root}/inputs/{identity(content_of(files))}/"
    progress.note(f"uploading {files.label}")
    account.aws.s3.upload_missing(files.folder, needed_files(files), prefix, account.settings.kms_key)
    return CHANNEL + part, {part: prefix}


def _run(
    account: Account, run: Run, spec: JobSpec, job: BaseModel, models: Mapping[str, ModelFiles], data: Sequence[Path]
) -> JobOutput:
    def write_inputs() -> tuple[JobSpec, Path]:
        folder = run.folder / spec.stage / "input"
        write_record(folder / JOB_FILE, job)
        for path in data:
            shutil.copy(path, folder)
        places = {part: _reachable(account, part, files) for part, files in models.items()}
        container = {
            "stage": spec.stage,
            "region": account.aws.region,
            "secrets": account.settings.job_secrets,
            "models": {part: address for part, (address, _) in places.items()},
        }
        write_record(folder / CONTAINER_FILE, ContainerJob.model_validate(container))
        channels = {name: prefix for _, channel in places.values() for name, prefix in channel.items()}
        return replace(spec, channels=channels), folder

    return run_job(account, spec, run, write_inputs)


def train(
    account: Account, plan: Plan, run: Run, job: TrainJob, job_identity: str, reuse: Reuse
) -> tuple[TrainResult, str]:
    """The result, and the prefix of the job's output."""
    settings = plan.pipeline.train
    assert settings.instance is not None
    assert plan.training is not None
    spec = JobSpec(
        stage="train",
        identity=job_identity,
        image=settings.image or training_image(account.aws.region, settings.instance),
        instance=settings.instance,
        max_hours=settings.max_hours,
        disk_bytes=plan.needs.training_disk_bytes,
        nodes=settings.nodes,
        ranks_per_node=plan.training.hardware.ranks // settings.nodes,
        spot=settings.spot,
        reuse=reuse,
        packages=trackers(job.sft) + ["liger-kernel"] * bool(job.sft.get("use_liger_kernel")),
    )
    data = [job.examples / name for name in (TRAIN_FILE, HELD_OUT_FILE)]
    # The container knows where these lie.
    job = job.model_copy(update=dict.fromkeys(("model", "checkpoints", "examples"), Path()))
    output = _run(account, run, spec, job, {"model": plan.files}, data)
    account.aws.s3.delete_prefix(spec.checkpoints(account))
    return TrainResult.model_validate_json(output.result), output.prefix


def export(
    account: Account,
    plan: Plan,
    run: Run,
    trained: ModelFiles | None,
    evaluation: EvaluateJob | None,
    live: ModelFiles | None,
    reuse: Reuse,
) -> RemoteExport:
    settings, instance = plan.pipeline, plan.needs.export_instance
    assert instance is not None
    models = plan.inputs | {part: files for part, files in (("trained", trained), ("live", live)) if files}
    job = ExportJob(engine=plan.serving.engine, tuning=plan.tuning, evaluation=evaluation)
    spec = JobSpec(
        stage="export",
        identity=identity(
            job.model_dump_json(), *map(content_of, models.values()), settings.train.image, settings.aws.kms_key
        ),
        image=settings.train.image or training_image(account.aws.region, instance),
        instance=instance,
        max_hours=settings.export.max_hours,
        reuse=reuse,
        disk_bytes=plan.needs.export_disk_bytes + (sum(live.sizes.values()) if live else 0),
    )
    output = _run(account, run, spec, job, models, [])
    scans = account.aws.s3.read(output.prefix + SCANS_FILE)
    return RemoteExport(
        f"{output.prefix}{EXPORT_FOLDER}/",
        ExportResult.model_validate_json(output.result),
        load_scans(io.BytesIO(scans)) if scans else {},
    )

"""Training and export as SageMaker jobs."""

import io
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from pydantic import BaseModel

from tunegate.backends.compute import Demand, Exported, ExportRequest, JobStage, Trained, TrainingRequest
from tunegate.backends.keys import export_job_key
from tunegate.backends.sagemaker.aws.account import Account
from tunegate.backends.sagemaker.aws.images import training_image, why_no_job_on
from tunegate.backends.sagemaker.jobs import training_job
from tunegate.backends.sagemaker.jobs.container import (
    CHANNEL,
    CONTAINER_FILE,
    EXPORT_FOLDER,
    SCANS_FILE,
    ContainerJob,
    ExportJob,
    ExportResult,
)
from tunegate.backends.sagemaker.jobs.job_request import JobSpec, checkpoints_of
from tunegate.backends.sagemaker.state.connection import Connection
from tunegate.config.pipeline import Pipeline
from tunegate.config.sweep import combinations
from tunegate.config.trainer_options import trackers
from tunegate.core.errors import StageFailed, TunegateError
from tunegate.core.progress import note
from tunegate.core.records import publishing, write_record
from tunegate.core.reuse import digest_of
from tunegate.core.system.workers import JOB_FILE
from tunegate.engines.plan import instances
from tunegate.model.storage.digest import content_of, folder_digest, needed_files
from tunegate.model.storage.files import ModelFiles, open_folder
from tunegate.model.storage.s3_files import ARCHIVE_ENDINGS, as_prefix, open_s3
from tunegate.model.storage.sources import download
from tunegate.model.weights.values import load_scans
from tunegate.stages.data.encode.token_ids import HELD_OUT_FILE, TRAIN_FILE
from tunegate.stages.evaluate.job import Evaluation
from tunegate.stages.train.job import TrainResult
from tunegate.stages.train.settings import Machine
from tunegate.store.runs import Run

PLAIN_EXPORT_INSTANCE = "ml.m5.2xlarge"
LEAST_HOURS = 1 / 3600


class SageMakerCompute:
    """Implements `Compute`. A job is named for its key, so that SageMaker itself remembers what has been done."""

    def __init__(self, connection: Connection, pipeline: Pipeline) -> None:
        self._connection = connection
        self._pipeline = pipeline

    def machine(self) -> Machine:
        train = self._pipeline.train
        # The ranks and the precision are fixed before the type is known, so they must suit every one.
        types = [instances()[name] for name in train.instances]
        gpus = min(each.gpus or 0 for each in types)
        capability = min(each.capability or 0 for each in types)
        deciding = (train.instances[0], train.nodes, train.image, self._pipeline.aws.kms_key)
        node = min(types, key=lambda each: (each.gpu_memory_bytes or 0, each.ram_bytes or 0))
        return Machine(
            train.instances[0], gpus, capability, train.nodes, is_rented=True, deciding_settings=deciding, node=node
        )

    def demands(self, stage: JobStage, *, holder: str | None = None) -> list[Demand]:
        train = self._pipeline.train
        export = self._pipeline.export
        if stage == "train":
            first, *others = train.instances
            demand = Demand("train", "job", first, train.nodes, train.max_hours, train.spot, fallbacks=tuple(others))
            return [replace(demand, trials=len(combinations(train.sweep)))]
        # Evaluation loads the model, which the instance that trains or serves it is known to hold.
        holding = (self._pipeline.trains and train.instances) or ([holder] if holder else [])
        fit = [name for name in holding if not why_no_job_on(name, train.image)]
        first, *others = [export.instance] if export.instance else fit or [PLAIN_EXPORT_INSTANCE]
        return [Demand("export", "job", first, 1, export.max_hours, fallbacks=tuple(others))]

    def _image(self, instance: str) -> str:
        return self._pipeline.train.image or training_image(self._connection.aws.region, instance)

    def _training(self, run: Run, request: TrainingRequest) -> tuple[JobSpec, Callable[[], dict[str, str]]]:
        self._connection.require_lease()  # A sweep starts jobs long after its stage began.
        account = self._connection.account
        job = request.job
        (demand,) = self.demands("train")
        spec = JobSpec(
            demand=replace(demand, hours=demand.hours - self._hours_used(run, request.slot)),
            key=training_job.key_in_use(account, "train", request.key),
            image=self._image(demand.instance),
            disk_bytes=request.disk_bytes,
            ranks_per_node=request.hardware.ranks // demand.count,
            reuse=request.reuse,
            packages=[*trackers(job.sft), *(["liger-kernel"] if job.sft.get("use_liger_kernel") else [])],
            slot=request.slot,
            beside=request.beside,
            checkpoints_key=job.checkpoints.name if request.beside else None,
        )
        data = [job.examples / name for name in (TRAIN_FILE, HELD_OUT_FILE)]
        # The container fills in its own paths.
        job = job.model_copy(update=dict.fromkeys(("model", "checkpoints", "examples"), Path()))
        models = {"model": request.base} | ({"earlier": request.earlier_adapter} if request.earlier_adapter else {})
        return spec, partial(_write_inputs, account, run, spec, job, models, data)

    def _hours_used(self, run: Run, slot: str) -> float:
        """Sum up a trial's earlier rounds, as `train.max_hours` holds for all of them together."""
        trial = slot.rpartition("-")[0]
        names = [name for other, name in run.record.jobs.items() if trial and other.startswith(trial) and other != slot]
        jobs = (training_job.describe(self._connection.aws, name) or {} for name in names)
        used = sum(job.get("TrainingTimeInSeconds", 0) for job in jobs) / 3600
        return float(min(used, self._pipeline.train.max_hours - LEAST_HOURS))

    def _fit(self, run: Run, request: TrainingRequest) -> tuple[TrainResult, str, str]:
        """Return the result, the prefix of the job's output, and the key that the job is named for."""
        account = self._connection.account
        spec, write_inputs = self._training(run, request)
        output = training_job.run_job(account, spec, run, write_inputs)
        result = TrainResult.model_validate_json(output.result)
        if not result.is_paused:
            account.aws.s3.delete_prefix(spec.checkpoints(account))
        return result, output.prefix, spec.key

    def fit(self, run: Run, request: TrainingRequest) -> TrainResult:
        return self._fit(run, request)[0]

    def start_early(self, run: Run, request: TrainingRequest) -> bool:
        """SageMaker itself says when the quota is used up. Whatever else fails here is reported by `fit`."""
        spec, write_inputs = self._training(run, request)
        try:
            training_job.start_job(self._connection.account, spec, run, write_inputs)
        except StageFailed:
            return False
        return True

    @contextmanager
    def side_by_side(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            is_stopped = False
            if not training_job.has_lost_contact(error):
                with suppress(TunegateError):
                    self._connection.require_lease()  # The jobs may be another machine's by now.
                    self.stop_jobs()
                    is_stopped = True
            if not is_stopped:
                note("trials may still be billing. Another run attaches to them, and `tunegate down` stops them")
            raise

    def drop_checkpoints(self, request: TrainingRequest) -> None:
        account = self._connection.account
        account.aws.s3.delete_prefix(checkpoints_of(account, request.job.checkpoints.name))

    def train(self, run: Run, request: TrainingRequest) -> Trained:
        account = self._connection.account
        result, prefix, key = self._fit(run, request)
        saved = f"{prefix}{request.job.saved_folder}/"
        if not account.aws.s3.objects(saved):
            message = "The job completed, but its weights are not on S3."
            raise StageFailed.of("train.no-output", saved, message, "Run it again, starting from train.")
        files = open_s3(saved, read_values=False)
        return Trained(result, files, str(files.digest), key)

    def export(self, run: Run, request: ExportRequest) -> Exported:
        account = self._connection.account
        live = request.live if request.evaluation and request.evaluation.loads("live") else None
        (demand,) = self.demands("export", holder=request.serving_instance if request.evaluation else None)
        key = export_job_key(request, self._pipeline.train.image, account.settings.kms_key)
        spec = JobSpec(
            demand=demand,
            key=training_job.key_in_use(account, "export", key),
            image=self._image(demand.instance),
            reuse=request.reuse_evaluation,  # The job evaluates too, so starting from either stage repeats it.
            disk_bytes=request.disk_bytes + (sum(live.sizes.values()) if live else 0),
        )
        others = {"trained": request.trained.files if request.trained else None, "live": live}
        models = {**request.inputs, **{part: files for part, files in others.items() if files}}
        job = ExportJob(
            engine=request.engine, tuning=request.tuning, evaluation=request.evaluation, quantize=request.quantize
        )
        output = training_job.run_job(account, spec, run, partial(_write_inputs, account, run, spec, job, models, []))
        account.aws.s3.delete_prefix(spec.checkpoints(account))
        result = ExportResult.model_validate_json(output.result)

        place = f"{output.prefix}{EXPORT_FOLDER}/"
        files = open_s3(place, read_values=False)
        if request.needs_local_copy:
            with publishing(run.artifact) as staging:
                download(files, files.sizes, staging)
            place = str(run.artifact)
            files = open_folder(run.artifact)
            digest = folder_digest(run.artifact)
        else:
            # The job has read every weight, so the gate can judge them without a download.
            scans = account.aws.s3.read(output.prefix + SCANS_FILE)
            digest = str(files.digest)
            files = replace(files, scans=load_scans(io.BytesIO(scans)) if scans else {})
        return Exported(place, files, digest, result.manifest.changes, result.evaluation)

    def keep_export(self, run: Run, request: ExportRequest, exported: Exported) -> None:
        """Do nothing, as the job's output is found again by the job's name."""

    def evaluate(self, run: Run, request: ExportRequest, exported: Exported) -> Evaluation | None:
        return exported.evaluation

    def stop_jobs(self) -> None:
        if self._connection.is_leased:
            training_job.stop_others(self._connection.account)

    def remove_outputs(self, old: Run, kept: Sequence[Run]) -> bool:
        account = self._connection.account
        history = self._connection.history
        releases = [each for each in history.releases if each.state == "replaced" or each.is_registered]
        releases += filter(None, [history.last_served])
        wanted = {name for other in kept for name in other.record.jobs.values()}
        for name in set(old.record.jobs.values()) - wanted:
            prefix = f"{account.root}/jobs/{name}/"
            # Another machine's release may come from this job.
            if not any(r.model_data.startswith(prefix) or f"-{r.training_key}-" in name for r in releases):
                account.aws.s3.delete_prefix(prefix)
        return True


def _reachable(account: Account, part: str, files: ModelFiles) -> tuple[str, dict[str, str]]:
    """Return how a job names these files, and the channel that brings them. Files on this disk are uploaded."""
    if files.source == "hub":
        return f"{files.label}@{files.commit}", {}
    if files.label.startswith("s3://"):
        if files.label.lower().endswith(ARCHIVE_ENDINGS):
            return files.label, {}
        return CHANNEL + part, {part: as_prefix(files.label)}
    prefix = f"{account.root}/inputs/{digest_of(content_of(files))}/"
    note(f"uploading {files.label}")
    account.aws.s3.upload_missing(files.folder, needed_files(files), prefix, account.settings.kms_key)
    return CHANNEL + part, {part: prefix}


def _write_inputs(
    account: Account, run: Run, spec: JobSpec, job: BaseModel, models: Mapping[str, ModelFiles], data: Sequence[Path]
) -> dict[str, str]:
    """Write what a job reads, and return the source of each of its channels."""
    folder = run.folder / spec.stage / "input"
    write_record(folder / JOB_FILE, job)
    for path in data:
        shutil.copy(path, folder)
    places = {part: _reachable(account, part, files) for part, files in models.items()}
    container = ContainerJob(
        stage=cast(JobStage, spec.stage),
        region=account.aws.region,
        secrets=account.settings.job_secrets,
        models={part: address for part, (address, _) in places.items()},
        checkpoints=spec.checkpoints(account),
    )
    write_record(folder / CONTAINER_FILE, container)
    return {"job": str(folder)} | {name: uri for _, channel in places.values() for name, uri in channel.items()}

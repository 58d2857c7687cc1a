"""The train stage."""

import shutil

from tunegate.artifact.digest import folder_digest
from tunegate.artifact.files import ModelFiles, open_folder
from tunegate.artifact.s3 import open_s3
from tunegate.backends.sagemaker import stages as aws_stages
from tunegate.core import progress
from tunegate.core.errors import StageFailed
from tunegate.core.workers import RESULT_FILE
from tunegate.facts.training import measure_training
from tunegate.run.reuse import files_in, keep, reuse
from tunegate.run.state import PipelineRun
from tunegate.store.home import pipeline_folder
from tunegate.store.runs import LossPoint
from tunegate.train.job import TrainJob, TrainResult
from tunegate.train.launch import train_locally
from tunegate.train.settings import Hardware

CURVE_POINTS = 400


def train(run: PipelineRun) -> None:
    plan, training, key = run.plan, run.plan.training, str(run.record.training_key)
    assert training is not None
    job = TrainJob(
        model=plan.files.folder,
        method=run.pipeline.train.method,
        examples=run.examples,
        probes=[ids for _, ids in training.probes],
        stop_tokens=training.data.stop_token_ids,
        device=training.hardware.device,
        sft=training.sft,
        lora=training.lora,
        env=run.pipeline.train.env,
        checkpoints=pipeline_folder(run.record.name) / "checkpoints" / key,
    )
    seen: list[LossPoint] = []

    def follow(event: progress.Event) -> None:
        if isinstance(event, progress.TrainingStep):
            seen.append(LossPoint(step=event.step, loss=event.loss))

    with run.stage("train"):
        try:
            with progress.listening(follow):
                is_remote = run.pipeline.trains_on_sagemaker
                result, run.trained = _in_a_job(run, job, key) if is_remote else _here(run, job, key, training.hardware)
            seen = [LossPoint(step=logged.step, loss=logged.loss) for logged in result.losses]
        finally:  # a job that failed has a curve too
            run.record.losses = seen[: -1 : 1 + len(seen) // CURVE_POINTS] + seen[-1:]
        run.train_result = result
        if result.resumed_step:
            progress.note(f"it went on from the checkpoint of step {result.resumed_step}")
        if len(result.ranks) > 1:
            shares = ", ".join(f"{rank.held_elements / rank.total_elements:.0%}" for rank in result.ranks)
            progress.note(f"the ranks held {shares} of the weights")
        if not is_remote:  # before the gate, so that a waiver does not retrain
            saved = (f"{job.saved_folder}/{name}" for name in files_in(run.trained.folder))
            keep(run, "train", key, [RESULT_FILE, *saved])
            shutil.rmtree(job.checkpoints, ignore_errors=True)
        run.record.weights = run.trained.digest if is_remote else folder_digest(run.trained.folder)
        run.enforce({"training": plan.gate.judge(measure_training(result, run.trained, training.hardware.ranks))})


def _here(run: PipelineRun, job: TrainJob, key: str, hardware: Hardware) -> tuple[TrainResult, ModelFiles]:
    folder = run.stored.folder / "train"
    if reuse(run, "train", key):
        result = TrainResult.model_validate_json((folder / RESULT_FILE).read_bytes())
    else:
        run.plan.files.fetch(run.plan.source.checkpoint.weight_files)
        result = train_locally(job, hardware, folder)
    return result, open_folder(folder / job.saved_folder)


def _in_a_job(run: PipelineRun, job: TrainJob, key: str) -> tuple[TrainResult, ModelFiles]:
    result, output = aws_stages.train(run.account, run.plan, run.stored, job, key, run.reuse("train"))
    saved = f"{output}{job.saved_folder}/"
    if not run.account.aws.s3.objects(saved):
        message = "The job completed, but its weights are not on S3."
        raise StageFailed.of("train.no-output", saved, message, "Run it again, starting from train.")
    return result, open_s3(saved, read_values=False)

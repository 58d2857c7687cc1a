"""The train stage."""

from collections.abc import Sequence
from dataclasses import replace

from tunegate.backends.compute import Trained, TrainingRequest
from tunegate.backends.keys import training_key
from tunegate.config.trainer_options import trackers
from tunegate.core import progress
from tunegate.pipeline.context import RunContext
from tunegate.pipeline.plan.planning import Plan
from tunegate.pipeline.plan.training_plan import TrainingPlan
from tunegate.pipeline.steps.sweep import TrainTrial, choose_trial, train_trial
from tunegate.pipeline.trackers import run_name, tracker_variables
from tunegate.stages.train.job import LoggedLoss, TrainJob, TrainResult
from tunegate.stages.train.measure import measure_training
from tunegate.store.runs import LossPoint, Trial, pipeline_folder

CURVE_POINTS = 400


def train(run: RunContext, plan: Plan, as_task: TrainTrial = train_trial) -> Trained:
    requests = [_request(run, plan, trial) for trial in plan.rows.trials]
    request = requests[0]
    losses: list[progress.TrainingStep | LoggedLoss] = []

    def follow(event: progress.Event) -> None:
        if isinstance(event, progress.TrainingStep):
            losses.append(event)

    with run.stage("train"):
        if run.pipeline.train.sweep:
            pairs = zip(plan.rows.trials, requests, strict=True)
            run.record.trials = [Trial(options=trial.swept, key=own.key.current) for trial, own in pairs]
            request = choose_trial(run, requests, as_task)
        try:
            with progress.listening(follow):
                trained = run.backends.trainer.train(run.stored, request)
            losses = list(trained.result.losses)
        finally:  # The report shows the curve of a job that failed too.
            run.record.losses = _curve(losses)
        run.record.weights = trained.digest
        run.record.validation_losses = _curve(trained.result.validation_losses)
        run.record.kept_step = trained.result.kept_step
        _describe(trained.result, request.job, is_trial=bool(run.record.trials))
        facts = measure_training(trained.result, trained.files, request.hardware.ranks)
        run.enforce({"training": plan.gate.judge(facts)})
    return trained


def _request(run: RunContext, plan: Plan, training: TrainingPlan) -> TrainingRequest:
    base = plan.model.inputs["model"]
    key = training_key(training.inputs(base))
    job = TrainJob(
        model=base.folder,
        method=run.pipeline.train.method,
        objective=training.objective,
        examples=run.examples,
        probes=[ids for _, ids in training.probes],
        stop_tokens=training.data.stop_token_ids,
        device=training.hardware.device,
        sft=training.sft | ({"run_name": run_name(run.record)} if trackers(training.sft) else {}),
        lora=training.lora,
        passes=training.steps.passes,
        env=run.pipeline.train.env | tracker_variables(run.record),
        checkpoints=pipeline_folder(run.pipeline.name) / "checkpoints" / key.current,
    )
    disk_bytes = plan.workload.training_disk_bytes
    earlier = training.continuation
    # Without the adapter to go on from, training would start from the base under the wrong key.
    reuse = "must" if earlier.lineage and not earlier.files else run.reuse("train")
    if key.current == run.record.training_key:
        key = replace(key, earlier=tuple(run.record.earlier_training_keys or key.earlier))
    return TrainingRequest(key, reuse, job, training.hardware, base, disk_bytes, earlier.files, training.devices)


def _curve(losses: Sequence[progress.TrainingStep | LoggedLoss]) -> list[LossPoint]:
    """Thin the losses out evenly, and keep the last one."""
    kept = [*losses[: -1 : 1 + len(losses) // CURVE_POINTS], *losses[-1:]]
    return [LossPoint(step=logged.step, loss=logged.loss) for logged in kept]


def _describe(result: TrainResult, job: TrainJob, *, is_trial: bool) -> None:
    if result.no_trees and not job.passes.no_trees:
        progress.note(f"the rows did not share their prefixes: {result.no_trees}")
    if result.resumed_step and not is_trial:
        progress.note(f"it went on from the checkpoint of step {result.resumed_step}")
    if result.kept_step:
        progress.note(
            f"step {result.kept_step} of {result.losses[-1].step} did best on the validation rows, and is kept"
        )
    if len(result.ranks) > 1:
        shares = ", ".join(f"{rank.held_elements / rank.total_elements:.0%}" for rank in result.ranks)
        progress.note(f"the ranks held {shares} of the weights")

"""Tells MLflow and TensorBoard how a run ended: its verdict and the gate's scores, which come after the trainer."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunegate.config.trainer_options import trackers
from tunegate.core.privacy import mask
from tunegate.core.progress import note
from tunegate.pipeline.report.summary import verdict
from tunegate.stages.train.job import TrainJob
from tunegate.store.runs import Run, RunRecord

RUN_TAG = "tunegate.run_id"
TRIAL_TAG = "tunegate.trial"
BOARD_VARIABLE = "TENSORBOARD_LOGGING_DIR"
STORE_VARIABLE = "MLFLOW_TRACKING_URI"
RELATIVE_STORE = re.compile(r"(sqlite:///|)(?!databricks)([^/:][^:]*)")
STATUSES = {"passed": "FINISHED", "blocked": "FINISHED", "failed": "FAILED"}


def _settings(record: RunRecord) -> tuple[dict[str, Any], dict[str, str]]:
    train = record.pipeline.get("train") or {}
    return train.get(train.get("objective", "sft")) or {}, {**os.environ, **(train.get("env") or {})}


def run_name(record: RunRecord, trial: str | None = None) -> str:
    return "-".join(filter(None, [_settings(record)[0].get("run_name") or record.name, record.run_id, trial]))


def tracker_variables(record: RunRecord, trial: str | None = None) -> dict[str, str]:
    """Return the variables by which the trainer marks what it logs as this run's."""
    options, env = _settings(record)
    variables = {}
    if "mlflow" in trackers(options):
        variables["MLFLOW_TAGS"] = json.dumps(
            _own_tags(env) | {RUN_TAG: record.run_id} | ({TRIAL_TAG: trial} if trial else {})
        )
    if "tensorboard" in trackers(options) and env.get(BOARD_VARIABLE):
        variables[BOARD_VARIABLE] = str(Path(env[BOARD_VARIABLE], run_name(record, trial)))
    return variables


def as_trial(job: TrainJob, record: RunRecord, trial: str) -> TrainJob:
    """Give one round of a sweep's trial a name of its own."""
    named = {"run_name": run_name(record, trial)} if trackers(job.sft) else {}
    env = job.env | tracker_variables(record, trial)
    if "mlflow" in trackers(job.sft) and (relative := RELATIVE_STORE.fullmatch(_mlflow_uri(_settings(record)[1]))):
        env[STORE_VARIABLE] = f"{relative[1]}../{relative[2]}"  # The rounds' folders share one store.
    return job.model_copy(update={"sft": job.sft | named, "env": env})


def _own_tags(env: Mapping[str, str]) -> dict[str, Any]:
    try:
        return dict(json.loads(env.get("MLFLOW_TAGS") or "{}"))
    except (ValueError, TypeError):
        note("MLFLOW_TAGS is not a JSON object, and is left out")
        return {}


def _scores(record: RunRecord) -> dict[str, float]:
    """A tracker may be on another machine, so it gets no score that is named after a field of the rows."""
    if not (metrics := record.shared().metrics):
        return {}
    losses = {"base": metrics.base_loss, "live": metrics.live_loss, "tuned": metrics.tuned_loss}
    return {
        re.sub(r"[^\w./-]", "_", f"gate/{score}/{model}"): value
        for score, values in {**metrics.answers, "loss": losses}.items()
        for model, value in values.items()
        if value is not None
    }


def _mlflow_uri(env: Mapping[str, str]) -> str:
    return env.get(STORE_VARIABLE) or "sqlite:///mlflow.db"


def _mlflow_store(run: Run, env: Mapping[str, str]) -> str | None:
    """Return the store as the trainer finds it, whose relative paths start from its own folder."""
    if not (found := RELATIVE_STORE.fullmatch(_mlflow_uri(env))):
        return _mlflow_uri(env)
    path = run.folder / ("trials" if run.record.trials else "train") / found[2]
    return f"{found[1]}{path}" if path.exists() else None


def _close_mlflow(run: Run, env: Mapping[str, str]) -> None:
    from mlflow import MlflowClient

    record = run.record
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # By default a server that is down costs minutes.
    if not (uri := _mlflow_store(run, env)):
        return
    client = MlflowClient(uri)
    experiment = env.get("MLFLOW_EXPERIMENT_ID", "0")
    if name := env.get("MLFLOW_EXPERIMENT_NAME"):
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
    found: list[Any] = client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{record.run_id}'")
    for trial in found:
        if TRIAL_TAG in trial.data.tags and trial.info.status == "RUNNING":
            client.set_terminated(trial.info.run_id, "KILLED")
    found = [each for each in found if TRIAL_TAG not in each.data.tags]
    # A run that reused its training, or took it from a trial, has had no trainer to make one.
    for each in found or [client.create_run(experiment, tags={RUN_TAG: record.run_id}, run_name=run_name(record))]:
        for score, value in _scores(record).items():
            client.log_metric(each.info.run_id, score, value)
        client.set_tag(each.info.run_id, "tunegate.verdict", verdict(record))
        if trained_by := record.reused_from("train"):
            client.set_tag(each.info.run_id, "tunegate.trained_by", trained_by)
        client.set_terminated(each.info.run_id, STATUSES.get(record.state, "KILLED"))


def _close_tensorboard(run: Run, env: Mapping[str, str]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    record = run.record
    folder = run.folder / "train" / tracker_variables(record).get(BOARD_VARIABLE, "tensorboard")
    board: Any = SummaryWriter(str(folder))
    with board:
        step = record.kept_step or max((point.step for point in record.losses), default=0)
        for score, value in _scores(record).items():
            board.add_scalar(score, value, step)
        board.add_text("tunegate", f"Run {record.run_id}: {verdict(record)}", step)


def close_trackers(run: Run) -> None:
    """A tracker's failure is only a note, as the run itself is over."""
    options, env = _settings(run.record)
    closers = {"mlflow": _close_mlflow, "tensorboard": _close_tensorboard}
    for name in filter(closers.get, trackers(options)) if run.record.stage not in (None, "plan") else ():
        try:
            closers[name](run, env)
        except Exception as error:  # Each of their stores raises errors of its own.
            note(f"{name} did not get the run's result: {mask(str(error))[:200]}")

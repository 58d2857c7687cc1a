"""Runs the real stages with the trainer's ranks forked from this process, which saves each its imports."""

import gc
import json
import multiprocessing
import os
import traceback
from unittest.mock import patch

from support.models import tiny
from tunegate.backends.local import compute
from tunegate.core.records import write_record
from tunegate.core.system.workers import RESULT_FILE
from tunegate.pipeline.backend_choice import load_pipeline
from tunegate.pipeline.context import RunContext, RunOptions
from tunegate.pipeline.steps.evaluate import evaluate
from tunegate.pipeline.steps.export import export, validate
from tunegate.pipeline.steps.plan import plan
from tunegate.pipeline.steps.train import train
from tunegate.stages.evaluate.worker import compare
from tunegate.stages.train.job import TrainResult
from tunegate.stages.train.worker import rank as worker

ENGINE = "vllm:0.30.0"


def _rank(job, folder, rank, ranks):
    gc.freeze()  # The trainer collects garbage several times, and would search all that pytest holds.
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": 0}
    os.environ |= {name: str(value) for name, value in places.items()}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "GROUP_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
    try:
        if result := worker.train(job, folder):
            write_record(folder / RESULT_FILE, result)
        worker.exit_rank()
    except Exception:
        (folder / f"failure-{rank}.txt").write_text(traceback.format_exc())
        os._exit(1)


def _train(job, hardware, folder, _devices):
    folder.mkdir(parents=True)
    job = job.model_copy(update={"rendezvous_file": folder / "ranks.rendezvous"})
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_rank, args=(job, folder, n, hardware.ranks), daemon=True) for n in range(hardware.ranks)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
        rank.kill()
    failures = sorted(folder.glob("failure-*.txt"), key=lambda path: path.stat().st_mtime_ns)
    assert not failures, failures[0].read_text()
    return TrainResult.model_validate_json((folder / RESULT_FILE).read_bytes())


def _evaluate(job, folder, _devices):
    # Evaluation collects garbage before each model, and would search all that earlier tests have imported.
    gc.collect()
    gc.freeze()
    evaluation = compare(job, folder)
    write_record(folder / RESULT_FILE, evaluation)
    return evaluation


def planned(base, folder, rows=tiny.ROWS, engine=ENGINE, settings=(), **training):
    """Return a run's context and its plan. `training` holds the keys of the train section."""
    folder.mkdir(exist_ok=True)
    sft = {"learning_rate": 3e-3, "max_steps": 4, "per_device_train_batch_size": 4} | training.pop("sft", {})
    pipeline = {
        "name": "tiny",
        "model": str(base),
        "data": {"train": str(tiny.write_rows(folder / "rows.jsonl", rows))},
        "train": {"sft": sft, **training},
        "serve": {"engine": engine, "ask_engine": False},
        "gate": {"waivers": [{"rule": "quality.answers-end", "reason": "Four steps teach no model to stop."}]},
    }
    path = folder / "tunegate.yaml"
    path.write_text(json.dumps(pipeline))
    context = RunContext.new(load_pipeline(path, list(settings)), path, RunOptions())
    return context, plan(context)


def approved(*arguments, **options):
    """Plan, train, export, validate and evaluate. Any gate that blocks raises."""
    run = planned(*arguments, **options)
    with patch.multiple(compute, train_locally=_train, evaluate_locally=_evaluate):
        return evaluate(*run, validate(*run, export(*run, train(*run))))


def trained(run, planned_run):
    with patch.object(compute, "train_locally", _train):
        return train(run, planned_run)

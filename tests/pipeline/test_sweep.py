"""`train.sweep` finds what training every combination finds, for less, here and through the stand-in for SageMaker."""

import json
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

from support.matrix import with_quick
from support.models import sorting, tiny
from support.running import forked
from support.running.aws_releases import PIPELINE, interrupting, noted
from support.running.runs import wait_for
from tunegate import TunegateError
from tunegate.backends.local import compute
from tunegate.core.errors import StageFailed
from tunegate.pipeline.backend_choice import load_pipeline
from tunegate.pipeline.context import RunOptions
from tunegate.pipeline.plan.planning import make_plan
from tunegate.pipeline.report.page import write_report
from tunegate.pipeline.report.run_markdown import run_markdown
from tunegate.pipeline.steps.train import train
from tunegate.stages.train.halving import rounds_of, whole_trainings

full = pytest.mark.full
SFT = {"max_steps": 20, "per_device_train_batch_size": 8}
RATES = [1e-5, 1e-2, 1e-3]


@pytest.fixture
def swept(base, tmp_path):
    """Train, and return the run, its result and the jobs that were run. `fails` picks the jobs that fail."""

    def run(sweep, fails=lambda job: False, sft=None, cause="out of memory", start="auto", **training):
        jobs = []

        def counted(job, *arguments):
            jobs.append((job.sft["learning_rate"], job.pause_at))
            if fails(job):
                raise StageFailed.of("train.failed", "train", f"The stage failed: {cause}", "Use less.")
            return forked._train(job, *arguments)

        context, plan = forked.planned(base, tmp_path, sorting.ROWS, sft=SFT | (sft or {}), sweep=sweep, **training)
        context = replace(context, options=RunOptions(start_from=start))
        with patch.object(compute, "train_locally", counted):
            return context, train(context, plan), jobs

    return run


@pytest.mark.parametrize("ranks", with_quick({"one rank": 1, "two ranks": 2}, "one rank"))
def test_the_winner_has_the_weights_of_an_ordinary_training_and_nothing_is_trained_twice(
    swept, ranks, tmp_path, monkeypatch
):
    run, trained, jobs = swept({"learning_rate": RATES}, ranks=ranks)
    assert jobs == [(1e-5, 0.2), (1e-2, 0.2), (1e-3, 0.2), (1e-2, 0.5), (1e-3, 0.5), (1e-2, None)]
    trials = run.record.to_dict()["trials"]
    assert [(t["options"]["learning_rate"], t["steps"], t["chosen"]) for t in trials] == [
        (1e-2, 20, True),
        (1e-3, 10, False),
        (1e-5, 4, False),
    ]
    assert trials[0]["score"] == min(point.loss for point in trained.result.validation_losses)
    assert (trained.result.resumed_step, [point.step for point in run.record.losses]) == (10, list(range(1, 21)))
    assert trained.files.folder == run.stored.folder / "train" / "adapter"
    assert not list(run.stored.folder.parents[1].glob("checkpoints/*"))
    write_report(run.stored)
    for report in (run.stored.report.read_text(), run_markdown(run.record).replace("\\", "")):
        assert re.findall(r"learning_rate=([\d.e-]+)", report) == ["0.01", "0.001", "1e-05"]

    assert swept({"learning_rate": RATES}, ranks=ranks)[2] == []
    plain = {"learning_rate": 1e-2, "load_best_model_at_end": True}
    assert swept({}, sft=plain, ranks=ranks)[2] == []
    monkeypatch.setenv("TUNEGATE_HOME", str(tmp_path / "another"))
    _, alone, jobs = swept({}, sft=plain, ranks=ranks)
    ours, theirs = (load_file(each.files.folder / "adapter_model.safetensors") for each in (trained, alone))
    assert jobs == [(1e-2, None)]
    assert max((ours[name] - theirs[name]).abs().max() for name in theirs) < 1e-5


def test_failed_trials_leave_the_others_their_turn(swept):
    run, trained, jobs = swept(
        {"learning_rate": [1e-2, 1e-3, 1e30]}, lambda job: job.sft["learning_rate"] == 1e-2 and not job.pause_at
    )
    assert jobs[-2:] == [(1e-2, None), (1e-3, None)]
    outcomes = {t.options["learning_rate"]: (t.chosen, t.failure) for t in run.record.trials}
    assert outcomes == {
        1e-3: (True, None),
        1e-2: (False, "The stage failed: out of memory"),
        1e30: (False, "Its loss is not finite."),
    }
    assert trained.result.losses[-1].step == 20
    with pytest.raises(StageFailed, match="out of memory"):
        swept({"learning_rate": [1, 2]}, lambda job: True)


def test_a_full_disk_ends_the_sweep_and_the_next_run_goes_on_from_there(swept):
    sweep = {"learning_rate": [1e-2, 1e-3]}
    with pytest.raises(StageFailed, match="No space"):
        swept(sweep, lambda job: not job.pause_at, cause="OSError: [Errno 28] No space left on device")
    _, trained, jobs = swept(sweep)
    assert (jobs, trained.result.resumed_step) == ([(1e-2, None)], 10)


def test_a_later_start_takes_a_failed_trial_as_failed_but_no_new_trial_as_done(swept):
    sweep = {"learning_rate": [1e-2, 1e-3]}
    swept(sweep, lambda job: job.sft["learning_rate"] == 1e-3)
    assert swept(sweep, start="export")[2] == []
    with pytest.raises(StageFailed, match="no earlier run has a result"):
        swept({"learning_rate": [1e-2, 3e-3]}, start="export")


@full
def test_pairs_are_ranked_by_a_metric_that_grows(base, tmp_path):
    options = {"max_steps": 10, "metric_for_best_model": "rewards/margins", "learning_rate": 1e-2}
    settings = ["train.sft={}", "train.objective=dpo", f"train.dpo={options}", "train.sweep.beta=[0.001, 0.1]"]
    run, plan = forked.planned(base, tmp_path, sorting.PAIRS, settings=settings)
    forked.trained(run, plan)
    best, other = run.record.trials
    assert (best.options, best.chosen, best.score > other.score) == ({"beta": 0.1}, True, True)


def test_the_rounds_narrow_to_the_best_and_take_about_half_of_the_grid():
    for trials in [1, 2, 3, *random.Random(0).sample(range(4, 65), 20)]:
        shares, counts = zip(*rounds_of(trials), strict=True)
        assert (counts[0], shares[-1]) == (trials, 1)
        assert list(counts) == sorted(set(counts), reverse=True)
        steps = [max(share for share, count in rounds_of(trials) if rank < count) for rank in range(trials)]
        assert whole_trainings(trials) == pytest.approx(sum(steps))
        assert trials < 4 or whole_trainings(trials) <= 0.52 * trials


def test_a_sweep_as_people_write_it_is_planned_with_one_scoring_and_the_largest_adapter(base, tmp_path):
    path = sorting.write_pipeline(tmp_path, base, serve={"engine": forked.ENGINE, "ask_engine": False})
    given = ["train.sweep={sft.learning_rate: ['1e-4', 0.0001, 1e-3]}", "train.sweep.lora.lora_r=[4, 64]"]
    pipeline = load_pipeline(path, [*given, "train.sweep.per_device_train_batch_size=[16, 4]"])
    assert pipeline.train.sweep == {
        "learning_rate": [1e-4, 1e-3],
        "per_device_train_batch_size": [16, 4],
        "lora.r": [4, 64],
    }
    plan = make_plan(pipeline, path)
    assert (plan.to_dict()["training"]["trials"], plan.report.errors) == (8, [])
    assert {trial.sft["per_device_eval_batch_size"] for trial in plan.rows.trials} == {4}
    assert plan.workload.training_memory == max((t.memory for t in plan.rows.trials), key=lambda m: m.required_bytes)
    assert re.search("8 trials.*best 4 up to 50%.*about 3.8 trainings, and at most 8", " ".join(plan.summary))
    other = load_pipeline(path, [*given, "train.sweep.per_device_train_batch_size=[16, 8]"])
    assert make_plan(other, path).release_inputs.key() != plan.release_inputs.key()


def test_an_adapters_options_need_no_prefix_and_a_list_elsewhere_is_led_to_the_sweep(base, tmp_path):
    path = sorting.write_pipeline(tmp_path, base)
    for name in ("r", "lora_r", "lora_rank"):
        pipeline = load_pipeline(path, [f"train.sweep={{{name}: [4, 8], lora_alpha: [16, 32]}}"])
        assert pipeline.train.sweep == {"lora.r": [4, 8], "lora.lora_alpha": [16, 32]}
    for setting in ("train.lora.r=[4, 8]", "train.sft.learning_rate=[1e-4, 3e-4]"):
        with pytest.raises(TunegateError) as refused:
            load_pipeline(path, [setting])
        assert "train.sweep" in refused.value.report.errors[0].remedy


MISTAKES = {
    "one value": ("{learning_rate: 1e-4}", "train.sweep.learning_rate", "list of values"),
    "a misspelling": ("{learnig_rate: [1, 2]}", "train.sweep.learnig_rate", "learning_rate"),
    "a wrong value": ("{lora.r: [8, 0]}", "train.sweep.lora.r", "greater than 0"),
    "a rank": ("{lora.rank: [8, 16]}", "train.sweep.lora.rank", "'r'"),
    "epochs beside steps": ("{num_train_epochs: [1, 2]}", "train.sweep.num_train_epochs", "max_steps overrides"),
    "other rows": ("{max_length: [8, 16]}", "train.sweep.max_length", "the same in every trial"),
    "another loss": ("{label_smoothing_factor: [0, 0.1]}", "train.sweep.label_smoothing_factor", "metric_for_best"),
    "an older name": ("{warmup_ratio: [0, 0.1]}", "train.sweep.warmup_ratio", "warmup_steps"),
    "too many": (f"{{seed: {list(range(9))}, warmup_steps: {list(range(8))}}}", "train.sweep", "72 combinations"),
    "a head in one trial": ("{lora.modules_to_save: [[], [lm_head]]}", "train.sweep", "every trial"),
}


@pytest.mark.parametrize(("sweep", "key", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named_before_any_training(base, tmp_path, sweep, key, words):
    path = sorting.write_pipeline(tmp_path, base)
    with pytest.raises(TunegateError) as refused:
        make_plan(load_pipeline(path, [f"train.sweep={sweep}"]), path)
    (error,) = refused.value.report.errors
    assert error.subject.endswith(key)
    assert words in error.message + error.remedy


@pytest.fixture
def on_sagemaker(aws, base, tmp_path):
    aws.s3.put_object(Bucket="sources", Key="rows.jsonl", Body=tiny.write_rows(tmp_path / "rows.jsonl").read_bytes())
    (tmp_path / "tunegate.yaml").write_text(PIPELINE.format(base=base))
    aws.quotas["ml.m5.xlarge for training job usage"] = 2
    return tmp_path / "tunegate.yaml", f"train.sweep.learning_rate={RATES}", "train.max_hours=2", "serve=null"


def test_the_plan_prices_every_trial_and_an_interrupt_stops_those_that_run(aws, on_sagemaker):
    path, *settings = on_sagemaker
    plain, swept = (make_plan(load_pipeline(path, own), path).spending.price for own in (settings[1:], settings))
    # Each has an export job of three hours on the same type.
    assert swept.most_usd == pytest.approx(plain.most_usd * (3 * 2 + 3) / (2 + 3), abs=0.02)
    aws.faults["job"].extend(["never starts"] * 2)
    with pytest.raises(KeyboardInterrupt):
        tiny.run_stages(*on_sagemaker, listener=interrupting(noted("job: ")))
    assert ([job.status for job in aws.things["training-job"].values()], aws.billing()) == (["Stopped"] * 2, [])


@full
def test_on_sagemaker_trials_run_side_by_side_within_the_quota(aws, on_sagemaker):
    running = []
    aws.faults["job"].append("saves nothing")
    record = tiny.run_stages(*on_sagemaker, listener=lambda _: running.append(len(aws.billing()))).record
    assert max(running) == 2
    outcomes = [(t.options["learning_rate"], t.steps, t.chosen, bool(t.failure)) for t in record.trials]
    assert outcomes == [(1e-2, 30, True, False), (1e-3, 15, False, False), (1e-5, 0, False, True)]
    jobs = aws.things["training-job"]
    winners = [jobs[name] for slot, name in record.jobs.items() if slot.startswith(f"trials/{record.training_key}")]
    limits = [job.request["StoppingCondition"]["MaxRuntimeInSeconds"] for job in winners]
    assert limits[0] == 7200 > limits[1] > limits[2]
    assert (record.jobs["train"], len(jobs)) == (winners[-1].name, 7)
    assert not aws.keys(winners[0].request["CheckpointConfig"]["S3Uri"].rsplit("/", 2)[0])
    assert record.metrics.tuned_loss < 0.8 * record.metrics.base_loss


@full
def test_each_round_of_a_trial_is_a_prefect_task_and_a_run_in_mlflow(server):
    from mlflow import MlflowClient

    settings = ["train.sweep.learning_rate=[1e-5, 1e-2]", "serve=null", "train.sft.report_to=mlflow"]
    arguments = [sys.executable, "-m", "tunegate", "run", "--json", *(f"--set={each}" for each in settings)]
    done = subprocess.run(arguments, env=server.env, capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert [trial["chosen"] for trial in result["trials"]] == [True, False], done.stderr
    assert "Trials, ranked on the validation rows" in done.stderr

    def trials():
        names = (task["name"] for task in server.read("task_runs", server.latest_run()["id"]))
        return sorted(name for name in names if name.startswith("trial"))

    wait_for(lambda: len(trials()) == 3)
    assert trials()[0] == "trial 1 (learning_rate=1e-05) to 50%"
    runs = MlflowClient(f"sqlite:///{Path(result['report']).parent}/trials/mlflow.db").search_runs(["0"])
    assert len({each.info.run_name for each in runs}) == 4
    assert [each.info.run_name for each in runs if "tunegate.verdict" in each.data.tags] == [f"tiny-{result['run_id']}"]

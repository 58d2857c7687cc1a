"""Real training runs under torchrun. The plain two-rank run is part of the flow's tests."""

import os
import shutil

import pytest
import tiny
import torch
from peft import PeftModel
from tiny import rules
from transformers import AutoModelForCausalLM

from tunegate.config.loading import load_pipeline
from tunegate.data.prepare import read_examples
from tunegate.errors import GateBlocked, StageFailed
from tunegate.pipeline_run import PipelineRun
from tunegate.train.job import TrainResult

full = pytest.mark.full


@pytest.fixture
def planned(base, tmp_path):
    def plan(*overrides):
        path = tiny.write_pipeline(tmp_path, base)
        run = PipelineRun(load_pipeline(path, ["train.sft.max_steps=4", *overrides]), path)
        run.plan()
        return run

    return plan


def result(run):
    return TrainResult.model_validate_json((run.stored.folder / "train" / "result.json").read_text())


def test_a_silent_fallback_to_ddp_is_blocked(planned, tmp_path, monkeypatch):
    """Trains with TRL's own trainer, which is given the same FSDP settings and ignores them on the CPU."""
    (tmp_path / "stock_worker.py").write_text(
        "from trl import SFTTrainer\nfrom tunegate.train import fsdp, worker\n"
        "fsdp.ShardingTrainer = SFTTrainer\nworker.main()\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{tmp_path}")
    monkeypatch.setattr("tunegate.train.launch.WORKER_MODULE", "stock_worker")
    with pytest.raises(GateBlocked) as blocked:
        planned().train()
    assert rules(blocked.value.report) == {"training.sharded", "training.holds-a-share"}


@full
def test_two_ranks_compute_what_one_process_does(planned, tmp_path):
    losses = []
    for ranks in (1, 2):
        # Whole-data batches, so that both see the same rows at each step.
        held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"prompt": "?", "completion": "!"}])
        run = planned(
            f"train.ranks={ranks}", f"train.sft.per_device_train_batch_size={40 // ranks}", f"data.held_out={held_out}"
        )
        run.train()
        losses.append([logged.loss for logged in result(run).losses])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert losses[0][-1] < losses[0][0]


@full
def test_a_learning_rate_of_zero_is_blocked(planned):
    with pytest.raises(GateBlocked) as blocked:
        planned("train.sft.learning_rate=0").train()
    assert rules(blocked.value.report) == {"training.weights-changed"}


@full
def test_a_nan_loss_stops_training_at_once(planned, base, tmp_path):
    damaged = shutil.copytree(base, tmp_path / "damaged")
    tiny.edit_weights(damaged, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    run = planned(f"model={damaged}")
    with pytest.raises(GateBlocked, match="The training loss is nan"):
        run.train()
    assert len(result(run).losses) == 1


@full
def test_a_failure_in_the_trainer_gives_its_cause_and_its_log(planned):
    with pytest.raises(StageFailed, match=r"TypeError.*no_such_option.*output\.log"):
        planned("train.sft.lr_scheduler_type=cosine", "train.sft.lr_scheduler_kwargs={no_such_option: 1}").train()


@full
@pytest.mark.parametrize(
    "overrides",
    [
        ["train.lora.use_dora=true"],
        ["train.lora.modules_to_save=[lm_head]"],
        ["train.lora.target_modules=[embed_tokens, q_proj]"],
        ["train.sft.activation_checkpointing=false", "train.sft.bf16=true", "train.sft.gradient_accumulation_steps=2"],
        ["train.sft={max_steps: 4, learning_rate: 1e-2, eval_strategy: steps, save_strategy: steps, save_steps: 2}"],
        ["train.sft.packing=true", "train.sft.logging_steps=3", "train.sft.assistant_only_loss=true"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_options_survive_sharding_and_export(planned, tmp_path, overrides):
    base = tiny.save_model(tmp_path / "tied", tie_word_embeddings=True)
    run = planned(f"model={base}", *overrides)
    for stage in (run.train, run.export, run.validate, run.evaluate):
        stage()
    assert result(run).losses[-1].step == 4

    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.stored.folder / "train/adapter")
    examples = read_examples(run.stored.folder / "data" / "held_out.jsonl")
    with torch.no_grad():
        losses = [adapted(torch.tensor([e.input_ids]), labels=torch.tensor([e.labels])).loss for e in examples]
    # Every answer has the same length, so the mean over rows is the mean over tokens.
    assert run.record.metrics.tuned_loss == pytest.approx(float(torch.stack(losses).mean()), rel=1e-4)

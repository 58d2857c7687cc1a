"""The trainer holds no more than the plan counts, and meets its longest batch first."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.fsdp import FSDPModule
from trl import DPOTrainer, SFTTrainer

from support.models import tiny
from support.running import forked
from tunegate.stages.train.worker import rank
from tunegate.stages.train.worker.fsdp import reducing_each_batch
from tunegate.stages.train.worker.trial_step import longest_batch

LONG_ROW = {"prompt": "status of unit " * 12, "completion": tiny.ANSWER}
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no idea"} for row in tiny.ROWS]


@given(st.lists(st.integers(1, 500), min_size=1, max_size=60), st.integers(1, 9))
def test_the_longest_batch(lengths, rows):
    lengths = np.array(lengths)
    padded, joined = (longest_batch(lengths, rows, is_padded=is_padded) for is_padded in (True, False))
    assert (len(padded), lengths[padded].max()) == (min(rows, len(lengths)), lengths.max())
    assert len(set(joined)) == len(joined) <= rows
    assert lengths[joined].sum() >= max(lengths.max(), lengths.sum() / np.ceil(len(lengths) / rows))


def test_a_lack_of_memory_for_the_longest_row_shows_before_the_first_step(base, tmp_path, monkeypatch):
    def compute_loss(trainer, model, inputs, *more, compute=SFTTrainer.compute_loss, **options):
        if inputs["input_ids"].shape[1] > 36:
            raise torch.OutOfMemoryError(f"after {trainer.state.global_step} steps")
        return compute(trainer, model, inputs, *more, **options)

    monkeypatch.setattr(SFTTrainer, "compute_loss", compute_loss)
    sft = {"train_sampling_strategy": "sequential", "max_steps": 20}
    forked.approved(base, tmp_path / "short", ranks=1, sft=sft)
    with pytest.raises(AssertionError, match="after 0 steps"):
        forked.approved(
            base,
            tmp_path / "long",
            [*tiny.ROWS, LONG_ROW, LONG_ROW | {"completion": "ok"}],
            ranks=1,
            sft=sft | {"max_steps": 2000},
        )


def test_the_trial_step_leaves_no_trace_even_with_dropout(base, tmp_path, monkeypatch):
    monkeypatch.setattr("tunegate.stages.train.step_plan.LEAST_TRIED_PASSES", 0)
    options = {"ranks": 1, "lora": {"lora_dropout": 0.3}, "sft": {"gradient_accumulation_steps": 2}}
    tried = forked.approved(base, tmp_path / "tried", **options).trained
    monkeypatch.setattr(rank, "take_trial_step", lambda trainer: None)
    monkeypatch.setenv("TUNEGATE_HOME", str(tmp_path / "other-home"))
    plain = forked.approved(base, tmp_path / "plain", **options).trained
    assert (tried.result.losses, tried.files.digest) == (plain.result.losses, plain.files.digest)


def test_ranks_keep_only_shards_of_gradients_and_of_the_reference(base, tmp_path, monkeypatch):
    def training_step(trainer, *arguments, step=DPOTrainer.training_step, **options):
        loss = step(trainer, *arguments, **options)
        # A gradient that waits for the next batch has not been reduced to its shard.
        assert all(parameter.grad is not None for parameter in trainer.model.parameters())
        assert all(isinstance(layer, FSDPModule) for layer in trainer.ref_model.model.layers)
        return loss

    monkeypatch.setattr(DPOTrainer, "training_step", training_step)
    dpo = ["train.sft={}", "train.dpo={max_steps: 6, learning_rate: 1e-3, gradient_accumulation_steps: 2}"]
    trained = forked.approved(
        base, tmp_path / "run", PAIRS, settings=dpo, objective="dpo", method="full", ranks=2
    ).trained
    assert trained.result.losses[-1].loss < trained.result.losses[0].loss


@pytest.mark.parametrize("own", [{"even_batches": False}, '{"even_batches": false}'])
def test_a_users_own_options_for_accelerate_stay(own):
    assert reducing_each_batch(own) == {
        "even_batches": False,
        "gradient_accumulation_kwargs": {"sync_each_batch": True},
    }

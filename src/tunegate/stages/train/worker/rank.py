"""One rank of a training job. torchrun starts `main`, with the job's folder as its argument."""

import os
import shutil
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from datasets import Dataset
from peft.utils.other import TrainableTokensWrapper
from transformers import TrainerCallback, set_seed
from trl import DPOConfig, SFTConfig

from tunegate.config.trainer_options import NOT_FOR_TRL, keeps_best
from tunegate.core.records import publishing, write_record
from tunegate.core.system import workers
from tunegate.stages.data.encode.token_ids import HELD_OUT_FILE, TRAIN_FILE, load_tokenizer
from tunegate.stages.train.job import LoggedLoss, TrainJob, TrainResult
from tunegate.stages.train.lora import lora_config, with_earlier_weights
from tunegate.stages.train.settings import keeps_rows_apart
from tunegate.stages.train.worker import base_loading, fsdp
from tunegate.stages.train.worker.best_weights import BestWeights, validation_losses
from tunegate.stages.train.worker.callbacks import CheckpointSaver, LossWatcher, newest_complete_checkpoint, step_of
from tunegate.stages.train.worker.probing import BaseAnswers, base_answers_file, probe_base, probe_tuned
from tunegate.stages.train.worker.trial_step import take_trial_step

# The other ranks wait while one downloads, loads or saves a large model.
WAIT_FOR_RANKS = timedelta(hours=2)


class OnTrainBegin(TrainerCallback):  # type: ignore[misc]
    """A callback that calls a function when training begins, after the model has been sharded."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._action()


def sft_config(job: TrainJob, ranks: int) -> Any:
    on_gpu = job.device == "cuda"
    bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) and not job.sft.get("fp16")
    options: dict[str, Any] = {"bf16": bf16, "dataloader_pin_memory": on_gpu} | job.passes.options
    if not on_gpu:
        options["pad_to_multiple_of"] = None  # TRL pads to multiples of 128, which helps only GPU kernels.
    elif (
        job.objective == "sft"
        and base_loading.has_flash_attention(job, bf16=job.sft.get("bf16", bf16))
        and not job.sft.get("packing")
    ):
        options["padding_free"] = bool(keeps_rows_apart(base_loading.base_config(job).to_dict()))
    options |= {key: value for key, value in job.sft.items() if key not in NOT_FOR_TRL}
    options["disable_tqdm"] = True
    if ranks > 1:
        # On the CPU the ranks share memory, so gathering the parameters again for the backward pass only costs time.
        sharding = {"reshard_after_forward": on_gpu, "cpu_ram_efficient_loading": base_loading.loads_on_first_rank(job)}
        options |= {"fsdp": True, "fsdp_config": fsdp.FSDP_CONFIG | sharding}
        options["accelerator_config"] = fsdp.reducing_each_batch(options.get("accelerator_config"))
    return (DPOConfig if job.objective == "dpo" else SFTConfig)(
        **options,
        output_dir=str(job.checkpoints),
        use_cpu=not on_gpu,
        # Otherwise the trainer logs an average of earlier losses in place of a NaN.
        logging_nan_inf_filter=False,
    )


def _join_process_group(job: TrainJob) -> None:
    rank = int(os.environ["RANK"])
    ranks = int(os.environ["WORLD_SIZE"])
    if job.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store = dist.FileStore(str(job.rendezvous_file), ranks) if job.rendezvous_file else None  # type: ignore[attr-defined]
    backend = "cpu:gloo,cuda:nccl" if job.device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=WAIT_FOR_RANKS)


def _trainer(job: TrainJob, callbacks: list[Any]) -> Any:
    config = sft_config(job, dist.get_world_size())
    # Each rank initializes the whole adapter and keeps one shard of it, so all ranks need the same seed.
    set_seed(config.seed)
    is_evaluated = config.eval_strategy != "no" or config.eval_on_start
    model = base_loading.load_base(job, config)
    adapter = None if job.method == "full" else lora_config(model, job.lora)
    if job.earlier_adapter:
        model = with_earlier_weights(model, adapter, job.earlier_adapter)
        adapter = None
    # With an adapter, TRL gets DPO's reference from the model itself.
    needs_reference = job.objective == "dpo" and job.method == "full"
    reference = {"ref_model": base_loading.load_reference(job, config)} if needs_reference else {}
    trainer = (fsdp.ShardingDPOTrainer if job.objective == "dpo" else fsdp.ShardingTrainer)(
        model,
        **reference,
        args=config,
        train_dataset=Dataset.from_file(str(job.examples / TRAIN_FILE)),
        eval_dataset=Dataset.from_file(str(job.examples / HELD_OUT_FILE)) if is_evaluated else None,
        processing_class=load_tokenizer(job.model, str(job.model)),
        peft_config=adapter,
        callbacks=callbacks,
        passes=job.passes,
    )
    head = trainer.model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        # TRL's loss reads the head's bias, but PEFT's wrapper exposes only the weight. A normal assignment would
        # register the bias as a parameter a second time.
        vars(head)["bias"] = head.original_module.bias
    return trainer


def _save(model: Any, job: TrainJob, folder: Path) -> int:
    """Save the trained weights, and return how many of their values are not finite. Every rank must call this."""
    if job.method == "full":
        config = base_loading.base_config(job)
        dtype = config.dtype or config.get_text_config().dtype
        weights = fsdp.gather_trainable(model, dtype) | fsdp.saved_buffers(model)
    else:
        weights = fsdp.gather_trainable(model, None)
    nonfinite = sum(int((~tensor.isfinite()).sum()) for tensor in weights.values())
    if dist.get_rank() == 0:
        # The trainer's own save writes no weights from a sharded state dict.
        with publishing(folder) as staging:
            options = {} if job.method == "full" else {"save_embedding_layers": False, "selected_adapters": ["default"]}
            model.save_pretrained(staging, state_dict=weights, **options)
    dist.barrier()
    return nonfinite


def train(job: TrainJob, folder: Path, is_uploaded: Callable[[Path], bool] | None = None) -> TrainResult | None:
    """Train on this rank. Rank 0 returns the result, and the other ranks return None."""
    os.environ |= job.env
    _join_process_group(job)
    # By default TensorBoard's files would go among the checkpoints.
    os.environ.setdefault("TENSORBOARD_LOGGING_DIR", str(folder / "tensorboard"))
    answers_file = base_answers_file(job)
    checkpoint = newest_complete_checkpoint(job.checkpoints) if answers_file.exists() else None
    patience = job.sft.get("early_stopping_patience")
    best = BestWeights(patience, checkpoint, job.pause_at) if keeps_best(job.sft) else None
    trainer = _trainer(job, [*filter(None, [best]), CheckpointSaver(is_uploaded)])
    watcher = LossWatcher(trainer)
    before = fsdp.sample_trainable(trainer.model)

    def begin() -> None:
        trainer.try_trees()
        if checkpoint:
            return
        # A trial save finds a problem with saving now, and not after hours of training.
        _save(trainer.model, job, folder / "rehearsal")
        answers = probe_base(trainer, job)
        if job.passes.tries_largest:
            take_trial_step(trainer)
        if trainer.is_local_process_zero():
            shutil.rmtree(folder / "rehearsal", ignore_errors=True)
            write_record(answers_file, answers)

    trainer.add_callback(OnTrainBegin(begin))
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    kept_step = best.restore(trainer) if best else None
    after = fsdp.sample_trainable(trainer.model)
    is_paused = bool(best and best.is_paused)
    nonfinite = 0 if is_paused else _save(trainer.model, job, folder / job.saved_folder)
    probes = [] if is_paused else probe_tuned(trainer, job, BaseAnswers.model_validate_json(answers_file.read_bytes()))
    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shares, watcher.share or fsdp.measure_share(trainer.model))
    if dist.get_rank() != 0:
        return None

    history = trainer.state.log_history
    total = trainer.state.max_steps
    return TrainResult(
        losses=[LoggedLoss(step=log["step"], total_steps=total, loss=log["loss"]) for log in history if "loss" in log],
        ranks=shares,
        trained_tensors=len(after),
        largest_change=float(torch.stack([(after[name] - before[name]).abs().max() for name in after]).max()),
        nonfinite_values=nonfinite,
        resumed_step=step_of(checkpoint) if checkpoint else 0,
        validation_losses=validation_losses(trainer.state) if best else [],
        kept_step=kept_step,
        score=best.score(trainer.args, trainer.state) if best else None,
        greater_is_better=bool(trainer.args.greater_is_better),
        is_paused=is_paused,
        probes=probes,
        step_seconds=watcher.step_seconds,
        no_trees=trainer.no_trees,
        peak_bytes=torch.cuda.max_memory_reserved() if job.device == "cuda" else None,
    )


def exit_rank() -> NoReturn:
    """Wait for all ranks, then exit the process without tearing down the process group."""
    if wandb := sys.modules.get("wandb"):  # W&B sends its last values at a normal exit, which os._exit skips.
        wandb.finish()
    dist.barrier()
    # Tearing down a gloo group can deadlock: it joins its threads while holding the lock that they wait for.
    os._exit(0)


def main() -> None:
    workers.work(TrainJob, train)
    exit_rank()

"""Keeps the weights that do best on the validation rows, and stops training once they no longer get better.

transformers would load a checkpoint back, and so needs one at each evaluation. Here each rank keeps its own shards.
"""

import math
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from tunegate.stages.train.job import LoggedLoss


def _own_shards(optimizer: Any) -> dict[str, torch.Tensor]:
    """The optimizer has the shards even while the model holds gathered copies."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {
        str(n): (each.to_local() if isinstance(each, DTensor) else each).detach() for n, each in enumerate(parameters)
    }


def _shard_file(checkpoint: Path) -> Path:
    return checkpoint / f"best-rank-{dist.get_rank()}.safetensors"


def validation_losses(state: Any) -> list[LoggedLoss]:
    logs = (log for log in state.log_history if "eval_loss" in log)
    return [LoggedLoss(step=log["step"], total_steps=state.max_steps, loss=log["eval_loss"]) for log in logs]


class BestWeights(TrainerCallback):  # type: ignore[misc]
    """It must come before the callback that lists a checkpoint's files."""

    def __init__(self, patience: int | None, resumed_from: Path | None, pause_at: float | None = None) -> None:
        self.is_paused = False
        self._pause_at = pause_at or math.inf
        self._patience = patience or math.inf
        has_best = resumed_from and _shard_file(resumed_from).exists()
        self._shards = load_file(_shard_file(resumed_from)) if resumed_from and has_best else {}

    @staticmethod
    def _merits(args: Any, state: Any) -> dict[int, float]:
        """Rate each evaluation by its step. The trainer's history has them all, after a resume too."""
        name = f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"
        logs = [log for log in state.log_history if "eval_loss" in log and log["step"]]
        if logs and name not in logs[0]:
            known = ", ".join(key for key in logs[0] if key.startswith("eval_"))
            raise ValueError(f"metric_for_best_model must be one of {known}")
        return {log["step"]: log[name] * (1 if args.greater_is_better else -1) for log in logs}

    def best_step(self, args: Any, state: Any) -> int | None:
        merits = {step: merit for step, merit in self._merits(args, state).items() if math.isfinite(merit)}
        return max(merits, key=merits.__getitem__, default=None)

    def score(self, args: Any, state: Any) -> float | None:
        """A trial may have gone on from a checkpoint past its pause, and must gain nothing by that."""
        merits = self._merits(args, state)
        last = min(step for step in merits if step / state.max_steps >= self._pause_at) if self.is_paused else math.inf
        merit = max((each for step, each in merits.items() if step <= last and math.isfinite(each)), default=None)
        return merit if merit is None or args.greater_is_better else -merit

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_evaluate |= state.global_step >= state.max_steps
        control.should_log |= control.should_evaluate  # Training may stop here, and every loss must be logged.

    def on_evaluate(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        best = self.best_step(args, state)
        if best == state.global_step:
            self._shards = {name: shard.to("cpu", copy=True) for name, shard in _own_shards(optimizer).items()}
        elif sum(step > (best or 0) for step in self._merits(args, state)) >= self._patience:
            control.should_training_stop = True
            control.should_save = False  # A job that went on from there would train further.
            return
        # A pause adds no evaluation, so the trial comes to the weights of a training that never paused.
        if not control.should_training_stop and self._pause_at <= state.global_step / state.max_steps < 1:
            self.is_paused = control.should_training_stop = control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._shards:
            shards = {name: shard.contiguous() for name, shard in self._shards.items()}
            save_file(shards, _shard_file(Path(args.output_dir, f"checkpoint-{state.global_step}")))

    def restore(self, trainer: Any) -> int | None:
        """Put the best weights into the model, and return their step."""
        for module in trainer.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # A copy that the last evaluation gathered would be used again.
        for name, shard in _own_shards(trainer.optimizer).items() if self._shards else ():
            shard.copy_(self._shards[name])
        return self.best_step(trainer.args, trainer.state)

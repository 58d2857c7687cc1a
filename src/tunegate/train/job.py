"""What passes between the flow and the training processes."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

LOSS_MARK = "tunegate-loss "

PROBE_TOKENS = 32


class Handover(BaseModel):
    # A loss of NaN must arrive as NaN.
    model_config = ConfigDict(ser_json_inf_nan="constants")


class TrainJob(Handover):
    model: Path
    method: Literal["lora", "qlora", "full"] = "lora"
    examples: Path
    probes: list[list[int]]
    stop_tokens: list[int]
    device: Literal["cpu", "cuda"]
    sft: dict[str, Any]
    lora: dict[str, Any]
    env: dict[str, str] = Field(default_factory=dict)
    checkpoints: Path
    rendezvous_file: Path | None = None
    """Without one, the ranks meet where torchrun tells them to."""

    @property
    def saved_folder(self) -> str:
        return "model" if self.method == "full" else "adapter"


class LoggedLoss(Handover):
    step: int
    total_steps: int
    loss: float


class RankShare(Handover):
    rank: int
    parameters: int
    unsharded_parameters: int
    held_elements: int
    total_elements: int


class Answer(Handover):
    tokens: list[int]
    log_probabilities: list[float]


class TrainedProbe(Handover):
    prompt: list[int]
    base: Answer
    tuned: Answer
    tuned_on_base: list[float]
    """The tuned model's log-probabilities of the base's answer."""


class TrainResult(Handover):
    losses: list[LoggedLoss]
    ranks: list[RankShare]
    trained_tensors: int
    largest_change: float
    """Among a sample of each tensor's values."""
    nonfinite_values: int = 0
    resumed_step: int = 0
    probes: list[TrainedProbe] = Field(default_factory=list)
    step_seconds: float = 0
    """From the start of the first step to the end of the last."""

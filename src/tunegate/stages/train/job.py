"""The inputs and results that the flow and the training processes exchange."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

LOSS_MARK = "tunegate-loss "

PROBE_TOKENS = 32


class WorkerMessage(BaseModel):
    """The base class of everything that is passed as JSON to or from a worker process."""

    # By default pydantic would write a loss of NaN as null.
    model_config = ConfigDict(ser_json_inf_nan="constants")


class PassPlan(WorkerMessage):
    """How the steps are computed. It changes the weights only by rounding or precision, so it is in no key."""

    no_trees: str | None = "no trees were planned"
    """The reason why the rows do not share their prefixes."""
    most_tokens: int | None = None
    """The size of a pass. Without one, each of TRL's batches is a pass."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The trainer's options that were chosen for speed."""
    tries_largest: bool = True
    """Whether the largest pass is tried before the first step."""
    probes_share: bool = False
    fits_gathered: bool = False
    """Whether each rank has room for the whole model."""


class TrainJob(WorkerMessage):
    model: Path
    method: Literal["lora", "qlora", "full"] = "lora"
    objective: Literal["sft", "dpo"] = "sft"
    earlier_adapter: Path | None = None
    """The adapter whose weights training starts from."""
    examples: Path
    probes: list[list[int]]
    stop_tokens: list[int]
    device: Literal["cpu", "cuda"]
    sft: dict[str, Any]
    """The trainer's options, for either objective."""
    lora: dict[str, Any]
    passes: PassPlan = Field(default_factory=PassPlan)
    env: dict[str, str] = Field(default_factory=dict)
    checkpoints: Path
    pause_at: float | None = None
    """The share of the steps after which a trial of a sweep is scored, and leaves only a checkpoint."""
    rendezvous_file: Path | None = None
    """The file through which the ranks find each other. Without one, they use the address from torchrun."""

    @property
    def saved_folder(self) -> str:
        return "model" if self.method == "full" else "adapter"


class LoggedLoss(WorkerMessage):
    step: int
    total_steps: int
    loss: float


class RankShare(WorkerMessage):
    """How much of the model one rank held during training."""

    rank: int
    parameters: int
    unsharded_parameters: int
    held_elements: int
    total_elements: int


class Answer(WorkerMessage):
    tokens: list[int]
    log_probabilities: list[float]


class TrainedProbe(WorkerMessage):
    """A prompt with the model's answers before and after training, which the export must later reproduce."""

    prompt: list[int]
    base: Answer
    tuned: Answer
    tuned_on_base: list[float]
    """The log-probabilities that the tuned model gives to the tokens of the base model's answer."""


class TrainResult(WorkerMessage):
    losses: list[LoggedLoss]
    ranks: list[RankShare]
    trained_tensors: int
    largest_change: float
    """The largest absolute change of a weight in training, among a sample of each tensor's values."""
    nonfinite_values: int = 0
    resumed_step: int = 0
    validation_losses: list[LoggedLoss] = Field(default_factory=list)
    kept_step: int | None = None
    """The step whose weights were saved, if they were chosen on the validation rows."""
    score: float | None = None
    """That step's loss on those rows, or its `metric_for_best_model`."""
    greater_is_better: bool = False
    is_paused: bool = False
    probes: list[TrainedProbe] = Field(default_factory=list)
    step_seconds: float = 0
    """The time from the start of the first step to the end of the last."""
    no_trees: str | None = None
    """The reason why the rows did not share their prefixes."""
    peak_bytes: int | None = None
    """The most GPU memory that torch held on the first rank."""

"""The inputs and results of evaluation, which runs in a process of its own.

Evaluation compares the exported model with its base model, with the live release, and with what the trainer recorded.
"""

from pathlib import Path
from typing import Any

from pydantic import Field

from tunegate.core import workers
from tunegate.core.startup import module_command
from tunegate.data.rows import Message, Row
from tunegate.train.job import TrainedProbe, WorkerMessage


class EvaluateJob(WorkerMessage):
    base: Path = Path()
    tuned: Path = Path()
    live: Path | None = None
    adapter: Path | None = None
    """The adapter, if it was trained on a quantized base model."""
    rows: list[Row]
    chat_template: str | None = None
    """A chat template that replaces the base model's."""
    max_length: int | None
    probes: list[TrainedProbe]
    case_prompts: list[list[Message]]
    case_tools: dict[int, list[dict[str, Any]]] = Field(default_factory=dict)
    """The tools of the cases that have any, by the case's position."""
    case_tokens: int
    is_quantized: bool = False


class LiveLoss(WorkerMessage):
    """The losses of the live model and the export, over the rows that both can read without truncation.

    Their tokenizers may differ, so both summed losses are divided by the export's count of tokens.
    """

    rows: int
    live_loss: float
    tuned_loss: float


class Reproduction(WorkerMessage):
    """How closely the export reproduces the tuned model.

    Each distance is the mean absolute difference in log-probability, over the tokens of the probes' answers.
    """

    drift: float
    """The distance between the export and the tuned model in the trainer."""
    noise: float
    """The distance between the base model here and in the trainer, caused by precision, quantization and kernels."""
    separation: float
    """The distance between the base model and the tuned model."""
    weight_bits: int


class ProbeAnswers(WorkerMessage):
    """The answers of the base model and the export to one probe, and whether each ended with a stop token."""

    base: str
    tuned: str
    base_ended: bool
    tuned_ended: bool
    certain: str
    """The start of the tuned answer, as far as the model prefers each token by more than GPU rounding should change."""
    certain_ended: bool


class Evaluation(WorkerMessage):
    rows: int
    tokens: int
    base_loss: float
    tuned_loss: float
    live: LiveLoss | None = None
    reproduction: Reproduction | None = None
    merge: Reproduction | None = None
    """A second comparison for QLoRA, with PEFT running the adapter on the unquantized base model.

    The noise of quantization is large enough to hide a wrong merge scale in `reproduction`.
    """
    answers: list[ProbeAnswers] = Field(default_factory=list)
    case_answers: list[str] = Field(default_factory=list)


def evaluate_locally(job: EvaluateJob, folder: Path) -> Evaluation:
    command = module_command("tunegate.evaluate.worker")
    remedy = "Evaluation loads one whole model at a time, so check that it fits in memory."
    return workers.run_job("evaluate", command, job, folder, Evaluation, remedy)

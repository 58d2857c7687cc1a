"""Compares the export with its base, the live release and the trainer's record, in a process of its own."""

import sys
from pathlib import Path

from pydantic import Field

from tunegate.core import workers
from tunegate.data.rows import Message, Row
from tunegate.train.job import Handover, TrainedProbe


class EvaluateJob(Handover):
    base: Path = Path()
    tuned: Path = Path()
    live: Path | None = None
    adapter: Path | None = None
    """One that was trained on a quantized base."""
    rows: list[Row]
    chat_template: str | None = None
    """In place of the base's."""
    max_length: int | None
    probes: list[TrainedProbe]
    case_prompts: list[list[Message]]
    case_tokens: int
    is_quantized: bool = False


class LiveLoss(Handover):
    """Over the rows that both models take whole. Both are divided by the export's tokens, as tokenizers differ."""

    rows: int
    live_loss: float
    tuned_loss: float


class Reproduction(Handover):
    """Mean differences of log-probabilities, over the probes' tokens."""

    drift: float
    """The export from the trainer's tuned model."""
    noise: float
    """The base here from the base in the trainer, which is all precision, quantization and kernels."""
    separation: float
    """The base from the tuned model."""
    weight_bits: int


class ProbeAnswers(Handover):
    base: str
    tuned: str
    base_ended: bool
    tuned_ended: bool
    certain: str
    """The start of the tuned answer in which each token leads so clearly that no kernel would choose another."""
    certain_ended: bool


class Evaluation(Handover):
    rows: int
    tokens: int
    base_loss: float
    tuned_loss: float
    live: LiveLoss | None = None
    reproduction: Reproduction | None = None
    merge: Reproduction | None = None
    """Against PEFT with the adapter on the original base. Quantization is noisy enough to hide a wrong scale."""
    answers: list[ProbeAnswers] = Field(default_factory=list)
    case_answers: list[str] = Field(default_factory=list)


def evaluate_locally(job: EvaluateJob, folder: Path) -> Evaluation:
    command = [sys.executable, "-m", "tunegate.evaluate.worker"]
    remedy = "Evaluation loads one whole model at a time, so check that it fits in memory."
    return workers.run_job("evaluate", command, job, folder, Evaluation, remedy)

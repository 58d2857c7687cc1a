"""The inputs and results of evaluation, which runs in a process of its own.

Evaluation compares the exported model with its base model, with the live release, and with what the trainer recorded.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from tunegate.core.system import workers
from tunegate.core.system.startup import module_command
from tunegate.stages.data.rows import Message, Row, questions_of
from tunegate.stages.train.job import TrainedProbe, WorkerMessage

LEAST_ANSWER_TOKENS = 64
REASONING_TOKENS = 2048
MOST_BATCH_PROMPTS = 256
REMEDY = "Evaluation loads one whole model at a time, so check that it fits in memory."

Role = Literal["base", "tuned", "live"]


class TurnAnswer(WorkerMessage):
    text: str = ""
    has_ended: bool = True


class RowResult(WorkerMessage):
    """What one model made of one row."""

    turns: list[TurnAnswer] = Field(default_factory=list)
    """Its answer to each of the row's questions."""
    loss: float = 0
    """The loss, summed over the tokens of the row's own answers."""
    tokens: int = 0
    is_untruncated: bool = False
    row_tokens: int = 0
    margin: float | None = None
    """For a preference pair, the log-probability of the chosen answer less that of the rejected one."""

    @model_validator(mode="before")
    @classmethod
    def _from_one_answer(cls, stored: Any) -> Any:
        """Read a result of format 1, which has one answer. A row with more questions is asked again."""
        if isinstance(stored, dict) and "answer" in stored:
            return stored | {"turns": [{"text": stored["answer"], "has_ended": stored.get("has_ended", True)}]}
        return stored


Results = dict[str, RowResult]
"""A model's result for each row, by `row_key`."""


class SavedAnswers(WorkerMessage):
    """The rows that one batch finished."""

    format: Literal[1] = 1
    role: Role
    results: Results


def row_key(row: Row) -> str:
    return hashlib.sha256(row.content_key.encode()).hexdigest()[:24]


def answer_token_limit(longest_reference_tokens: int, *, may_reason: bool = False) -> int:
    """Allow twice the longest reference. Rounding up keeps the limit, and so the known answers, as the data grows."""
    least = REASONING_TOKENS if may_reason else LEAST_ANSWER_TOKENS
    return max(least, 1 << (2 * longest_reference_tokens).bit_length())


def mean_loss(losses: Sequence[RowResult], counted: Sequence[RowResult]) -> float:
    """Divide the sum of `losses` by the number of tokens in `counted`."""
    tokens = sum(result.tokens for result in counted)
    return sum(result.loss for result in losses) / tokens if tokens else math.nan


class OnBase(WorkerMessage):
    """A model that is the job's base, with or without an adapter."""

    adapter: Path | None = None
    settings: Path
    """The folder of its tokenizer and its settings for generation."""


class Answers(WorkerMessage):
    results: dict[str, Results]
    """The results of each model of `on_base`. One whose adapter has to be merged first is left out."""


class EvaluateJob(WorkerMessage):
    base: Path = Path()
    tuned: Path = Path()
    live: Path | None = None
    adapter: Path | None = None
    """The adapter, if it was trained on a quantized base model."""
    on_base: dict[str, OnBase] = Field(default_factory=dict)
    """The models that need not be loaded, as the base is. In a pipeline, only the live one can be among them."""
    rows: list[Row]
    live_rows: list[Row] = Field(default_factory=list)
    """The rows that the live release was scored on."""
    seen_by_live: list[str] = Field(default_factory=list)
    """The keys of the `rows` that the live model was trained on, and so is not asked."""
    system: str | None = None
    live_system: str | None = None
    """The live model's own `data.system`, with which it is asked in place of `system`."""
    known: dict[Role, Results] = Field(default_factory=dict)
    """This has an entry for each model that the export is compared with, holding the results that it already has."""
    answer_tokens: int = LEAST_ANSWER_TOKENS
    chat_template: str | None = None
    """A chat template that replaces the base model's."""
    max_length: int | None
    probes: list[TrainedProbe] = Field(default_factory=list)
    case_prompts: list[list[Message]] = Field(default_factory=list)
    case_tools: dict[int, list[dict[str, Any]]] = Field(default_factory=dict)
    """The tools of the cases that have any, by the case's position."""
    case_tokens: int = LEAST_ANSWER_TOKENS
    is_quantized: bool = False
    saved_answers: Path | None = None
    """The folder that takes the results as they come, from which the same job goes on if it was stopped."""

    def rows_for(self, role: Role) -> list[Row]:
        return {"base": self.rows, "tuned": self.rows + self.live_rows, "live": self.shared_rows + self.live_rows}[role]

    @property
    def shared_rows(self) -> list[Row]:
        """Return the held-out rows that the live model may be scored on too."""
        seen = set(self.seen_by_live)
        return [row for row in self.rows if row_key(row) not in seen] if seen else self.rows

    def unanswered(self, role: Role) -> dict[str, Row]:
        """Return the rows that this model still has to answer, each as it is to be asked."""
        known = self.known.get(role, {})
        system = self.live_system if role == "live" else self.system
        return {
            key: row.with_system(self.system, system)
            for row in self.rows_for(role)
            if (key := row_key(row)) not in known or len(known[key].turns) < len(questions_of(row))
        }

    def loads(self, role: Role) -> bool:
        """Say whether the base or the live model has to be loaded. The probes always need the base."""
        return role in self.known and bool(self.unanswered(role) or (role == "base" and self.probes))


class LiveLoss(WorkerMessage):
    """The losses of the live model and the export, over the rows that both can read without truncation.

    Their tokenizers may differ, so both summed losses are divided by the export's count of tokens.
    """

    rows: int
    live_loss: float
    tuned_loss: float
    differences: list[float] = Field(default_factory=list)
    """For each conversation among those rows, the export's summed loss less the live model's."""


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
    base_loss: float | None
    tuned_loss: float
    results: dict[str, Results] = Field(default_factory=dict)
    """The results of each model, by its role."""
    live: LiveLoss | None = None
    on_live_rows: LiveLoss | None = None
    """The same comparison, on the rows that the live release was scored on."""
    reproduction: Reproduction | None = None
    merge: Reproduction | None = None
    """A second comparison for QLoRA, with PEFT running the adapter on the unquantized base model.

    The noise of quantization is large enough to hide a wrong merge scale in `reproduction`.
    """
    answers: list[ProbeAnswers] = Field(default_factory=list)
    case_answers: list[str] = Field(default_factory=list)


def evaluate_locally(job: EvaluateJob, folder: Path, devices: Mapping[str, str]) -> Evaluation:
    command = module_command("tunegate.stages.evaluate.worker")
    return workers.run_job("evaluate", command, job, folder, Evaluation, REMEDY, env=devices, reads_rows=True)


def answer_locally(job: EvaluateJob, folder: Path, devices: Mapping[str, str], log: Path) -> Answers:
    command = module_command("tunegate.stages.evaluate.comparison_worker")
    return workers.run_job("evaluate", command, job, folder, Answers, REMEDY, env=devices, log=log, reads_rows=True)

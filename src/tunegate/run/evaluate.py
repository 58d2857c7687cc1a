"""The evaluate stage, which ends with the receipt."""

from dataclasses import dataclass
from pathlib import Path

from tunegate.backends.base.compute import Trained
from tunegate.core.masking import mask
from tunegate.core.progress import note
from tunegate.core.records import write_record
from tunegate.data.rows import Message
from tunegate.evaluate.job import Evaluation, ProbeAnswers
from tunegate.facts.quality import measure_quality
from tunegate.gate.receipt import issue_receipt
from tunegate.run.context import RunContext
from tunegate.run.planning import Plan
from tunegate.run.validate import Validated
from tunegate.store.runs import AnswerPair, Metrics, RunRecord

KnownAnswers = list[tuple[list[Message], ProbeAnswers]]
"""Held-out questions, each with the base and the tuned model's answers."""


@dataclass(frozen=True)
class Approved:
    """A model that has passed every gate before serving."""

    model: str
    """The folder or S3 prefix to serve."""
    receipt: Path
    trained: Trained | None
    evaluation: Evaluation | None
    known_answers: KnownAnswers


def evaluate(run: RunContext, plan: Plan, validated: Validated) -> Approved:
    artifact, answers = validated.artifact, KnownAnswers()
    with run.stage("evaluate"):
        evaluation = plan.exporter.evaluate(run.stored, artifact.request, artifact.exported)
        if evaluation and plan.training:
            questions = (question for question, _ in plan.training.probes)
            answers = list(zip(questions, evaluation.answers, strict=False))
            _record(run.record, evaluation, answers)
        facts = measure_quality(evaluation, run.pipeline.quality, artifact.baseline.name)
        run.enforce({"quality": plan.gate.judge(facts)})
        receipt = issue_receipt(artifact.exported.digest, plan.serving, run.record.report, plan.gate)
        write_record(run.stored.receipt, receipt)
    return Approved(artifact.exported.place, run.stored.receipt, artifact.request.trained, evaluation, answers)


def _record(record: RunRecord, evaluation: Evaluation, answers: KnownAnswers) -> None:
    live_loss = evaluation.live.live_loss if evaluation.live and evaluation.live.rows else None
    record.metrics = Metrics(base_loss=evaluation.base_loss, tuned_loss=evaluation.tuned_loss, live_loss=live_loss)
    record.answers = [
        AnswerPair(
            prompt=mask(question[-1]["content"]),
            base=_shown(answer.base, has_ended=answer.base_ended),
            tuned=_shown(answer.tuned, has_ended=answer.tuned_ended),
        )
        for question, answer in answers
    ]
    live = "" if live_loss is None else f", {live_loss:.3f} live"
    note(f"held-out loss {evaluation.base_loss:.3f} for the base, {evaluation.tuned_loss:.3f} tuned{live}")


def _shown(answer: str, *, has_ended: bool) -> str:
    return mask(answer) if has_ended else f"{mask(answer)} ..."

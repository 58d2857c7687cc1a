"""The evaluate stage, which ends in the receipt."""

from dataclasses import replace
from pathlib import Path

from tunegate.artifact.checkpoint import read_checkpoint
from tunegate.artifact.files import ModelFiles
from tunegate.artifact.local_copy import open_model
from tunegate.config.pipeline import Smoke
from tunegate.core.masking import mask
from tunegate.core.progress import note
from tunegate.core.records import write_record
from tunegate.core.workers import RESULT_FILE
from tunegate.data.rows import Message
from tunegate.evaluate.job import EvaluateJob, Evaluation, ProbeAnswers, evaluate_locally
from tunegate.facts.quality import measure_quality
from tunegate.gate.receipt import issue_receipt
from tunegate.run.reuse import keep, reuse
from tunegate.run.state import PipelineRun
from tunegate.smoke.probes import answer_limit, case_probe
from tunegate.store.identity import content_of, identity
from tunegate.store.runs import AnswerPair, Metrics


def evaluation_job(run: PipelineRun) -> EvaluateJob | None:
    """Without the models' places, which are not the same here and in a job."""
    if not (training := run.plan.training) or not run.train_result:
        return None
    return EvaluateJob(
        rows=[replace(row, place="") for row in training.data.held_out.sample],
        chat_template=training.tuning.chat_template,
        max_length=training.sft["max_length"],
        probes=run.train_result.probes,
        case_prompts=[list(case_probe(case).messages) for case in run.pipeline.quality.cases],
        is_quantized=training.method == "qlora",
        case_tokens=answer_limit(Smoke(), run.plan.forecast, training.data.train),
    )


def probe_answers(run: PipelineRun) -> list[tuple[list[Message], ProbeAnswers]]:
    if not run.plan.training or not run.evaluation:
        return []
    return list(zip((question for question, _ in run.plan.training.probes), run.evaluation.answers, strict=False))


def _fetched(adapter: ModelFiles) -> Path:
    files = open_model(adapter.label, None, loaded=True)
    files.fetch(list(files.sizes))
    return files.folder


def _evaluation(run: PipelineRun) -> Evaluation | None:
    if run.remote_export:
        return run.remote_export.result.evaluation
    if not (job := evaluation_job(run)):
        return None
    folder, base, live = run.stored.folder / "evaluate", run.plan.files, run.rival.files
    key = identity(job.model_dump_json(), run.model_key, run.artifact_digest, live and content_of(live))
    if reuse(run, "evaluate", key):
        return Evaluation.model_validate_json((folder / RESULT_FILE).read_bytes())
    for files in filter(None, (base, live)):
        files.fetch(read_checkpoint(files).weight_files)
    places = {"base": base.folder, "tuned": run.stored.artifact, "live": live and live.folder}
    if job.is_quantized and (trained := run.trained):
        places["adapter"] = trained.local_folder or _fetched(trained)
    evaluation = evaluate_locally(job.model_copy(update=places), folder)
    keep(run, "evaluate", key, [RESULT_FILE])
    return evaluation


def evaluate(run: PipelineRun) -> None:
    plan, record = run.plan, run.record
    with run.stage("evaluate"):
        run.evaluation = evaluation = _evaluation(run)
        if evaluation:
            live_loss = evaluation.live.live_loss if evaluation.live and evaluation.live.rows else None
            record.metrics = Metrics(
                base_loss=evaluation.base_loss, tuned_loss=evaluation.tuned_loss, live_loss=live_loss
            )
            record.answers = [
                AnswerPair(
                    prompt=mask(question[-1]["content"]),
                    base=mask(answers.base) + " ..." * (not answers.base_ended),
                    tuned=mask(answers.tuned) + " ..." * (not answers.tuned_ended),
                )
                for question, answers in probe_answers(run)
            ]
            live = "" if live_loss is None else f", {live_loss:.3f} live"
            note(f"held-out loss {evaluation.base_loss:.3f} for the base, {evaluation.tuned_loss:.3f} tuned{live}")
        run.enforce({"quality": plan.gate.judge(measure_quality(evaluation, run.pipeline.quality, run.rival.name))})
        write_record(run.stored.receipt, issue_receipt(run.artifact_digest, plan.serving, record.report, plan.gate))

"""The export stage, whose job may also evaluate, and the validate stage, which judges the export anew in every run."""

from dataclasses import dataclass
from pathlib import Path

from tunegate.backends.compute import Exported, ExportRequest, Trained
from tunegate.config.pipeline import Smoke
from tunegate.core.progress import note
from tunegate.model.checkpoint import read_checkpoint
from tunegate.model.packing import FLOAT
from tunegate.model.storage.digest import content_of
from tunegate.model.storage.files import ModelFiles
from tunegate.pipeline.context import RunContext
from tunegate.pipeline.plan.evaluation_plan import LiveBaseline
from tunegate.pipeline.plan.placement import with_fallbacks
from tunegate.pipeline.plan.planning import Plan
from tunegate.pipeline.steps.unmerged import judge_unmerged, write_unmerged
from tunegate.stages.check.validation import files_judge
from tunegate.stages.evaluate.job import EvaluateJob, Evaluation, Role, row_key
from tunegate.stages.export.job import has_float_form
from tunegate.stages.serve.probes import answer_limit
from tunegate.store.evidence import AnswerCache
from tunegate.store.receipts import ADAPTER_FOLDER, Unmerged
from tunegate.store.runs import run_folder


@dataclass(frozen=True)
class Artifact:
    """The model that will be served, and what it was made from. No gate has judged it yet."""

    exported: Exported
    request: ExportRequest
    baseline: LiveBaseline
    unmerged: Unmerged | None = None


def export(run: RunContext, plan: Plan, trained: Trained | None) -> Artifact:
    host = run.backends.host
    with run.stage("export"):
        baseline = plan.baseline.for_weights(trained.digest if trained else None)
        request = ExportRequest(
            source=plan.model.source,
            inputs=plan.model.inputs,
            trained=trained,
            engine=plan.serving.engine,
            tuning=plan.rows.tuning,
            evaluation=_evaluation_job(run, plan, trained, baseline),
            live=baseline.files,
            reuse_export=run.reuse("export"),
            reuse_evaluation=run.reuse("evaluate"),
            disk_bytes=plan.workload.export_disk_bytes,
            needs_local_copy=bool(host and not host.traits.is_rented),
            quantize=run.pipeline.export.quantize,
            serving_instance=plan.serving.instance,
            live_adapter=_live_adapter(plan, baseline),
        )
        exported = plan.exporter.export(run.stored, request)
        run.record.export_changes = exported.changes
        run.record.artifact = exported.place
        note(*exported.changes)
        unmerged = write_unmerged(run, plan, plan.unmerged, trained) if plan.unmerged else None
    return Artifact(exported, request, baseline, unmerged)


@dataclass(frozen=True)
class Validated:
    """An artifact that has passed the serving suites."""

    artifact: Artifact


def validate(run: RunContext, plan: Plan, artifact: Artifact) -> Validated:
    with run.stage("validate"):
        asks_engine = plan.asks_engine and not artifact.unmerged
        judge = files_judge(artifact.exported.files, plan.serving, plan.gate, ask_engine=asks_engine)
        report = with_fallbacks(plan.placement.plans, judge)
        if artifact.unmerged:
            report += judge_unmerged(run, plan)
        run.enforce({"artifact": report})
        plan.exporter.keep_export(run.stored, artifact.request, artifact.exported)
    return Validated(artifact)


def _base(plan: Plan) -> ModelFiles | None:
    """Return the model that was tuned, if it is known and transformers can load it as it lies."""
    inputs = plan.model.inputs
    if plan.training:
        return inputs["model"]
    base = inputs.get("base")
    return base if base and "tokenizer_config.json" in base.sizes and has_float_form(read_checkpoint(base)) else None


def _live_adapter(plan: Plan, baseline: LiveBaseline) -> Path | None:
    """A merged or quantized model is served from other weights than the base's, so it is loaded as it is."""
    if not (plan.live and baseline.files and (base := _base(plan))):
        return None
    models = plan.live.evidence.models
    has_same_base = (models.get("base") or models.get("model")) == content_of(base)
    folder = run_folder(plan.pipeline.name, baseline.name) / ADAPTER_FOLDER
    is_float = read_checkpoint(baseline.files).packing.stored == FLOAT
    return folder if has_same_base and is_float and folder.is_dir() else None


def _names(run: RunContext, plan: Plan, job: EvaluateJob, baseline: LiveBaseline) -> dict[Role, object]:
    """Name each model of the evaluation for the cache. An export is named by the run that made it."""
    names: dict[Role, object] = {"tuned": run.record.run_id}
    if (job.rows or job.probes) and (base := _base(plan)):
        names["base"] = (content_of(base), job.chat_template)
    if baseline.files and job.rows_for("live"):
        names["live"] = baseline.name
    return names


def _evaluation_job(run: RunContext, plan: Plan, trained: Trained | None, baseline: LiveBaseline) -> EvaluateJob | None:
    """Describe the evaluation without the models' paths, which the compute that runs it fills in."""
    planned = plan.evaluation
    training = plan.training
    limit = run.pipeline.quality.max_new_tokens
    rows = planned.held_out.rows
    live = planned.live if baseline.files else None
    if not (rows or planned.cases or (live and live.rows)):
        return None
    tokens = max(planned.held_out.answer_tokens, live.answer_tokens if live else 0)
    template = (
        training.tuning.chat_template if training else plan.model.source.adapter and plan.rows.tokenizer.chat_template
    )
    case_tokens = answer_limit(Smoke(max_new_tokens=limit), plan.forecast, training.data.train if training else None)
    job = EvaluateJob(
        rows=rows,
        live_rows=live.rows if live else [],
        seen_by_live=planned.seen_by_live if live else [],
        system=planned.system,
        live_system=planned.live_system if live else planned.system,
        chat_template=template if isinstance(template, str) else None,
        max_length=training.evaluated_tokens if training else None,
        answer_tokens=tokens if limit == "auto" else limit,
        probes=trained.result.probes if trained else [],
        case_prompts=[case.messages for case in planned.cases],
        case_tools={number: case.expected.tools for number, case in enumerate(planned.cases) if case.expected.tools},
        is_quantized=bool(training and training.method == "qlora"),
        case_tokens=max(case_tokens, tokens) if limit == "auto" else limit,
    )
    cache = AnswerCache(run.pipeline.name, job)
    for role, name in _names(run, plan, job, baseline).items():
        if role != "tuned":
            known = {} if run.reuse("evaluate") == "never" else cache.read(name)
            job.known[role] = {key: known[key] for key in map(row_key, job.rows_for(role)) if key in known}
            if job.known[role]:
                note(f"the {role} model's answers to {len(job.known[role]):,} rows are known from an earlier run")
    return job


def remember_answers(run: RunContext, plan: Plan, job: EvaluateJob, baseline: LiveBaseline, done: Evaluation) -> None:
    cache = AnswerCache(run.pipeline.name, job)
    for role, name in _names(run, plan, job, baseline).items():
        cache.write(name, done.results[role])

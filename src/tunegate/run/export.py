"""The export stage."""

from dataclasses import dataclass, replace

from tunegate.backends.base.compute import Exported, ExportRequest, Trained
from tunegate.config.pipeline import Smoke
from tunegate.core.progress import note
from tunegate.evaluate.job import EvaluateJob
from tunegate.run.baseline import LiveBaseline, find_baseline
from tunegate.run.context import RunContext
from tunegate.run.planning import Plan
from tunegate.smoke.probes import answer_limit, case_probe


@dataclass(frozen=True)
class Artifact:
    """The model that will be served, and what it was made from. No gate has judged it yet."""

    exported: Exported
    request: ExportRequest
    baseline: LiveBaseline


def export(run: RunContext, plan: Plan, trained: Trained | None) -> Artifact:
    host = run.backends.host
    with run.stage("export"):
        baseline = find_baseline(host, trained)
        request = ExportRequest(
            source=plan.model.source,
            inputs=plan.model.inputs,
            trained=trained,
            engine=plan.serving.engine,
            tuning=plan.tuning,
            evaluation=_evaluation_job(plan, trained),
            live=baseline.files,
            reuse_export=run.reuse("export"),
            reuse_evaluation=run.reuse("evaluate"),
            disk_bytes=plan.workload.export_disk_bytes,
            needs_local_copy=bool(host and host.loads_from_disk),
        )
        exported = plan.exporter.export(run.stored, request)
        run.record.export_changes = exported.changes
        run.record.artifact = exported.place
        note(*exported.changes)
    return Artifact(exported, request, baseline)


def _evaluation_job(plan: Plan, trained: Trained | None) -> EvaluateJob | None:
    """Describe the evaluation without the models' paths, which the compute that runs it fills in."""
    if not (training := plan.training) or not trained:
        return None
    cases = plan.pipeline.quality.cases
    return EvaluateJob(
        rows=[replace(row, place="") for row in training.data.held_out.sample],
        chat_template=training.tuning.chat_template,
        max_length=training.sft["max_length"],
        probes=trained.result.probes,
        case_prompts=[list(case_probe(case, plan.pipeline.system).messages) for case in cases],
        case_tools={number: case.tools for number, case in enumerate(cases) if case.tools},
        is_quantized=training.method == "qlora",
        case_tokens=answer_limit(Smoke(), plan.forecast, training.data.train),
    )

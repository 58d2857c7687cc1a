"""Works out all that can be known before training, from the data and from the base model's small files and headers."""

import operator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tunegate.backends.compute import Compute, Workload
from tunegate.backends.host import Host, named_target
from tunegate.backends.keys import ReleaseInputs, training_key
from tunegate.config.pipeline import Pipeline, Serve
from tunegate.core.errors import Report, StageFailed
from tunegate.core.reuse import Key, digest_of
from tunegate.engines.catalog import load_engine
from tunegate.engines.families import family_of
from tunegate.engines.plan import ExportFormat, Hardware, ServingPlan
from tunegate.gate.judge import Gate
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.lora.adapter import as_merged
from tunegate.model.packing import FLOAT
from tunegate.pipeline.backend_choice import Backends, Spending
from tunegate.pipeline.plan.data_plan import (
    DataPlan,
    plan_data,
)
from tunegate.pipeline.plan.durations import STAGE_WORK, describe_durations, estimate_durations
from tunegate.pipeline.plan.engine_choice import Fit, candidate_engines, choose_fit
from tunegate.pipeline.plan.evaluation_plan import EvaluationPlan, LiveBaseline, find_baseline, plan_evaluation
from tunegate.pipeline.plan.placement import Placement, Placer, token_limit, with_fallbacks
from tunegate.pipeline.plan.predecessor import Predecessor, earlier_split, find_predecessor
from tunegate.pipeline.plan.starting_model import StartingModel, open_starting_model
from tunegate.pipeline.plan.training_plan import (
    TrainingPlan,
    choose_trainer,
    require_loadable,
    require_mergeable,
)
from tunegate.pipeline.plan.unmerged_plan import (
    RECOMMENDATION,
    UnmergedPlan,
    for_a_pipeline,
    plan_unmerged,
    would_serve_unmerged,
)
from tunegate.pipeline.suites import load_gate
from tunegate.stages.check.integrity import has_comparable_tensors
from tunegate.stages.check.subject import Subject
from tunegate.stages.check.validation import Validation
from tunegate.stages.data.measure import data_change
from tunegate.stages.evaluate.measure import measure_baseline
from tunegate.stages.export.job import has_float_form
from tunegate.stages.export.plan import Source, Tuning, forecast_export, plan_export
from tunegate.stages.export.repair.config_files import require_same_meaning
from tunegate.stages.export.write.hub_upload import check_repository
from tunegate.stages.serve.probes import SmokePlan, plan_smoke
from tunegate.stages.serve.served_scores import MOST_SECONDS
from tunegate.stages.train.halving import describe_sweep
from tunegate.store.evidence import Evidence
from tunegate.store.runs import stored_record

# A checkpoint of full training has 12 bytes for each parameter. Two are kept while a third is written.
CHECKPOINT_BYTES_PER_PARAMETER = 3 * 12


@dataclass(frozen=True)
class Plan:
    pipeline: Pipeline
    gate: Gate
    model: StartingModel
    rows: DataPlan
    evaluation: EvaluationPlan
    live: Predecessor | None
    baseline: LiveBaseline
    forecast: Checkpoint
    """The files and tensors that the export will have."""
    placement: Placement
    unmerged: UnmergedPlan | None
    asks_engine: bool
    release_notes: list[str]
    exporter: Compute
    workload: Workload
    spending: Spending
    reports: dict[str, Report]
    """The report of each of the plan's gates, by the gate's name."""

    @property
    def training(self) -> TrainingPlan | None:
        return self.rows.training

    @property
    def serving(self) -> ServingPlan:
        return self.placement.plans[0]

    @property
    def report(self) -> Report:
        return sum(self.reports.values(), Report())

    @property
    def release_inputs(self) -> ReleaseInputs:
        models = self.model.inputs
        training = self.training.inputs(models["model"]) if self.training else None
        judged = [self.rows.data.digest] if self.rows.data and not training else []
        if isinstance(self.pipeline.quality.cases, str):
            judged.append(digest_of([(c.messages, c.expected.model_dump(mode="json")) for c in self.evaluation.cases]))
        judged += self.evaluation.metric_sources
        judged += [digest_of(self.pipeline.train.sweep)] if self.pipeline.train.sweep else []
        return ReleaseInputs(self.pipeline, list(models.values()), training, self.serving, judged)

    @property
    def training_key(self) -> Key | None:
        training = self.release_inputs.training
        return training_key(training) if training else None

    @property
    def summary(self) -> list[str]:
        files = self.model.source.checkpoint.files
        commit = f" at {files.commit[:8]}" if files.commit else ""
        training = self.training.summary if self.training else []
        return [
            f"{files.label}{commit}, judged for {self.serving}",
            *training,
            *describe_sweep(len(self.rows.trials)),
            *self._data_change,
            *self.evaluation.summary,
            *describe_durations(self.workload.durations),
            *self.release_notes,
            *self.spending.summary,
        ]

    @property
    def _data_change(self) -> list[str]:
        if not (self.training and self.live and (earlier := self.live.evidence.profile)):
            return []
        data = self.training.data
        change = data_change(data.profile, earlier, self.live.run_id, data.corrections.rows)
        counts = f"{change.gained_rows:,} rows gained, {change.lost_rows:,} lost, {change.changed_answers:,} changed"
        return [f"against the live release's data: {counts}"]

    def to_dict(self) -> dict[str, Any]:
        data = self.training.data if self.training else None
        price = self.spending.price
        return {
            **self.report.to_dict(),
            "data": data and {"rows": data.source_rows, "trained_tokens": data.source_trained_tokens},
            "training": self.training and self.training.to_dict() | {"trials": len(self.rows.trials)},
            "quality": self.evaluation.to_dict(),
            "seconds": {STAGE_WORK[each.stage]: round(each.seconds) for each in self.workload.durations},
            "cost": price and {name: usd for name, usd in asdict(price).items() if usd is not None},
            "sizing": self.placement.sizing and self.placement.sizing.model_dump(mode="json"),
            "notes": self.release_notes,
        }


def make_plan(
    pipeline: Pipeline,
    pipeline_file: Path,
    backends: Backends | None = None,
    model: StartingModel | None = None,
    examples: Path | None = None,
) -> Plan:
    """Plan a run. A run passes the back ends and the model that it has opened, and a folder for the encoded rows."""
    backends = backends or Backends(pipeline)
    host = backends.host
    gate = load_gate(pipeline.gate, pipeline_file)
    trainer = choose_trainer(pipeline, pipeline_file, backends.trainer) if pipeline.trains else None
    target, hardware = _serving_target(pipeline, backends)
    model = model or open_starting_model(pipeline)
    if pipeline.trains:
        require_loadable(model.source.checkpoint)
    live = find_predecessor(pipeline, backends)
    earlier = earlier_split(pipeline, backends, live)

    rows = plan_data(pipeline, pipeline_file, model, trainer, live=live, earlier=earlier, examples=examples)
    data_reports = rows.reports(gate, live)
    serve = pipeline.serve or Serve()
    if unmerged := plan_unmerged(pipeline, model, rows, target):
        serve = serve.model_copy(update={"env": unmerged.variables(serve.env)})
    release = live.release if live else None
    live_plan = release.plan if release else None

    def fit(engine: str) -> Fit:
        forecast = _forecast(model.source, engine, rows.tuning, pipeline.export.quantize)
        validation = Validation(Subject(forecast, unmerged=unmerged.adapters if unmerged else []), gate)
        placer = Placer(forecast, validation, serve, host, engine, tools=_serves_tools(serve, rows.training))
        placement = placer.place(hardware, live_plan, backends.prices, pipeline.export.quantize)
        return Fit(engine, forecast, validation, placement)

    engines = candidate_engines(target, serve, host.engine if host else None, live_plan)
    engine, forecast, validation, placement = choose_fit(engines, fit)
    evidence = live.evidence if live else Evidence()
    evaluation = plan_evaluation(pipeline, pipeline_file, rows.data, cases=rows.cases, live=evidence, model=forecast)
    shipped = None if pipeline.trains else model.inputs
    baseline = find_baseline(live, evaluation, forecast, shipped, is_split=bool(rows.data and rows.data.fraction))

    asks_engine = _asks_engine(serve, engine, forecast, is_rented=backends.rents_instances)
    report = with_fallbacks(placement.plans, partial(validation.report, ask_engine=asks_engine))
    report = for_a_pipeline(report)
    if not report.errors:
        _require_causal(pipeline, model, backends)
        _require_exportable(model, forecast, rows, engine, is_evaluated=evaluation.has_work)

    workload = _workload(pipeline, model, forecast, rows.largest, is_evaluated=evaluation.has_work)
    exporter = backends.exporter(model.files, workload.model_bytes)
    holder = placement.plans[0].instance if evaluation.has_work else None
    demands = [*backends.trainer.demands("train"), *exporter.demands("export", holder=holder)]
    demands += placement.demands(host, serve)
    if host and not report.errors:
        host.check_change(release, placement.plans)
    durations = estimate_durations(
        rows, evaluation, forecast, demands, others=bool(rows.training) + bool(baseline.files)
    )
    workload = replace(workload, durations=durations)
    spending = backends.check_spending(demands, workload, gate)

    reports = {"base-model": report, **data_reports, **spending.reports}
    is_blocked = any(report.errors for report in reports.values())
    if baseline.obstacle and not is_blocked and not _trains_alike(pipeline, model, rows.trials, baseline):
        reports["baseline"] = gate.judge_tables(measure_baseline(baseline.compared))
    if rows.largest and not is_blocked and not _needs_no_local_gpus(rows.trials, model, backends):
        rows.largest.require_local_gpus()
    notes = [*placement.notes, *(host.notes(placement.plans[0]) if host else [])]
    gains = host and not unmerged and host.gains_by_adapters(placement.plans[0])
    if gains and would_serve_unmerged(model, rows, forecast, placement.plans[0]):
        notes.append(RECOMMENDATION)
    if host and host.engine.follows_plan and evaluation.held_out.metrics:
        rows_asked = f"the {len(evaluation.held_out.rows):,} held-out rows"
        notes.append(f"the candidate answers {rows_asked} as served, for at most {MOST_SECONDS // 60} minutes")
    return Plan(
        pipeline=pipeline,
        gate=gate,
        model=model,
        rows=rows,
        evaluation=evaluation,
        live=live,
        baseline=baseline,
        forecast=forecast,
        placement=placement,
        unmerged=unmerged,
        asks_engine=asks_engine,
        release_notes=notes,
        exporter=exporter,
        workload=workload,
        spending=spending,
        reports=reports,
    )


def _serving_target(pipeline: Pipeline, backends: Backends) -> tuple[str, Hardware]:
    """Return the engine and the hardware to judge for, once the host and the Hub are known to take a release."""
    # A pipeline that serves nothing is still judged for an engine.
    serve = pipeline.serve or Serve()
    target = backends.host.engine.target(serve) if backends.host else named_target(serve)
    if backends.host:
        backends.host.check()
    if pipeline.publish.hub:
        check_repository(pipeline.publish.hub, private=pipeline.publish.private)
    return target


def _serves_tools(serve: Serve, training: TrainingPlan | None) -> bool:
    has_tools = bool(training and training.data.has_tool_calls) or any(case.tools for case in serve.smoke.cases)
    return has_tools if serve.tools == "auto" else serve.tools


def _asks_engine(serve: Serve, engine: str, forecast: Checkpoint, *, is_rented: bool) -> bool:
    if serve.ask_engine != "auto":
        return serve.ask_engine
    return family_of(engine).traits.can_be_asked and (is_rented or not has_comparable_tensors(forecast))


def _require_causal(pipeline: Pipeline, model: StartingModel, backends: Backends) -> None:
    base = model.source.checkpoint
    if (pipeline.trains or (backends.host and backends.host.engine.needs_causal_model)) and not base.is_causal:
        message = f"Training and local serving take transformers' causal models, and {base.model_type} is not one."
        remedy = (
            "Choose a model such as a llama, mistral or qwen2, or ship this one with serve.backend: vllm or sagemaker."
        )
        raise StageFailed.of("model.type", model.files.label, message, remedy)


def _require_exportable(
    model: StartingModel, forecast: Checkpoint, rows: DataPlan, engine: str, *, is_evaluated: bool
) -> None:
    """Refuse a model that its export job could not merge or evaluate."""
    if not rows.training and is_evaluated and not has_float_form(forecast):
        message = "Evaluation loads the model with transformers, as a causal model in floats, and this is not one."
        remedy = "Remove data and quality.cases, and test its endpoint with serve.smoke.cases or `tunegate compare`."
        raise StageFailed.of("model.type", model.files.label, message, remedy)
    for fit in rows.fits:
        require_mergeable(model.source.checkpoint, fit, load_engine(engine))


def _training_keys(trials: list[TrainingPlan], model: StartingModel) -> list[str]:
    return [key for trial in trials for key in training_key(trial.inputs(model.inputs["model"])).accepted]


def _needs_no_local_gpus(trials: list[TrainingPlan], model: StartingModel, backends: Backends) -> bool:
    """Say whether the GPUs go unused: training is elsewhere, or an earlier run has done it."""
    if trials[0].machine.is_rented or trials[0].hardware.device != "cuda":
        return True
    keys = _training_keys(trials, model)
    records = [run.record for run in backends.store.runs(mentioning=keys)]
    tried = [trial.options for record in records for trial in record.trials]
    is_done = any((result := record.results.get("train")) and result.key in keys for record in records)
    return is_done and all(trial.swept in tried for trial in trials if trial.swept)


def _trains_alike(pipeline: Pipeline, model: StartingModel, trials: list[TrainingPlan], live: LiveBaseline) -> bool:
    """Say whether the live model's own weights may be reused, which would leave nothing to compare."""
    record = stored_record(pipeline.name, live.name) if live.same_weights else None
    return bool(record and record.training_key in _training_keys(trials, model))


def _forecast(source: Source, engine_name: str, tuning: Tuning | None, quantize: ExportFormat | None) -> Checkpoint:
    base = source.checkpoint
    adapter = source.adapter
    engine = load_engine(engine_name)
    if adapter:
        plan_export(base, engine, adapter, compare=operator.is_)  # This raises if the adapter cannot be merged.
    merged = as_merged(base, adapter) if adapter else base
    forecast = forecast_export(merged, engine, tuning, adapter, quantize)
    require_same_meaning(merged, forecast.config)
    return forecast


def _workload(
    pipeline: Pipeline, model: StartingModel, forecast: Checkpoint, training: TrainingPlan | None, *, is_evaluated: bool
) -> Workload:
    base = model.source.checkpoint
    base_bytes, model_bytes = (
        sum(part.files.sizes.get(name, 0) for name in part.weight_files) for part in (base, forecast)
    )
    if (pipeline.trains or is_evaluated) and base.packing.stored != FLOAT:  # Training and evaluation load a float copy.
        base_bytes += model_bytes
    trained_bytes = checkpoint_bytes = 0
    if pipeline.trains and pipeline.train.method == "full":
        trained_bytes = model_bytes
        # Each node writes only its share, but a job that resumes gets all the checkpoints on every node.
        checkpoint_bytes = CHECKPOINT_BYTES_PER_PARAMETER * sum(base.parameter_counts)
    return Workload(
        models=[model.files, base.files],
        model_bytes=model_bytes,
        evaluated_bytes=2 * sum(base.parameter_counts) if pipeline.export.quantize else model_bytes,
        training_disk_bytes=base_bytes + trained_bytes + checkpoint_bytes,
        export_disk_bytes=base_bytes + trained_bytes + model_bytes,
        training_memory=training.memory if training else None,
        ranks=training.hardware.ranks if training else 0,
        is_evaluated=is_evaluated,
    )


def plan_smoke_test(host: Host[Any], plan: Plan) -> SmokePlan:
    """Choose the requests of the smoke test."""
    settings = plan.pipeline.serve
    training = plan.training
    assert settings is not None, "only a pipeline that serves has a host"
    questions = [question for question, _ in training.probes] if training else []
    trained_rows = training.data.train if training else None
    total_tokens = token_limit(host.engine, plan.serving, plan.forecast)
    rows = [*training.data.held_out.sample, *(row.row for row in training.data.train.first)] if training else []
    tool_rows = [row for row in rows if row.tool_question] if plan.serving.tools else None
    system = plan.pipeline.system
    smoke = plan_smoke(
        settings.smoke,
        plan.forecast,
        plan.rows.tokenizer,
        questions,
        trained_rows,
        total_tokens=total_tokens,
        system=system,
        tool_rows=tool_rows,
    )
    # A plain prompt has no calls to parse.
    takes_chats = "messages" in host.engine.request_body(plan.serving, smoke, smoke.probes[0])
    return replace(smoke, parses_calls=takes_chats)

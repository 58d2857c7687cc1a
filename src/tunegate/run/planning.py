"""Works out all that can be known before training, from the data and from the base model's small files and headers."""

import operator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tunegate.artifact.adapter import as_merged
from tunegate.artifact.checkpoint import Checkpoint
from tunegate.artifact.files import ModelFiles
from tunegate.artifact.local_copy import open_model
from tunegate.artifact.packing import FLOAT
from tunegate.backends.base.compute import Compute
from tunegate.backends.base.host import named_target
from tunegate.backends.base.keys import ReleaseInputs, training_key
from tunegate.backends.base.spending import Workload
from tunegate.config.pipeline import Pipeline, Serve
from tunegate.config.problems import Problem, raise_problems
from tunegate.core.errors import StageFailed
from tunegate.core.findings import Report
from tunegate.data.calls import schemas_of
from tunegate.data.encode import load_tokenizer, render
from tunegate.engines.candidates import with_shards
from tunegate.engines.catalog import load_engine
from tunegate.engines.families import family_of
from tunegate.engines.instances import Hardware as ServingHardware
from tunegate.engines.launch import resolve_plan
from tunegate.engines.plan import ServingPlan
from tunegate.engines.tools import with_tools
from tunegate.engines.variables import read_variables
from tunegate.export.meaning import require_same_meaning
from tunegate.export.plan import Tuning, forecast_export, plan_export
from tunegate.export.source import Source
from tunegate.facts.integrity import has_comparable_tensors
from tunegate.facts.subject import Subject
from tunegate.gate.judge import Gate
from tunegate.gate.loading import load_gate
from tunegate.gate.validation import Validation
from tunegate.run.backends import Backends, Spending
from tunegate.run.starting_model import StartingModel, open_starting_model
from tunegate.run.trainability import require_loadable, require_mergeable
from tunegate.run.training_plan import TrainingPlan, plan_training
from tunegate.smoke.probes import GREETING, case_probe
from tunegate.store.reuse import Key
from tunegate.train.settings import choose_hardware, hardware_problems

# A checkpoint of full training has 12 bytes for each parameter. Two are kept while a third is written.
CHECKPOINT_BYTES_PER_PARAMETER = 3 * 12


@dataclass(frozen=True)
class Plan:
    pipeline: Pipeline
    gate: Gate
    model: StartingModel
    tokenizer: Any
    training: TrainingPlan | None
    forecast: Checkpoint
    """The files and tensors that the export will have."""
    serving: ServingPlan
    asks_engine: bool
    release_notes: list[str]
    exporter: Compute
    workload: Workload
    spending: Spending
    reports: dict[str, Report]
    """The report of each of the plan's gates, by the gate's name."""

    @property
    def report(self) -> Report:
        return sum(self.reports.values(), Report())

    @property
    def tuning(self) -> Tuning | None:
        return self.training.tuning if self.training else None

    @property
    def release_inputs(self) -> ReleaseInputs:
        models = self.model.inputs
        training = self.training.inputs(models["model"]) if self.training else None
        return ReleaseInputs(self.pipeline, list(models.values()), training, self.serving)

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
            *self.release_notes,
            *self.spending.summary,
        ]

    def to_dict(self) -> dict[str, Any]:
        data, price = self.training.data if self.training else None, self.spending.price
        return {
            **self.report.to_dict(),
            "data": data and {"rows": data.source_rows, "trained_tokens": data.source_trained_tokens},
            "training": self.training and self.training.to_dict(),
            "cost": price and asdict(price),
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
    gate, host = load_gate(pipeline.gate, pipeline_file), backends.host
    machine = backends.trainer.machine() if pipeline.data else None
    hardware = choose_hardware(pipeline.train, machine) if machine else None
    raise_problems(pipeline_file, list(hardware_problems(pipeline.train, hardware)) if hardware else [])
    # A pipeline that serves nothing is still judged for the default engine.
    serve = pipeline.serve or Serve()
    engine, gpus = host.target(serve) if host else named_target(serve)
    if host:
        host.check()
    model = model or open_starting_model(pipeline)
    base = model.source.checkpoint
    if pipeline.data:
        require_loadable(base)

    reports: dict[str, Report] = {}
    training, tokenizer = None, None
    try:
        tokenizer = _load_tokenizer(pipeline, model)
    except StageFailed as error:
        reports["tokenizer"] = error.report
    else:
        _check_cases(pipeline, tokenizer, pipeline_file)
        if machine and hardware:
            training = plan_training(pipeline, base, tokenizer, machine, hardware, examples)
            reports["data"] = gate.judge(training.facts)

    tuning = training.tuning if training else Tuning() if pipeline.data else None
    forecast = _forecast(model.source, engine, tuning)
    validation = Validation(Subject(forecast), gate)
    has_tools = bool(training and training.data.has_tool_calls) or any(case.tools for case in serve.smoke.cases)
    tools = has_tools if serve.tools == "auto" else serve.tools
    serving = _serving_plan(validation, forecast, serve, engine, gpus, tools=tools)
    serving = host.launch_plan(serving, chat=bool(forecast.chat_template)) if host else serving
    is_worth_asking = backends.rents_instances or not has_comparable_tensors(forecast)
    asks = family_of(engine).traits.can_be_asked and is_worth_asking if serve.ask_engine == "auto" else serve.ask_engine
    report = validation.report(serving, ask_engine=asks)
    if (pipeline.data or (host and host.serves_with_transformers)) and not base.is_causal and not report.errors:
        message = f"Training and local serving take transformers' causal models, and {base.model_type} is not one."
        remedy = (
            "Choose a model such as a llama, mistral or qwen2, or ship this one with serve.backend: vllm or sagemaker."
        )
        raise StageFailed.of("model.type", model.files.label, message, remedy)

    if training and training.fit.shapes and not report.errors:
        require_mergeable(base, training.fit, load_engine(engine))

    workload = _workload(pipeline, model, forecast, training)
    exporter = backends.exporter(model.files, workload.model_bytes)
    demands = [*backends.trainer.demands("train"), *exporter.demands("export"), *(host.demands() if host else [])]
    spending = backends.check_spending(demands, workload, gate)
    reports = {"base-model": report, **reports, **spending.reports}
    notes = host.notes(serving) if host else []
    return Plan(
        pipeline,
        gate,
        model,
        tokenizer,
        training,
        forecast,
        serving,
        asks,
        notes,
        exporter,
        workload,
        spending,
        reports,
    )


def _forecast(source: Source, engine_name: str, tuning: Tuning | None) -> Checkpoint:
    base, adapter, engine = source.checkpoint, source.adapter, load_engine(engine_name)
    if adapter:
        plan_export(base, engine, adapter, compare=operator.is_)  # This raises if the adapter cannot be merged.
    merged = as_merged(base, adapter) if adapter else base
    forecast = forecast_export(merged, engine, tuning, adapter)
    require_same_meaning(merged, forecast.config)
    return forecast


def _serving_plan(
    validation: Validation, forecast: Checkpoint, serve: Serve, engine: str, hardware: ServingHardware, *, tools: bool
) -> ServingPlan:
    shards = None if serve.shards == "auto" else serve.shards
    serving = resolve_plan(forecast, engine, hardware, shards, serve.quantize, serve.env)
    serving = with_tools(serving, forecast) if tools else serving
    if shards is None and "shards" not in read_variables(load_engine(engine), serve.env).settings:
        serving = validation.best_shards(serving)
    return with_shards(serving, serving.shards)


def _workload(
    pipeline: Pipeline, model: StartingModel, forecast: Checkpoint, training: TrainingPlan | None
) -> Workload:
    base = model.source.checkpoint
    base_bytes, model_bytes = (
        sum(part.files.sizes.get(name, 0) for name in part.weight_files) for part in (base, forecast)
    )
    if pipeline.data and base.packing.stored != FLOAT:  # Training and evaluation load a float copy.
        base_bytes += model_bytes
    trained_bytes = checkpoint_bytes = 0
    if pipeline.data and pipeline.train.method == "full":
        trained_bytes = model_bytes
        checkpoint_bytes = CHECKPOINT_BYTES_PER_PARAMETER * sum(base.parameter_counts) // pipeline.train.nodes
    return Workload(
        models=[model.files, base.files],
        model_bytes=model_bytes,
        training_disk_bytes=base_bytes + trained_bytes + checkpoint_bytes,
        export_disk_bytes=base_bytes + trained_bytes + model_bytes,
        training_memory=training.memory if training else None,
        ranks=training.hardware.ranks if training else 0,
    )


def _load_tokenizer(pipeline: Pipeline, model: StartingModel) -> Any:
    template = pipeline.data.chat_template if pipeline.data else None
    folder = _tokenizer_folder(model.files, model.source.checkpoint.files)
    return load_tokenizer(folder, model.files.label, template.read_text("utf-8-sig") if template else None)


def _tokenizer_folder(own: ModelFiles, base: ModelFiles) -> Path:
    if "tokenizer_config.json" in own.sizes or own.label == base.label:
        return own.folder
    return base.local_folder or open_model(base.label, None, loaded=False).folder


def _check_cases(pipeline: Pipeline, tokenizer: Any, pipeline_file: Path) -> None:
    problems = []
    lists = {"serve.smoke": pipeline.serve.smoke.cases if pipeline.serve else [], "quality": pipeline.quality.cases}
    for section, cases in (lists | {"data.system": [GREETING] if pipeline.system else []}).items():
        for number, case in enumerate(cases):
            place = f"{section}.cases[{number}]" if section in lists else section
            messages = case_probe(case, pipeline.system).messages
            try:
                text = render(messages, tokenizer, prompting=True, tools=case.tools) if tokenizer.chat_template else ""
            except ValueError as error:
                remedy = "If the template takes no system message, move that text into the prompt."
                problems.append(Problem(place, f"It cannot be sent: {error}.", remedy))
                continue
            # The engine's own rules judge the tools of a smoke case, as TGI needs no template for them.
            if section == "quality" and not all(name in text for name in schemas_of(case.tools)):
                problems.append(Problem(place, "The chat template drops its tools.", "Use one that renders tools."))
    raise_problems(pipeline_file, problems)

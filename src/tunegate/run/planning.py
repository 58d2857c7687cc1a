"""All that can be known before training, from the data and from the base model's small files and headers."""

import operator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tunegate.artifact.adapter import as_merged
from tunegate.artifact.checkpoint import Checkpoint, read_checkpoint
from tunegate.artifact.files import ADAPTER_CONFIG, ModelFiles
from tunegate.artifact.local_copy import open_model
from tunegate.artifact.sources import open_source
from tunegate.backends.local.release import check_port
from tunegate.backends.sagemaker.account import Account, open_account
from tunegate.backends.sagemaker.images import training_image, with_image, with_variables
from tunegate.backends.sagemaker.needs import Needs, sagemaker_needs
from tunegate.backends.sagemaker.preflight import Price, measure_aws
from tunegate.config.pipeline import Pipeline, Serve
from tunegate.config.problems import Problem, raise_problems
from tunegate.core.errors import StageFailed, TransientFailure
from tunegate.core.findings import Report
from tunegate.data.encode import load_tokenizer, render
from tunegate.engines.candidates import with_shards
from tunegate.engines.catalog import load_engine
from tunegate.engines.instances import GIB, instances
from tunegate.engines.instances import Hardware as ServingHardware
from tunegate.engines.launch import resolve_plan
from tunegate.engines.plan import ServingPlan
from tunegate.engines.variables import read_variables
from tunegate.export.plan import Tuning, forecast_export, plan_export
from tunegate.export.source import Source, gather
from tunegate.facts.subject import Subject
from tunegate.gate.judge import Gate
from tunegate.gate.loading import load_gate
from tunegate.gate.validation import Validation
from tunegate.run.training_plan import TrainingPlan, plan_training
from tunegate.smoke.probes import case_probe
from tunegate.train.settings import choose_hardware, hardware_problems


@dataclass(frozen=True)
class Plan:
    pipeline: Pipeline
    gate: Gate
    serving: ServingPlan
    files: ModelFiles
    """As `model` names them."""
    source: Source
    tokenizer: Any
    forecast: Checkpoint
    """What the export will hold."""
    training: TrainingPlan | None
    reports: dict[str, Report]
    """By the name of the gate."""
    needs: Needs
    price: Price | None

    @property
    def report(self) -> Report:
        return sum(self.reports.values(), Report())

    @property
    def tuning(self) -> Tuning | None:
        return self.training.tuning if self.training else None

    @property
    def inputs(self) -> dict[str, ModelFiles]:
        """`model`, and its base if it is an adapter."""
        if not self.source.adapter:
            return {"model": self.files}
        base = self.source.checkpoint.files  # which has the adapter's tokenizer mixed in
        return {"model": self.files, "base": base if base.source == "hub" else open_source(base.label)}

    @property
    def summary(self) -> list[str]:
        files = self.source.checkpoint.files
        commit = f" at {files.commit[:8]}" if files.commit else ""
        lines = [f"{files.label}{commit}, judged for {self.serving}"]
        if training := self.training:
            lines += training.summary
            if self.pipeline.trains_on_sagemaker or training.hardware.device == "cuda":
                lines.append(
                    f"training needs an estimated {training.memory.required_bytes / GIB:.1f} GiB for each rank"
                )
        for demand in self.needs.demands:
            limit = f", for at most {demand.hours:g} hours" if demand.hours else ""
            lines.append(f"{demand.stage} on SageMaker: {demand.count} x {demand.instance}{limit}")
        if (price := self.price) and self.needs.demands:
            live = f", and the live endpoint {price.live_usd_per_hour:,.2f} USD an hour" * bool(price.live_usd_per_hour)
            lines.append(f"the run's instances cost at most {price.most_usd:,.2f} USD{live}")
        return lines

    def to_dict(self) -> dict[str, Any]:
        data = self.training.data if self.training else None
        return {
            **self.report.to_dict(),
            "data": data and {"rows": data.source_rows, "trained_tokens": data.source_trained_tokens},
            "training": self.training and self.training.to_dict(),
            "cost": self.price and asdict(self.price),
        }


def make_plan(pipeline: Pipeline, source: Path, examples: Path | None = None, account: Account | None = None) -> Plan:
    """`examples` is a folder for the encoded rows. `account` is opened here unless the caller has it."""
    gate = load_gate(pipeline.gate, source)
    hardware = choose_hardware(pipeline.train) if pipeline.data else None
    raise_problems(source, list(hardware_problems(pipeline.train, hardware)) if hardware else [])
    if pipeline.serve and not pipeline.serves_on_sagemaker:
        check_port(pipeline.name, pipeline.serve.port)
    account, other_reports = (account, {}) if account else _open_account(pipeline)

    files = open_model(pipeline.model, pipeline.revision, loaded=pipeline.data is not None)
    if ADAPTER_CONFIG in files.sizes and pipeline.data:
        # transformers would load the adapter in place of the model beside it.
        remedy = "Name a folder that holds a whole model and no adapter, such as the adapter's base."
        raise StageFailed.of("model.adapter", files.label, "This folder holds a PEFT adapter.", remedy)
    # The trainer takes its base as it lies. Without one, export takes whatever it can mend.
    start = Source(read_checkpoint(files)) if pipeline.data else gather(files)
    base = start.checkpoint
    # A pipeline that serves nothing is still judged for the default engine.
    serve = pipeline.serve or Serve()

    training, tokenizer, template = None, None, pipeline.data and pipeline.data.chat_template
    try:
        tokenizer = load_tokenizer(
            _tokenizer_folder(files, base.files), files.label, template.read_text("utf-8-sig") if template else None
        )
    except StageFailed as error:
        other_reports["tokenizer"] = error.report
    else:
        _check_cases(pipeline, tokenizer, source)
        if pipeline.data and hardware:
            training = plan_training(pipeline, base, tokenizer, hardware, examples)
            other_reports["data"] = gate.judge(training.facts)

    engine = load_engine(serve.engine)
    if start.adapter:
        plan_export(base, engine, start.adapter, compare=operator.is_)  # for its refusals
    merged = as_merged(base, start.adapter) if start.adapter else base
    tuning = training.tuning if training else Tuning() if pipeline.data else None
    forecast = forecast_export(merged, engine, tuning, start.adapter)
    serving, report = _judge_serving(forecast, serve, gate, (account and account.aws.region) or pipeline.aws.region)
    is_loaded = pipeline.data or (pipeline.serve and not pipeline.serves_on_sagemaker)
    if is_loaded and not base.is_causal and not report.errors:
        message = f"Training and local serving take transformers' causal models, and {base.model_type} is not one."
        remedy = "Choose a model such as a llama, mistral or qwen2, or ship this one with serve.backend: sagemaker."
        raise StageFailed.of("model.type", files.label, message, remedy)

    needs, price = sagemaker_needs(pipeline, files, base, forecast), None
    if needs.demands or pipeline.uses_aws:
        if account:
            for demand in (demand for demand in needs.demands if demand.kind == "job" and not pipeline.train.image):
                training_image(account.aws.region, demand.instance)  # for its refusal
        memory = training.memory if training and pipeline.trains_on_sagemaker else None
        facts, price = measure_aws(
            account, pipeline, needs, [files, base.files], memory, hardware.ranks if hardware else 0
        )
        other_reports["aws"] = other_reports.get("aws", Report()) + gate.judge(facts)
    reports = {"base-model": report, **other_reports}
    return Plan(pipeline, gate, serving, files, start, tokenizer, forecast, training, reports, needs, price)


def _open_account(pipeline: Pipeline) -> tuple[Account | None, dict[str, Report]]:
    """Without one, the model and the data are still judged."""
    if not pipeline.uses_aws:
        return None, {}
    try:
        return open_account(pipeline.name, pipeline.aws), {}
    except TransientFailure:
        raise
    except StageFailed as error:
        return None, {"aws": error.report}


def _tokenizer_folder(own: ModelFiles, base: ModelFiles) -> Path:
    if "tokenizer_config.json" in own.sizes or own.label == base.label:
        return own.folder
    return base.local_folder or open_model(base.label, None, loaded=False).folder


def _judge_serving(forecast: Checkpoint, serve: Serve, gate: Gate, region: str | None) -> tuple[ServingPlan, Report]:
    validation = Validation(Subject(forecast), gate)
    hardware = instances()[serve.instance] if serve.instance else ServingHardware()
    shards = None if serve.shards == "auto" else serve.shards
    serving = resolve_plan(forecast, serve.engine, hardware, shards, serve.quantize, serve.env)
    if shards is None and "shards" not in read_variables(load_engine(serve.engine), serve.env).settings:
        serving = validation.best_shards(serving)
    serving = with_shards(serving, serving.shards)
    if serve.backend == "sagemaker":
        serving = with_image(with_variables(serving, chat=bool(forecast.chat_template)), region, serve.image)
    return serving, validation.report(serving)


def _check_cases(pipeline: Pipeline, tokenizer: Any, source: Path) -> None:
    problems = []
    lists = {"serve.smoke": pipeline.serve.smoke.cases if pipeline.serve else [], "quality": pipeline.quality.cases}
    for section, cases in lists.items() if tokenizer.chat_template else ():
        for number, case in enumerate(cases):
            try:
                render(case_probe(case).messages, tokenizer, prompting=True)
            except ValueError as error:
                remedy = "If the template takes no system message, move that text into the prompt."
                problems.append(Problem(f"{section}.cases[{number}]", f"It cannot be sent: {error}.", remedy))
    raise_problems(source, problems)

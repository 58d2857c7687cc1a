"""The part of a plan that reads the rows and the cases with the model's tokenizer, and has the data gate judge them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunegate.config.pipeline import Pipeline
from tunegate.config.problems import Problem, raise_problems
from tunegate.core.errors import Report, StageFailed
from tunegate.core.privacy import quote
from tunegate.core.system.bounded import LimitExceeded, bounded_map
from tunegate.gate.judge import Gate
from tunegate.model.storage.files import ModelFiles
from tunegate.model.storage.sources import open_model
from tunegate.pipeline.plan.predecessor import Predecessor
from tunegate.pipeline.plan.starting_model import StartingModel
from tunegate.pipeline.plan.training_plan import Trainer, TrainingPlan, plan_training
from tunegate.stages.data.cases import Case, listed_case, read_cases
from tunegate.stages.data.encode.chat_texts import render
from tunegate.stages.data.encode.token_ids import load_tokenizer, template_stopped
from tunegate.stages.data.measure import measure_data
from tunegate.stages.data.prepare import Encoding, PreparedData, prepare_data
from tunegate.stages.data.profile import EarlierSplit
from tunegate.stages.data.tables import Situation
from tunegate.stages.data.tool_calls import schemas_of
from tunegate.stages.export.plan import Tuning
from tunegate.stages.serve.probes import GREETING
from tunegate.stages.train.lora import AdapterFit

LISTED_PROBLEMS = 20


@dataclass(frozen=True)
class DataPlan:
    tokenizer: Any
    data: PreparedData | None
    trials: list[TrainingPlan]
    """Each trial of the sweep, or the one training, or none."""
    cases: list[Case]
    earlier_split: EarlierSplit
    tuning: Tuning | None
    situation: Situation
    tokenizer_failure: Report | None

    @property
    def training(self) -> TrainingPlan | None:
        """Return the first trial, which stands for all in whatever does not follow from their options."""
        return next(iter(self.trials), None)

    @property
    def largest(self) -> TrainingPlan | None:
        return max(self.trials, key=lambda trial: trial.memory.required_bytes, default=None)

    @property
    def fits(self) -> list[AdapterFit]:
        """List the different adapters that training may come to."""
        return list({repr(trial.lora): trial.fit for trial in self.trials if trial.fit.shapes}.values())

    def reports(self, gate: Gate, live: Predecessor | None) -> dict[str, Report]:
        if self.tokenizer_failure:
            return {"tokenizer": self.tokenizer_failure}
        if not self.data:
            return {}
        earlier = (live.run_id, live.evidence.profile) if live and self.training else None
        frozen_stop_rows = self.training.frozen_stop_rows if self.training else ()
        return {"data": gate.judge(measure_data(self.data, frozen_stop_rows, earlier, self.situation))}


def plan_data(
    pipeline: Pipeline,
    pipeline_file: Path,
    model: StartingModel,
    trainer: Trainer | None,
    *,
    live: Predecessor | None,
    earlier: EarlierSplit,
    examples: Path | None,
) -> DataPlan:
    """Read the cases and the rows. A tokenizer that fails is reported with the other gates, which may know why."""
    cases = read_cases(pipeline.quality.cases, pipeline.data)
    tokenizer = failure = training = data = None
    trials = []
    try:
        tokenizer = _load_tokenizer(pipeline, model)
    except StageFailed as error:
        failure = error.report
    else:
        _check_cases(pipeline, cases, tokenizer, pipeline_file)
        if trainer:
            trials = plan_training(pipeline, model, tokenizer, trainer, folder=examples, live=live, earlier=earlier)
            training = trials[0]
            data = training.data
        elif pipeline.data:
            positions = model.source.checkpoint.geometry.positions or None
            encoding = Encoding(tokenizer, None, [], positions, objective="none")
            data = prepare_data(pipeline.data, encoding, pipeline.quality.max_rows)
    tuning = training.tuning if training else None
    if not training and (pipeline.trains or pipeline.system):
        tuning = Tuning(system=pipeline.system, trains=pipeline.trains)
    return DataPlan(
        tokenizer=tokenizer,
        data=data,
        trials=trials,
        cases=cases,
        earlier_split=earlier,
        tuning=tuning,
        situation=_situation(pipeline, training),
        tokenizer_failure=failure,
    )


def _situation(pipeline: Pipeline, training: TrainingPlan | None) -> Situation:
    regression = pipeline.quality.regression
    is_approved = regression == "block" and pipeline.serve and pipeline.serve.approval
    return Situation(
        objective=training.objective if training else "none",
        starts_from="adapter" if training and training.continuation.lineage else "base",
        regression="approval" if is_approved else regression,
    )


def _load_tokenizer(pipeline: Pipeline, model: StartingModel) -> Any:
    template = pipeline.data.chat_template if pipeline.data else None
    folder = _tokenizer_folder(model.files, model.source.checkpoint.files)
    return load_tokenizer(folder, model.files.label, template.read_text("utf-8-sig") if template else None)


def _tokenizer_folder(own: ModelFiles, base: ModelFiles) -> Path:
    if "tokenizer_config.json" in own.sizes or own.label == base.label:
        return own.folder
    return base.local_folder or open_model(base.label, None, loaded=False).folder


def _check_cases(pipeline: Pipeline, judged: Sequence[Case], tokenizer: Any, pipeline_file: Path) -> None:
    smoke = enumerate(pipeline.serve.smoke.cases if pipeline.serve else [])
    others = [listed_case(f"serve.smoke.cases[{number}]", case, pipeline.system) for number, case in smoke]
    others += [listed_case("data.system", GREETING, pipeline.system)] if pipeline.system else []
    cases = [*judged, *others]
    problems = []

    def prompt_of(given: Case) -> str | ValueError:
        _, messages, case = given
        try:
            return render(messages, tokenizer, prompting=True, tools=case.tools) if tokenizer.chat_template else ""
        except ValueError as error:
            return error

    try:
        texts = bounded_map(prompt_of, cases)
    except LimitExceeded as error:
        raise template_stopped(cases[error.position][0], error) from None
    for number, ((place, _, case), text) in enumerate(zip(cases, texts, strict=True)):
        if isinstance(text, ValueError):
            remedy = "If the template takes no system message, move that text into the prompt."
            problems.append(Problem(place, quote("It cannot be sent: ", text, "."), remedy))
            continue
        # The engine's own rules judge the tools of a smoke case, as TGI needs no template for them.
        if number < len(judged) and not all(name in text for name in schemas_of(case.tools)):
            problems.append(Problem(place, "The chat template drops its tools.", "Use one that renders tools."))
    raise_problems(pipeline_file, problems[:LISTED_PROBLEMS])

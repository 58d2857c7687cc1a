"""Judges whether a model will serve. `check`, the pipeline's plan and its gate on the export all use this."""

import itertools
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tunegate.core.errors import Alternative, LaunchSettings, MemoryEstimate, Report
from tunegate.engines.answer import NOT_ASKED, Answer
from tunegate.engines.catalog import MODEL_FOLDER
from tunegate.engines.families import family_of
from tunegate.engines.loading.loaders import Unmerged
from tunegate.engines.plan import ServingPlan
from tunegate.engines.prediction import ask_real_engine, predict_loading, predict_memory, read_setup, with_loaded_values
from tunegate.engines.settings.variables import Setup, with_hidden_secrets
from tunegate.gate.facts import Facts, NotChecked
from tunegate.gate.judge import Gate, KnownErrors
from tunegate.model.checkpoint import read_checkpoint
from tunegate.model.lora.adapter import Adapter
from tunegate.model.storage.files import ModelFiles
from tunegate.stages.check.alternatives import Candidate, find_alternatives, nearby_settings, with_shards
from tunegate.stages.check.hygiene import measure_hygiene
from tunegate.stages.check.integrity import measure_integrity
from tunegate.stages.check.memory import measure_memory
from tunegate.stages.check.named_files import served_adapters
from tunegate.stages.check.shards import measure_shards
from tunegate.stages.check.subject import Subject, engine_context
from tunegate.stages.check.tables import SERVING_SCHEMAS, MemoryBudget

SERVING_SUITES = tuple(SERVING_SCHEMAS)
MAX_ALTERNATIVES = 5

Forecast = Callable[[str], Subject]
"""Given the name of an engine, such a function returns the model as an export for that engine would write it."""


class Validation:
    """Judges one model under any number of serving plans, without measuring or judging the same thing twice."""

    def __init__(self, subject: Subject, gate: Gate, forecast: Forecast | None = None) -> None:
        self._subject = subject
        self._gate = gate
        self._forecast = forecast
        self._forecasts: dict[str, Subject] = {}
        self._file_facts: dict[object, Facts] = {}
        self._known_errors: KnownErrors = {}

    def report(self, plan: ServingPlan, *, ask_engine: bool = False, model_folder: str = MODEL_FOLDER) -> Report:
        """Judge the model under this plan. If it is blocked, the report lists other plans that pass.

        The report's `launch` starts the model from `model_folder`.
        """
        asked = Candidate(plan)
        (answer,) = self._ask([asked]) if ask_engine else (NOT_ASKED,)
        measured = self.measure(asked, answer)
        report = self._gate.judge(*measured)
        budget = next(facts for facts in measured if facts.suite == "memory").tables["budget"]
        if not isinstance(budget, NotChecked):
            report += Report(memory=MemoryEstimate(**MemoryBudget(*budget[0])._asdict()))
        family = family_of(plan.engine)
        shown = with_hidden_secrets(plan)
        launch = LaunchSettings(
            env=family.launch_variables(shown, model_folder, chat=bool(self._subject.checkpoint.chat_template)),
            command=shlex.join(family.launch_command(shown, model_folder)),
        )
        alternatives = self._alternatives(plan, answer) if report.errors else []
        return report + Report(alternatives=alternatives, launch=launch, asked_engine=answer.covers("settings"))

    def best_shards(self, plan: ServingPlan) -> ServingPlan:
        """Return the plan with the most shards that pass on its hardware, or else with the fewest broken rules."""
        plans = [with_shards(plan, shards) for shards in range(plan.hardware.gpus or 1, 0, -1)]
        if len(plans) == 1:
            return plans[0]
        return min(plans, key=lambda option: len(self._blocking_rules(*self.measure(Candidate(option)))))

    def passes(self, plan: ServingPlan) -> bool:
        return not any(map(self._blocking_rules, self._measure_lazily(Candidate(plan))))

    def measure(self, candidate: Candidate, answer: Answer = NOT_ASKED) -> list[Facts]:
        """Return the facts for each of the serving suites, in the order of `SERVING_SUITES`."""
        return sorted(self._measure_lazily(candidate, answer), key=lambda facts: SERVING_SUITES.index(facts.suite))

    def _measure_lazily(self, candidate: Candidate, answer: Answer = NOT_ASKED) -> Iterator[Facts]:
        """Yield the cheapest facts first, because a search drops a plan at the first suite that blocks it."""
        subject = self._subject_of(candidate)
        setup = read_setup(candidate.plan)
        engine = setup.engine
        loading = predict_loading(subject.checkpoint, setup, answer)
        if adapters := self._adapters(setup):
            loading = replace(loading, adapters=adapters)
        limits = family_of(engine.name).token_limits(loading.checkpoint, setup, loading.loader)
        memory = predict_memory(setup, loading, limits)
        yield measure_memory(memory, setup.hardware, engine_context(engine, loading.loader, answer))
        yield measure_shards(subject.checkpoint, setup, loading, limits, answer, worded=not candidate.is_alternative)
        # The files are the slow part to measure, and their facts depend on nothing but this key.
        key = (
            *(engine.name, candidate.needs_export, candidate.is_alternative, setup.settings.get("config_overrides")),
            answer if answer.covers("settings") else None,
            *(loading.loader, loading.dtype, loading.trusts_remote_code, loading.fetches_from_hub, loading.towers),
        )
        for measure in (measure_hygiene, measure_integrity):
            if (measure, key) not in self._file_facts:
                self._file_facts[measure, key] = measure(subject, engine, loading, answer)
            yield self._file_facts[measure, key]

    def _adapters(self, setup: Setup) -> Sequence[Unmerged]:
        stored = self._subject.checkpoint
        return served_adapters(stored, setup, self._subject.unmerged, quick=stored.scans is None)

    def _subject_of(self, candidate: Candidate) -> Subject:
        engine = candidate.plan.engine
        subject = self._subject
        if candidate.needs_export and self._forecast:
            if engine not in self._forecasts:
                self._forecasts[engine] = self._forecast(engine)
            subject = self._forecasts[engine]
        return subject.as_corrected if candidate.is_alternative else subject

    def _blocking_rules(self, *measured: Facts) -> set[str]:
        return self._gate.blocking_rules(measured, self._known_errors)

    def _ask(self, candidates: Sequence[Candidate]) -> Sequence[Answer]:
        starts = [(self._subject_of(candidate).checkpoint, candidate.plan) for candidate in candidates]
        return ask_real_engine(starts, self._adapters)

    def _serves(self, plan: ServingPlan, asked: ServingPlan, adapters: int) -> bool:
        setup = read_setup(plan)
        is_known = plan.engine == asked.engine or setup.engine.record is not None
        return is_known and "--enable-lora" in setup.flags and len(self._adapters(setup)) == adapters

    def _alternatives(self, plan: ServingPlan, answer: Answer) -> list[Alternative]:
        """Search by tunegate's own rules. If the engine has answered, it also has the last word on what is found."""
        settings = nearby_settings(plan, self._subject.checkpoint, may_export=self._forecast is not None)
        if named := self._adapters(read_setup(plan)):
            # An alternative must serve the same adapters, on a version that is known to take them.
            settings = [each for each in settings if self._serves(each.plan, plan, len(named))]
        by_own_rules = by_engine = set[str]()
        if answer.covers("settings"):
            by_own_rules = self._blocking_rules(*self.measure(Candidate(plan)))
            by_engine = self._blocking_rules(*self.measure(Candidate(plan), answer))
        overruled = set() if answer.refusals else by_own_rules - by_engine
        if by_engine and not by_own_rules:
            # Our rules miss this fault, so they cannot tell whether another version of the same engine has it too.
            others = {each.plan.engine for each in settings} - {plan.engine}
            doubtful = {engine for engine in others if family_of(engine).traits.can_be_asked}
            settings = [each for each in settings if each.plan.engine not in doubtful]

        def passes(candidate: Candidate) -> bool:
            allowed = overruled if candidate.plan.engine == plan.engine else set()
            measured = self._measure_lazily(candidate, _weights_of(candidate, plan, answer))
            return not any(self._blocking_rules(facts) - allowed for facts in measured)

        found = list(itertools.islice(find_alternatives(plan, settings, passes), MAX_ALTERNATIVES))
        own = [candidate for candidate in found if answer.covers("settings") and candidate.plan.engine == plan.engine]
        answered = zip(own, self._ask(own), strict=True)
        refused = [each for each, said in answered if self._blocking_rules(*self.measure(each, said))]
        return [candidate.as_alternative() for candidate in found if candidate not in refused]


def _weights_of(candidate: Candidate, asked: ServingPlan, answer: Answer) -> Answer:
    """Carry the size of the weights that the engine gave for one plan over to another number of shards."""
    plan = candidate.plan
    if answer.weights_bytes is None or (plan.engine, plan.quantize) != (asked.engine, asked.quantize):
        return NOT_ASKED
    return Answer(weights_bytes=answer.weights_bytes * asked.shards // plan.shards)


def files_judge(
    files: ModelFiles, plan: ServingPlan, gate: Gate, *, ask_engine: bool, adapters: Sequence[Adapter] = ()
) -> Callable[[ServingPlan], Report]:
    """Return a function that judges the model under plans for this one's engine, values included.

    Every weight is read once, unless `files.scans` already summarises them.
    """
    checkpoint = with_loaded_values(read_checkpoint(files), plan)
    folder = MODEL_FOLDER if plan.image else launch_folder(files)
    subject = Subject(checkpoint, unmerged=adapters)
    return partial(Validation(subject, gate).report, ask_engine=ask_engine, model_folder=folder)


def launch_folder(files: ModelFiles) -> str:
    """Return where an engine would find these files: on this disk if they lie there, and otherwise in its container."""
    is_here = files.source == "folder" and files.local_folder is not None
    return str(files.folder.absolute()) if is_here else MODEL_FOLDER

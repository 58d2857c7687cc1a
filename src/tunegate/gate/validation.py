"""Judges whether a model will serve. `check`, the pipeline's plan and its gate on the export all use this."""

import itertools
from collections.abc import Callable, Iterator

from tunegate.artifact.checkpoint import read_checkpoint, with_values
from tunegate.artifact.files import ModelFiles
from tunegate.core.findings import Alternative, MemoryEstimate, Report
from tunegate.engines.candidates import Candidate, nearby_settings, with_shards
from tunegate.engines.launch import Launch
from tunegate.engines.limits import token_limits
from tunegate.engines.plan import ServingPlan
from tunegate.engines.search import find_alternatives
from tunegate.facts.hygiene import measure_hygiene
from tunegate.facts.integrity import measure_integrity
from tunegate.facts.memory import measure_memory
from tunegate.facts.shards import measure_shards
from tunegate.facts.subject import Subject
from tunegate.facts.tables import Facts, MemoryBudget, NotChecked
from tunegate.gate.judge import Gate, KnownErrors

SERVING_SUITES = ("integrity", "shards", "memory", "hygiene")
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

    def report(self, plan: ServingPlan) -> Report:
        """Judge the model under this plan. If it is blocked, the report lists other plans that pass."""
        measured = self.measure(Candidate(plan))
        report = self._gate.judge(*measured)
        budget = next(facts for facts in measured if facts.suite == "memory").tables["budget"]
        if not isinstance(budget, NotChecked):
            report += Report(memory=MemoryEstimate(**MemoryBudget(*budget[0])._asdict()))
        return report + Report(alternatives=self._alternatives(plan) if report.errors else [])

    def best_shards(self, plan: ServingPlan) -> ServingPlan:
        """Return the plan with the most shards that pass on its hardware, or else with the fewest broken rules."""
        plans = [with_shards(plan, shards) for shards in range(plan.hardware.gpus or 1, 0, -1)]
        if len(plans) == 1:
            return plans[0]
        return min(plans, key=lambda option: len(self._blocking_rules(*self.measure(Candidate(option)))))

    def measure(self, candidate: Candidate) -> list[Facts]:
        """Return the facts for each of the serving suites, in the order of `SERVING_SUITES`."""
        return sorted(self._measure_lazily(candidate), key=lambda facts: SERVING_SUITES.index(facts.suite))

    def _measure_lazily(self, candidate: Candidate) -> Iterator[Facts]:
        """Yield the cheapest facts first, because a search drops a plan at the first suite that blocks it."""
        subject = self._subject_of(candidate)
        launch = Launch(subject.checkpoint, candidate.plan)
        limits = token_limits(launch)
        yield measure_memory(launch, limits)
        yield measure_shards(launch, limits, worded=not candidate.is_alternative)
        # The files are the slow part to measure, and their facts depend on nothing but this key.
        key = (
            *(candidate.plan.engine, candidate.needs_export, candidate.is_alternative),
            *(launch.loader, launch.dtype, launch.trusts_remote_code, launch.fetches_from_hub),
        )
        for measure in (measure_hygiene, measure_integrity):
            if (measure, key) not in self._file_facts:
                self._file_facts[measure, key] = measure(launch, subject)
            yield self._file_facts[measure, key]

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

    def _passes(self, candidate: Candidate) -> bool:
        return not any(map(self._blocking_rules, self._measure_lazily(candidate)))

    def _alternatives(self, plan: ServingPlan) -> list[Alternative]:
        settings = nearby_settings(plan, self._subject.checkpoint, may_export=self._forecast is not None)
        passing = find_alternatives(plan, settings, self._passes)
        return [candidate.as_alternative() for candidate in itertools.islice(passing, MAX_ALTERNATIVES)]


def judge_files(files: ModelFiles, plan: ServingPlan, gate: Gate) -> Report:
    """Judge a model, values included. Every weight is read, unless `files.scans` already summarises them."""
    checkpoint = read_checkpoint(files)
    checkpoint = with_values(checkpoint, Launch(checkpoint, plan).checkpoint.weight_files)
    return Validation(Subject(checkpoint), gate).report(plan)

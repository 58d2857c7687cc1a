"""The suites that say whether a model will serve. `check`, the plan and the flow's gate all judge it here."""

import itertools
from collections.abc import Callable, Sequence

from tunegate.artifact.checkpoint import read_checkpoint, with_values
from tunegate.artifact.files import ModelFiles
from tunegate.core.findings import Alternative, MemoryEstimate, Report
from tunegate.engines.candidates import Candidate, choose, is_needless, nearby_settings, place_on_hardware, with_shards
from tunegate.engines.launch import Launch
from tunegate.engines.limits import token_limits
from tunegate.engines.plan import ServingPlan
from tunegate.facts.hygiene import measure_hygiene
from tunegate.facts.integrity import measure_integrity
from tunegate.facts.memory import measure_memory
from tunegate.facts.shards import measure_shards
from tunegate.facts.subject import Subject
from tunegate.facts.tables import Facts, MemoryBudget, NotChecked
from tunegate.gate.judge import Gate

SERVING_SUITES = ("integrity", "shards", "memory", "hygiene")
CANDIDATES_PER_ROUND = 250
MAX_ALTERNATIVES = 5

Forecast = Callable[[str], Subject]
"""What an export for this engine would make of the model."""


class Validation:
    def __init__(self, subject: Subject, gate: Gate, forecast: Forecast | None = None) -> None:
        self._subject, self._gate, self._forecast = subject, gate, forecast
        self._forecasts: dict[str, Subject] = {}
        self._file_facts: dict[object, list[Facts]] = {}

    def report(self, plan: ServingPlan) -> Report:
        measured = self.measure(Candidate(plan))
        report = self._gate.judge(*measured)
        budget = next(facts for facts in measured if facts.suite == "memory").tables["budget"]
        if not isinstance(budget, NotChecked):
            report += Report(memory=MemoryEstimate(**MemoryBudget(*budget[0])._asdict()))
        return report + Report(alternatives=self._alternatives(plan) if report.errors else [])

    def best_shards(self, plan: ServingPlan) -> ServingPlan:
        """The most shards that pass on the plan's hardware. If none do, those that break the fewest rules."""
        candidates = [Candidate(with_shards(plan, shards)) for shards in range(plan.hardware.gpus or 1, 0, -1)]
        blocked = self._blocking_rules(candidates) if len(candidates) > 1 else [set()]
        return min(zip(candidates, blocked, strict=True), key=lambda pair: len(pair[1]))[0].plan

    def measure(self, candidate: Candidate) -> list[Facts]:
        subject = self._subject_of(candidate)
        launch = Launch(subject.checkpoint, candidate.plan)
        # The files are the slow part to measure, and these are all that their facts depend on.
        key = (
            *(candidate.plan.engine, candidate.needs_export, candidate.is_alternative),
            *(launch.loader, launch.dtype, launch.trusts_remote_code, launch.fetches_from_hub),
        )
        if key not in self._file_facts:
            self._file_facts[key] = [measure_integrity(launch, subject), measure_hygiene(launch, subject)]
        integrity, hygiene = self._file_facts[key]
        limits = token_limits(launch)
        return [
            integrity,
            measure_shards(launch, limits, worded=not candidate.is_alternative),
            measure_memory(launch, limits),
            hygiene,
        ]

    def _subject_of(self, candidate: Candidate) -> Subject:
        engine, subject = candidate.plan.engine, self._subject
        if candidate.needs_export and self._forecast:
            if engine not in self._forecasts:
                self._forecasts[engine] = self._forecast(engine)
            subject = self._forecasts[engine]
        return subject.as_corrected if candidate.is_alternative else subject

    def _blocking_rules(self, candidates: Sequence[Candidate]) -> list[set[str]]:
        return self._gate.blocking_rules([self.measure(candidate) for candidate in candidates])

    def _passing(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        return [c for c, rules in zip(candidates, self._blocking_rules(candidates), strict=True) if not rules]

    def _alternatives(self, plan: ServingPlan) -> list[Alternative]:
        """What fails on one shard of an unbounded GPU fails on all hardware, so that is judged first."""
        checkpoint = self._subject.checkpoint
        settings = self._passing(nearby_settings(plan, checkpoint, may_export=self._forecast is not None))
        candidates = place_on_hardware(settings, plan)
        passing: list[Candidate] = []
        while len(chosen := choose(passing)) < MAX_ALTERNATIVES:
            wanted = (candidate for candidate in candidates if not is_needless(candidate, chosen))
            if not (batch := list(itertools.islice(wanted, CANDIDATES_PER_ROUND))):
                break
            passing += self._passing(batch)
        return [candidate.as_alternative() for candidate in chosen[:MAX_ALTERNATIVES]]


def judge_files(files: ModelFiles, plan: ServingPlan, gate: Gate) -> Report:
    """Reads every weight that the engine would, unless the files come with their scans."""
    checkpoint = read_checkpoint(files)
    checkpoint = with_values(checkpoint, Launch(checkpoint, plan).checkpoint.weight_files)
    return Validation(Subject(checkpoint), gate).report(plan)

"""Turns facts and suites into a report, and fails closed: what could not be judged is never a pass."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, get_args

from tunegate.config.pipeline import Waiver
from tunegate.core.findings import Finding, Report, Severity
from tunegate.core.masking import mask
from tunegate.facts.tables import SCHEMAS, Facts, NotChecked
from tunegate.gate.expectations import Evaluator
from tunegate.gate.outcome import Outcome, Rows
from tunegate.gate.rowwise import compile_rule
from tunegate.gate.suite import Rule, Suite
from tunegate.gate.wording import annotated, describe


class _Part(NamedTuple):
    """One table of one case, with all that decides its verdict."""

    suite: str
    table: str
    rows: Rows
    conditions: tuple[object, ...]


class _RuleRunner:
    """Runs one rule by either evaluator."""

    def __init__(self, rule: Rule, columns: Sequence[str]) -> None:
        self._columns = columns
        self._rowwise = compile_rule(rule)
        self._great_expectations = Evaluator(rule, columns)

    def outcomes(self, tables: Sequence[Rows], *, use_rowwise: bool) -> list[Outcome]:
        if not (use_rowwise and self._rowwise):
            return self._great_expectations.outcomes(tables)
        answered = [self._rowwise.outcome(self._columns, table) for table in tables]
        declined = [table for table, outcome in zip(tables, answered, strict=True) if outcome is None]
        rest = iter(self._great_expectations.outcomes(declined) if declined else ())
        return [outcome or next(rest) for outcome in answered]


class Gate:
    """Judges facts by suites.

    `judge` has Great Expectations run every rule. With `use_rowwise` it runs the simple ones in plain Python, which
    gives the same report without the seconds that the import takes.
    """

    def __init__(
        self, suites: Mapping[str, Suite], waivers: Sequence[Waiver] = (), *, use_rowwise: bool = False
    ) -> None:
        self.suites = dict(suites)
        self.waivers = list(waivers)
        self._use_rowwise = use_rowwise
        self._runners = {
            rule.name: _RuleRunner(rule, SCHEMAS[name].columns(rule.meta.table))
            for name, suite in self.suites.items()
            for rule in suite.expectations
        }

    def judge(self, *measured: Facts) -> Report:
        report = sum(map(self._judge_suite, measured), Report())
        ranks = {rule.name: rule.meta.rank for suite in self.suites.values() for rule in suite.expectations}
        findings = sorted(report.findings, key=lambda f: (get_args(Severity).index(f.severity), ranks[f.rule]))
        return report.model_copy(update={"findings": findings})

    def blocking_rules(self, cases: Sequence[Sequence[Facts]]) -> list[set[str]]:
        """Return, for each case, the rules that `judge` would report as errors.

        This serves searches over hundreds of serving plans, so simple rules always run in plain Python.
        """
        deciding = {
            name: {condition for rule in suite.expectations for condition in rule.meta.applies_when}
            for name, suite in self.suites.items()
        }
        owners: dict[_Part, Facts] = {}
        parts_of_cases = []
        for case in cases:
            parts = {
                _Part(facts.suite, name, tuple(table), tuple(map(facts.context.get, deciding[facts.suite]))): facts
                for facts in case
                for name, table in facts.tables.items()
                if not isinstance(table, NotChecked)
            }
            owners |= parts
            parts_of_cases.append(list(parts))

        blocked: dict[_Part, set[str]] = {part: set() for part in owners}
        for name, suite in self.suites.items():
            for rule in suite.expectations:
                of_table = (part for part in owners if (part.suite, part.table) == (name, rule.meta.table))
                judged = [part for part in of_table if rule.applies(owners[part].context)]
                if not judged or rule.finding_severity != "error":
                    continue
                outcomes = self._runners[rule.name].outcomes([part.rows for part in judged], use_rowwise=True)
                for part, outcome in zip(judged, outcomes, strict=True):
                    if any(f.severity == "error" for f in self._findings(rule, outcome, part.rows, owners[part])):
                        blocked[part].add(rule.name)
        return [set().union(*(blocked[part] for part in parts)) for parts in parts_of_cases]

    def _judge_suite(self, facts: Facts) -> Report:
        suite = self.suites[facts.suite]
        findings: list[Finding] = []
        not_checked = list(facts.not_checked)
        not_applicable = []
        rules_judged = 0
        for rule in suite.expectations:
            table = facts.tables.get(rule.meta.table)
            if table is None:
                findings.append(_unjudged(rule, "its table was not measured"))
            elif isinstance(table, NotChecked):
                not_checked.append(table.reason)
            elif missing := rule.meta.applies_when.keys() - facts.context.keys():
                findings.append(_unjudged(rule, f"{', '.join(missing)} was not measured"))
            elif rule.applies(facts.context):
                (outcome,) = self._runners[rule.name].outcomes([table], use_rowwise=self._use_rowwise)
                findings += self._findings(rule, outcome, table, facts)
                rules_judged += 1
            else:
                not_applicable.append(rule.name)
        return Report(
            findings=findings,
            not_checked=[mask(reason) for reason in not_checked],
            not_applicable=not_applicable,
            suites={suite.name: suite.digest},
            rules_judged=rules_judged,
        )

    def _findings(self, rule: Rule, outcome: Outcome, table: Rows, facts: Facts) -> list[Finding]:
        if outcome.error is not None:
            return [_unjudged(rule, f"it raised an error ({outcome.error.strip()})")]
        values = {**rule.kwargs, **facts.context, "observed": outcome.observed}
        columns = SCHEMAS[facts.suite].columns(rule.meta.table)

        def named(positions: Sequence[int]) -> Iterator[dict[str, object]]:
            return (dict(zip(columns, table[position], strict=True)) for position in positions)

        # Great Expectations skips NaN, and lets infinity through a one-sided bound. Such a value blocks whatever the
        # rule's severity or waiver, and so does one that would hide its row from the row condition.
        judged = [] if rule.type == "expect_column_values_to_be_null" else rule.judged_columns
        looked_at = [(column, outcome.matched_rows) for column in judged]
        looked_at += [(column, range(len(table))) for column in rule.condition_columns]
        nonfinite: dict[int, str] = {}
        for column, positions in looked_at:
            index = columns.index(column)
            nonfinite |= {position: column for position in positions if _nonfinite(table[position][index])}
        if nonfinite:
            findings = describe(rule, named(sorted(nonfinite)), len(nonfinite), values)
            note = f"({', '.join(sorted(set(nonfinite.values())))} is not a finite value.)"
            return [annotated(finding, note, "error") for finding in findings]

        if not outcome.matched_rows:
            return [] if rule.meta.may_be_empty else [_unjudged(rule, "it matched no rows")]
        if outcome.success:
            return []
        failing = outcome.failing_rows
        # An aggregate, such as a mean, fails with no row to blame.
        findings = describe(rule, named(failing) if failing else [{}], len(failing), values)
        for waiver in self.waivers:
            if waiver.rule == rule.name:
                severity = "info" if rule.severity == "info" else "warning"
                return [annotated(finding, f"(Waived: {waiver.reason})", severity) for finding in findings]
        return findings


def _nonfinite(value: object) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _unjudged(rule: Rule, cause: str) -> Finding:
    return Finding(
        rule=rule.name,
        subject=rule.meta.table,
        message=f"This rule could not be judged: {cause}.",
        remedy="Correct the expectation. If it is meant to match nothing at times, set meta.may_be_empty.",
    )

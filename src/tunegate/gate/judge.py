"""Turns facts and suites into a report, and fails closed: what could not be judged is never a pass."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from tunegate.config.pipeline import Waiver
from tunegate.facts.tables import SCHEMAS, Facts, NotChecked
from tunegate.gate.expectations import Outcome, evaluate
from tunegate.gate.report import Finding, Report
from tunegate.gate.suite import PLACEHOLDER, Rule, Suite

MAX_FINDINGS_PER_RULE = 5
MAX_VALUE_CHARACTERS = 300

Row = Mapping[str, Any]


class Gate:
    def __init__(self, suites: Mapping[str, Suite], waivers: Sequence[Waiver] = ()) -> None:
        self.suites = dict(suites)
        self.waivers = list(waivers)

    def judge(self, *measured: Facts) -> Report:
        return sum(map(self._judge_suite, measured), Report())

    def _judge_suite(self, facts: Facts) -> Report:
        suite = self.suites[facts.suite]
        findings: list[Finding] = []
        not_checked = list(facts.not_checked)
        not_applicable = []
        by_table: dict[str, list[Rule]] = {}
        for rule in suite.expectations:
            table = facts.tables.get(rule.meta.table)
            if table is None:
                findings.append(_unjudged(rule, "its table was not measured"))
            elif isinstance(table, NotChecked):
                not_checked.append(table.reason)
            elif missing := rule.meta.applies_when.keys() - facts.context.keys():
                findings.append(_unjudged(rule, f"{', '.join(missing)} was not measured"))
            elif rule.applies(facts.context):
                by_table.setdefault(rule.meta.table, []).append(rule)
            else:
                not_applicable.append(rule.name)

        rules_judged = 0
        for name, rules in by_table.items():
            table = facts.tables[name]
            assert not isinstance(table, NotChecked)
            columns = SCHEMAS[suite.name].columns(name)
            rows = [dict(zip(columns, row, strict=True)) for row in table]
            outcomes = evaluate(pd.DataFrame(rows), rules) if rows else {rule.name: Outcome() for rule in rules}
            for rule in rules:
                findings += self._findings(rule, outcomes[rule.name], rows, facts)
            rules_judged += len(rules)
        return Report(
            findings=findings,
            not_checked=not_checked,
            not_applicable=not_applicable,
            suites={suite.name: suite.digest},
            rules_judged=rules_judged,
        )

    def _findings(self, rule: Rule, outcome: Outcome, rows: Sequence[Row], facts: Facts) -> list[Finding]:
        if outcome.error is not None:
            return [_unjudged(rule, f"it raised an error ({outcome.error.strip()})")]
        values = {**rule.kwargs, **facts.context, "observed": outcome.observed}

        # Great Expectations skips NaN, and lets infinity through a one-sided bound. Such a value blocks whatever the
        # rule's severity or waiver, and so does one that would hide its row from the row condition.
        judged = [] if rule.type == "expect_column_values_to_be_null" else rule.judged_columns
        nonfinite = {row: column for column in judged for row in outcome.matched_rows if _nonfinite(rows[row][column])}
        for column in rule.condition_columns:
            nonfinite |= {position: column for position, row in enumerate(rows) if _nonfinite(row[column])}
        if nonfinite:
            findings = _describe(rule, [rows[row] for row in sorted(nonfinite)], values)
            note = f"({', '.join(sorted(set(nonfinite.values())))} is not a finite value.)"
            return [_changed(finding, "error", note) for finding in findings]

        if not outcome.matched_rows:
            return [] if rule.meta.may_be_empty else [_unjudged(rule, "it matched no rows")]
        if outcome.success:
            return []
        # An aggregate, such as a mean, fails with no row to blame.
        findings = _describe(rule, [rows[row] for row in outcome.failing_rows] or [{}], values)
        for waiver in self.waivers:
            if waiver.rule == rule.name:
                severity = "info" if rule.severity == "info" else "warning"
                return [_changed(finding, severity, f"(Waived: {waiver.reason})") for finding in findings]
        return findings


def _nonfinite(value: object) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _changed(finding: Finding, severity: str, note: str) -> Finding:
    return finding.model_copy(update={"severity": severity, "message": f"{finding.message} {note}"})


def _unjudged(rule: Rule, cause: str) -> Finding:
    return Finding(
        rule=rule.name,
        subject=rule.meta.table,
        message=f"This rule could not be judged: {cause}.",
        remedy="Correct the expectation. If it is meant to match nothing at times, set meta.may_be_empty.",
    )


def _describe(rule: Rule, failing: Sequence[Row], values: Row) -> list[Finding]:
    """A finding for each of the first rows. Rows that the templates do not tell apart share one."""
    findings: dict[Finding, int] = {}
    for row in failing:
        known = {**values, **row}
        first_column = _show(next(iter(row.values()), rule.meta.table))
        finding = Finding(
            rule=rule.name,
            severity=rule.finding_severity,
            subject=_fill(rule.meta.subject, known) if rule.meta.subject else first_column,
            message=_fill(rule.meta.message, known),
            remedy=_fill(rule.meta.remedy, known),
        )
        if finding not in findings and len(findings) == MAX_FINDINGS_PER_RULE:
            *first, last = findings
            more = len(failing) - sum(findings.values())
            return [*first, _changed(last, last.severity, f"The same goes for {more:,} more.")]
        findings[finding] = findings.get(finding, 0) + 1
    return list(findings)


def _fill(template: str, values: Row) -> str:
    return PLACEHOLDER.sub(lambda match: _show(values.get(match[1], match[0])), template)


def _show(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= MAX_VALUE_CHARACTERS else text[:MAX_VALUE_CHARACTERS] + "..."

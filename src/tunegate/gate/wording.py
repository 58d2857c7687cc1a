"""Turns a rule's failing rows into findings."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tunegate.core.findings import Finding
from tunegate.core.masking import mask
from tunegate.gate.suite import PLACEHOLDER, Rule

MAX_FINDINGS_PER_RULE = 5
MAX_VALUE_CHARACTERS = 300

Row = Mapping[str, Any]


def describe(rule: Rule, failing: Iterable[Row], count: int, values: Row) -> list[Finding]:
    """Return up to five findings, and count the remaining rows in the last. Rows with the same wording share one."""
    findings: Counter[Finding] = Counter()
    for rows in _by_cause(rule, failing):
        finding = _finding(rule, rows, values)
        if finding not in findings and len(findings) == MAX_FINDINGS_PER_RULE:
            *first, last = findings
            return [*first, annotated(last, f"The same goes for {count - findings.total():,} more.")]
        findings[finding] += len(rows)
    return list(findings)


def annotated(finding: Finding, note: str, severity: str | None = None) -> Finding:
    return finding.model_copy(update={"severity": severity or finding.severity, "message": f"{finding.message} {note}"})


def _by_cause(rule: Rule, failing: Iterable[Row]) -> Iterable[list[Row]]:
    if rule.meta.one_finding_per is None:
        return ([row] for row in failing)
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in failing:
        groups.setdefault(tuple(row.get(column) for column in rule.meta.one_finding_per), []).append(row)
    return list(groups.values())


def _finding(rule: Rule, rows: Sequence[Row], values: Row) -> Finding:
    known = {**values, **rows[0]}
    message, remedy = rule.words(known)
    first_column = _show(next(iter(rows[0].values()), rule.meta.table))
    subject = _fill(rule.meta.subject, known) if rule.meta.subject else first_column
    return Finding(
        rule=rule.name,
        severity=rule.finding_severity,
        subject=subject + f" and {len(rows) - 1:,} more" * (len(rows) > 1),
        message=_fill(message, known),
        remedy=_fill(remedy, known),
    )


def _fill(template: str, values: Row) -> str:
    return PLACEHOLDER.sub(lambda match: _show(values.get(match[1], match[0])), template)


def _show(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else mask(str(value))
    return text if len(text) <= MAX_VALUE_CHARACTERS else text[:MAX_VALUE_CHARACTERS] + "..."

"""Turns a rule's failing rows into findings."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

from tunegate.core.findings import Finding
from tunegate.core.masking import mask
from tunegate.core.privacy import HIDDEN, Quoting
from tunegate.gate.suite import PLACEHOLDER, Rule

MAX_FINDINGS_PER_RULE = 5
MAX_VALUE_CHARACTERS = 300

Row = Mapping[str, Any]


def describe(
    rule: Rule, failing: Iterable[Row], count: int, values: Row, shared_texts: Collection[str] | None = None
) -> list[Finding]:
    """Return up to five findings, and count the remaining rows in the last. Rows with the same wording share one.

    With `shared_texts`, the texts of all other columns stay on the machine.
    """
    findings: dict[str, Finding] = {}
    described = 0
    for rows in _by_cause(rule, failing):
        finding = _finding(rule, rows, values, shared_texts)
        if str(finding) not in findings and len(findings) == MAX_FINDINGS_PER_RULE:
            *first, last = findings.values()
            return [*first, annotated(last, f"The same goes for {count - described:,} more.")]
        findings.setdefault(str(finding), finding)
        described += len(rows)
    return list(findings.values())


def annotated(finding: Finding, note: str, severity: str | None = None) -> Finding:
    changes: dict[str, object] = {"severity": severity or finding.severity, "message": f"{finding.message} {note}"}
    if finding.shared_words:
        subject, message, remedy = finding.shared_words
        changes["shared_words"] = (subject, f"{message} {note}", remedy)
    return finding.model_copy(update=changes)


def _by_cause(rule: Rule, failing: Iterable[Row]) -> Iterable[list[Row]]:
    if rule.meta.one_finding_per is None:
        return ([row] for row in failing)
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in failing:
        groups.setdefault(tuple(row.get(column) for column in rule.meta.one_finding_per), []).append(row)
    return list(groups.values())


def _finding(rule: Rule, rows: Sequence[Row], values: Row, shared_texts: Collection[str] | None) -> Finding:
    message, remedy = rule.words({**values, **rows[0]})

    def words(row: Row, values: Row) -> tuple[str, str, str]:
        known = {**values, **row}
        first_column = _show(next(iter(row.values()), rule.meta.table))
        subject = _fill(rule.meta.subject, known) if rule.meta.subject else first_column
        if subject == HIDDEN:
            subject = row.get("place") or rule.meta.table
        return subject + f" and {len(rows) - 1:,} more" * (len(rows) > 1), _fill(message, known), _fill(remedy, known)

    own = others = words(rows[0], values)
    if shared_texts is not None:
        row = {name: value if name in shared_texts else _shared(value) for name, value in rows[0].items()}
        others = words(row, {**values, "observed": _shared(values.get("observed"))})
    return Finding(
        rule=rule.name,
        severity=rule.finding_severity,
        subject=own[0],
        message=own[1],
        remedy=own[2],
        shared_words=None if others == own else others,
    )


def _shared(value: object) -> object:
    if isinstance(value, Quoting):
        return value.shared
    return value if value is None or isinstance(value, Number) else HIDDEN


def _fill(template: str, values: Row) -> str:
    return PLACEHOLDER.sub(lambda match: _show(values.get(match[1], match[0])), template)


def _show(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else mask(str(value))
    return text if len(text) <= MAX_VALUE_CHARACTERS else text[:MAX_VALUE_CHARACTERS] + "..."

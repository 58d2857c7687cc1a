"""Turns facts and suites into a report, and fails closed: what could not be judged is never a pass."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Number
from operator import itemgetter
from typing import Any, get_args

from tunegate.config.pipeline import Waiver
from tunegate.core.errors import WAIVED, Finding, Report, Severity
from tunegate.core.privacy import HIDDEN, Quoting, mask, quote, shared
from tunegate.gate import expectations
from tunegate.gate.expectations import Outcome, Rows
from tunegate.gate.facts import Facts, NotChecked, Schema
from tunegate.gate.rowwise import compile_rule
from tunegate.gate.suite import PLACEHOLDER, Rule, Suite

# Larger tables are recognised by identity, because hashing their rows for each plan would cost as much as judging them.
MAX_HASHED_ROWS = 100
MAX_REMEMBERED_ROWS = 1000
MAX_FINDINGS_PER_RULE = 5
MAX_VALUE_CHARACTERS = 300

Row = Mapping[str, Any]
KnownErrors = dict[object, tuple[Rows, set[str]]]
"""This maps the key of each table that a search has judged to the table and the rules that it breaks."""


class _RuleRunner:
    """Runs one rule, in plain Python or with Great Expectations."""

    def __init__(self, rule: Rule, columns: Sequence[str]) -> None:
        self._columns = columns
        self._rowwise = compile_rule(rule)
        self._evaluate: Callable[[Rows], Outcome] = lambda table: expectations.evaluate(rule, columns, table)
        # A run judges many tables twice, as forecast and as exported, and each validation has a high fixed cost.
        self._remembered = lru_cache(maxsize=32)(self._evaluate)

    def outcome(self, table: Rows, *, use_rowwise: bool) -> Outcome:
        if use_rowwise and self._rowwise and (answer := self._rowwise.outcome(self._columns, table)):
            return answer
        return self._remembered(tuple(table)) if len(table) <= MAX_REMEMBERED_ROWS else self._evaluate(table)


class Gate:
    """Judges facts by suites.

    `judge` has Great Expectations run every rule. With `use_rowwise` it runs the simple ones in plain Python, which
    gives the same report without the seconds that the import takes.
    """

    def __init__(
        self,
        suites: Mapping[str, Suite],
        schemas: Mapping[str, Schema],
        waivers: Sequence[Waiver] = (),
        *,
        use_rowwise: bool = False,
    ) -> None:
        self.suites = dict(suites)
        self.waivers = list(waivers)
        self._schemas = schemas
        self._use_rowwise = use_rowwise
        self._runners: dict[str, _RuleRunner] = {}
        self._error_rules: dict[tuple[str, str], list[Rule]] = {}
        for name, suite in self.suites.items():
            for rule in suite.expectations:
                self._runners[rule.name] = _RuleRunner(rule, schemas[name].columns(rule.meta.table))
                if rule.finding_severity == "error":
                    self._error_rules.setdefault((name, rule.meta.table), []).append(rule)

    def judge(self, *measured: Facts) -> Report:
        report = sum((self._judge_rules(self.suites[facts.suite].expectations, facts) for facts in measured), Report())
        ranks = {rule.name: rule.meta.rank for suite in self.suites.values() for rule in suite.expectations}
        findings = sorted(report.findings, key=lambda f: (get_args(Severity).index(f.severity), ranks[f.rule]))
        return report.model_copy(update={"findings": findings})

    def judge_tables(self, facts: Facts) -> Report:
        """Judge by the rules of these tables alone, for what is known before the rest of a suite is measured."""
        suite = self.suites[facts.suite]
        return self._judge_rules([rule for rule in suite.expectations if rule.meta.table in facts.tables], facts)

    def blocking_rules(self, measured: Iterable[Facts], known: KnownErrors | None = None) -> set[str]:
        """Return the rules that `judge` would report as errors for the tables that were measured.

        This serves searches over many serving plans, so simple rules always run in plain Python. A search passes the
        same `known` to each call, and a table that several plans share is then judged once.
        """
        known = {} if known is None else known
        blocking: set[str] = set()
        for facts in measured:
            for name, table in facts.tables.items():
                if isinstance(table, NotChecked):
                    continue
                rules = self._error_rules.get((facts.suite, name), [])
                rules = [rule for rule in rules if rule.applies(facts.context)]
                rows = tuple(table) if len(table) <= MAX_HASHED_ROWS else id(table)
                key = (rows, *((rule.name, rule.only_warns(facts.context)) for rule in rules))
                if key not in known:
                    # The table is kept, so that no other object can take over its id.
                    known[key] = (table, {rule.name for rule in rules if self._blocks(rule, table, facts)})
                blocking |= known[key][1]
        return blocking

    def _blocks(self, rule: Rule, table: Rows, facts: Facts) -> bool:
        outcome = self._runners[rule.name].outcome(table, use_rowwise=True)
        return any(finding.severity == "error" for finding in self._findings(rule, outcome, table, facts))

    def _judge_rules(self, rules: Sequence[Rule], facts: Facts) -> Report:
        suite = self.suites[facts.suite]
        findings: list[Finding] = []
        not_checked = list(facts.not_checked)
        not_applicable = []
        rules_judged = 0
        for rule in rules:
            table = facts.tables.get(rule.meta.table)
            if table is None:
                findings.append(_unjudged(rule, "its table was not measured"))
            elif isinstance(table, NotChecked):
                not_checked.append(table.reason)
            elif missing := rule.meta.applies_when.keys() - facts.context.keys():
                findings.append(_unjudged(rule, f"{', '.join(missing)} was not measured"))
            elif rule.applies(facts.context):
                outcome = self._runners[rule.name].outcome(table, use_rowwise=self._use_rowwise)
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
            return [_unjudged(rule, quote("it raised an error (", outcome.error.strip(), ")"))]
        values = {**rule.kwargs, **facts.context, "observed": outcome.observed}
        schema = self._schemas[facts.suite]
        columns = schema.columns(rule.meta.table)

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
            if set(map(type, map(itemgetter(index), table))) <= {str, int}:
                continue  # This spares the loop below for most columns of a large table.
            nonfinite |= {position: column for position in positions if _nonfinite(table[position][index])}
        if nonfinite:
            findings = describe(rule, named(sorted(nonfinite)), len(nonfinite), values, schema.shared_texts)
            note = f"({', '.join(sorted(set(nonfinite.values())))} is not a finite value.)"
            return [_annotated(finding, note, "error") for finding in findings]

        if not outcome.matched_rows:
            return [] if rule.meta.may_be_empty else [_unjudged(rule, "it matched no rows")]
        if outcome.success:
            return []
        failing = outcome.failing_rows
        # An aggregate, such as a mean, fails without any one row failing.
        findings = describe(rule, named(failing) if failing else [{}], len(failing), values, schema.shared_texts)
        if rule.finding_severity == "error" and rule.only_warns(facts.context):
            findings = [finding.model_copy(update={"severity": "warning"}) for finding in findings]
        for waiver in self.waivers:
            if waiver.rule == rule.name:
                severity = "info" if rule.severity == "info" else "warning"
                return [_annotated(finding, f"{WAIVED}{waiver.reason})", severity) for finding in findings]
        return findings


def _nonfinite(value: object) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _unjudged(rule: Rule, cause: str) -> Finding:
    return Finding(
        rule=rule.name,
        subject=rule.meta.table,
        message=Quoting(*(f"This rule could not be judged: {text}." for text in (cause, shared(cause)))),
        remedy="Correct the expectation. If it is meant to match nothing at times, set meta.may_be_empty.",
    )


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
            return [*first, _annotated(last, f"The same goes for {count - described:,} more.")]
        findings.setdefault(str(finding), finding)
        described += len(rows)
    return list(findings.values())


def _annotated(finding: Finding, note: str, severity: str | None = None) -> Finding:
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

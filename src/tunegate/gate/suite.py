"""Models a suite file. It has Great Expectations' own layout, with tunegate's part of each expectation under `meta`."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from tunegate.core.errors import Severity
from tunegate.core.records import StrictModel
from tunegate.gate.facts import Scalar

PLACEHOLDER = re.compile(r"\{(\w+)\}")


class AtLeast(StrictModel):
    at_least: float


Conditions = dict[str, AtLeast | Annotated[list[Scalar], Field(min_length=1)] | Scalar]


class Wording(StrictModel):
    """Replaces a rule's message or remedy for a failing row whose columns or context values match `when`."""

    when: Annotated[Conditions, Field(min_length=1)]
    message: str | None = None
    remedy: str | None = None


class RuleMeta(StrictModel):
    rule: Annotated[str, Field(pattern=r"^[a-z0-9]+([.-][a-z0-9]+)*$")]
    table: str
    message: Annotated[str, Field(min_length=1)]
    remedy: Annotated[str, Field(min_length=1)]
    subject: str | None = None
    """This template names what a finding is about. By default that is the first column of the failing row."""
    may_be_empty: bool = False
    applies_when: Conditions = Field(default_factory=dict)
    warns_when: Conditions = Field(default_factory=dict)
    """While these context values hold, the rule's errors are only warnings."""
    wordings: list[Wording] = Field(default_factory=list)
    """The first wording whose `when` matches is used."""
    one_finding_per: list[str] | None = None
    """Failing rows that agree in these columns have one cause, and share a finding."""
    rank: int = 5
    """Findings of one severity are listed from the lowest rank, so that a cause precedes its effects."""


class Rule(StrictModel):
    type: str
    kwargs: dict[str, Any]
    severity: Literal["critical", "error", "warning", "info"] = "critical"
    meta: RuleMeta

    @property
    def name(self) -> str:
        return self.meta.rule

    @property
    def finding_severity(self) -> Severity:
        return "error" if self.severity == "critical" else self.severity

    @property
    def judged_columns(self) -> list[str]:
        single = [self.kwargs[key] for key in ("column", "column_A", "column_B") if key in self.kwargs]
        return [*single, *self.kwargs.get("column_list", [])]

    @property
    def conditions(self) -> list[Mapping[str, Any]]:
        """List the comparisons in `row_condition`, however they are nested in `and` and `or`."""
        pending = [self.kwargs["row_condition"]] if self.kwargs.get("row_condition") else []
        leaves: list[Mapping[str, Any]] = []
        while pending:
            condition = pending.pop()
            if not isinstance(condition, Mapping):
                leaves.append({"type": "text"})
            elif (parts := condition.get("conditions")) and isinstance(parts, list):
                pending.extend(parts)
            else:
                leaves.append(condition)
        return leaves

    @property
    def condition_columns(self) -> list[str]:
        return [condition["column"]["name"] for condition in self.conditions]

    def applies(self, context: Mapping[str, Scalar]) -> bool:
        return not self.meta.applies_when or _hold(self.meta.applies_when, context)

    def only_warns(self, context: Mapping[str, Scalar]) -> bool:
        conditions = self.meta.warns_when
        return bool(conditions) and conditions.keys() <= context.keys() and _hold(conditions, context)

    def words(self, values: Mapping[str, Any]) -> tuple[str, str]:
        """Return the templates of the message and the remedy for a failing row with these values."""
        meta = self.meta
        for wording in meta.wordings:
            if wording.when.keys() <= values.keys() and _hold(wording.when, values):
                return wording.message or meta.message, wording.remedy or meta.remedy
        return meta.message, meta.remedy


def _hold(conditions: Conditions, values: Mapping[str, Scalar]) -> bool:
    return all(_matches(values[name], wanted) for name, wanted in conditions.items())


def _matches(value: Scalar | None, wanted: AtLeast | list[Scalar] | Scalar) -> bool:
    if isinstance(wanted, AtLeast):
        return value is not None and not isinstance(value, str) and value >= wanted.at_least
    return value in wanted if isinstance(wanted, list) else value == wanted


class SuiteMeta(StrictModel):
    format: Literal[1] = 1


class Suite(StrictModel):
    name: str
    meta: SuiteMeta = SuiteMeta()
    expectations: Annotated[list[Rule], Field(min_length=1)]

    @property
    def digest(self) -> str:
        canonical = json.dumps(self.model_dump(mode="json"), sort_keys=True)
        return "sha256:" + hashlib.sha256(canonical.encode()).hexdigest()

    def extended_by(self, other: "Suite") -> "Suite":
        """Return this suite with the rules of `other` added. Each replaces any rule of the same name."""
        rules = {rule.name: rule for rule in (*self.expectations, *other.expectations)}
        return Suite(name=self.name, expectations=list(rules.values()))

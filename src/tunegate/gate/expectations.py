"""Only this module calls Great Expectations. Importing it takes seconds, so each function does that on first use."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from tunegate.config.problems import Problem, suggest
from tunegate.gate.suite import Rule

Rows = Sequence[tuple[Any, ...]]
# Validations that overlap in time give each other's verdicts, without any error.
_LOCK = threading.Lock()
# These arguments change how an expectation is run or reported rather than what it asks.
_RESERVED = {"id", "meta", "severity", "batch_id", "result_format", "catch_exceptions", "windows", "condition_parser"}


@dataclass(frozen=True)
class Outcome:
    """The result of one expectation on one table. Rows are given by their positions in the table."""

    success: bool = False
    matched_rows: Sequence[int] = ()
    """These rows meet the row condition. Without a condition, every row does."""
    failing_rows: Sequence[int] = ()
    observed: object = None
    """An aggregate expectation, such as a bound on the mean, reports here what it computed."""
    error: str | None = None
    """This is the message of the exception, if the expectation raised one."""


@cache
def known_types() -> frozenset[str]:
    from great_expectations.expectations import registry

    return frozenset(registry.list_registered_expectation_implementations())


def _expectation_class(rule: Rule) -> Any:
    from great_expectations.expectations import registry

    return registry.get_expectation_impl(rule.type)


def argument_problems(rule: Rule) -> Iterator[Problem]:
    accepted = set(_expectation_class(rule).__fields__) - _RESERVED
    unknown = [key for key in rule.kwargs if key not in accepted]
    for key in unknown:
        yield Problem(f"kwargs.{key}", f"{rule.type} takes no such argument.", suggest(key, accepted))
    if not unknown:
        try:
            _build(rule)
        except Exception as error:
            yield Problem("kwargs", " ".join(str(error).split()) + ".", f"See the arguments of {rule.type}.")


def _build(rule: Rule) -> Any:
    # A suite built from dictionaries drops what it does not understand and then passes, so the class is called.
    return _expectation_class(rule)(**rule.kwargs, meta={"rule": rule.name})


@cache
def _quiet_validator_class() -> Any:
    from great_expectations.validator.validator import Validator

    class QuietValidator(Validator):  # type: ignore[misc]
        """This validator needs no data context, so a caller's own Great Expectations project is left alone."""

        def _determine_progress_bars(self) -> bool:
            return False

    return QuietValidator


def evaluate(rule: Rule, columns: Sequence[str], rows: Rows) -> Outcome:
    """Have Great Expectations run one rule on one table. An exception becomes the outcome's error."""
    if not rows:
        return Outcome()
    import pandas as pd
    from great_expectations.execution_engine import PandasExecutionEngine

    try:
        with _LOCK:
            engine = PandasExecutionEngine()
            engine.load_batch_data("facts", pd.DataFrame(list(rows), columns=list(columns)))
            expectation = _build(rule)
            # Left in the expectation, the condition would be parsed and applied again for each metric.
            condition = getattr(expectation, "row_condition", None)
            matched = engine.get_domain_records({"row_condition": condition})
            if matched.empty:
                return Outcome()
            if condition:
                expectation.row_condition = None
                engine.load_batch_data("matched", matched)
            (result,) = _quiet_validator_class()(execution_engine=engine).graph_validate(
                [expectation.configuration], {"result_format": "COMPLETE", "catch_exceptions": True}
            )
    except Exception as error:
        return Outcome(error=f"{type(error).__name__}: {error}")
    # After an error this maps metric ids to reports. Otherwise it is one flat report.
    info = result.exception_info or {}
    reports = [info] if "raised_exception" in info else list(info.values())
    for report in reports:
        if report["raised_exception"]:
            return Outcome(error=str(report["exception_message"]))
    return Outcome(
        success=bool(result.success),
        matched_rows=matched.index.tolist() if condition else range(len(rows)),
        failing_rows=[int(row) for row in result.result.get("unexpected_index_list") or []],
        observed=result.result.get("observed_value"),
    )

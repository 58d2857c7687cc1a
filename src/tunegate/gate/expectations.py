"""The one place that talks to Great Expectations."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import great_expectations as gx
import pandas as pd
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.expectations import registry

from tunegate.config.problems import Problem, suggest
from tunegate.gate.suite import Rule

# Validations that overlap in time give each other's verdicts, without any error.
_LOCK = threading.Lock()

# Arguments that change how an expectation is run or reported rather than what it asks.
_RESERVED = {"id", "meta", "severity", "batch_id", "result_format", "catch_exceptions", "windows", "condition_parser"}


@dataclass(frozen=True)
class Outcome:
    """What Great Expectations said. Rows are positions in the table."""

    success: bool = False
    matched_rows: Sequence[int] = ()
    failing_rows: Sequence[int] = ()
    observed: object = None
    error: str | None = None


@cache
def known_types() -> frozenset[str]:
    return frozenset(registry.list_registered_expectation_implementations())


def argument_problems(rule: Rule) -> Iterator[Problem]:
    accepted = set(registry.get_expectation_impl(rule.type).__fields__) - _RESERVED
    unknown = [key for key in rule.kwargs if key not in accepted]
    for key in unknown:
        yield Problem(f"kwargs.{key}", f"{rule.type} takes no such argument.", suggest(key, accepted))
    if not unknown:
        try:
            _build(rule)
        except Exception as error:
            yield Problem("kwargs", " ".join(str(error).split()) + ".", f"See the arguments of {rule.type}.")


def _build(rule: Rule) -> Any:
    # Built by class: a suite built from dictionaries drops what it does not understand, and then passes.
    return registry.get_expectation_impl(rule.type)(**rule.kwargs, meta={"rule": rule.name})


def evaluate(frame: pd.DataFrame, rules: Sequence[Rule]) -> dict[str, Outcome]:
    """One outcome for each rule, whatever happens to it."""
    with _LOCK:
        stores = InMemoryStoreBackendDefaults(init_temp_docs_sites=False)
        config = DataContextConfig(store_backend_defaults=stores, progress_bars=ProgressBarsConfig(globally=False))
        context = gx.get_context(mode="ephemeral", project_config=config)
        asset = context.data_sources.add_pandas("facts").add_dataframe_asset("table")
        batch = asset.add_batch_definition_whole_dataframe("all").get_batch({"dataframe": frame})
        batch.data.execution_engine.load_batch_data(batch.id, batch.data)
        return {rule.name: _evaluate(batch, rule) for rule in rules}


def _evaluate(batch: Any, rule: Rule) -> Outcome:
    try:
        expectation = _build(rule)
        condition = expectation.configuration.get_domain_kwargs().get("row_condition")
        matched = batch.data.execution_engine.get_domain_records({"batch_id": batch.id, "row_condition": condition})
        if matched.empty:
            return Outcome()
        result = batch.validate(expectation, result_format="COMPLETE")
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
        matched_rows=list(matched.index),
        failing_rows=[int(row) for row in result.result.get("unexpected_index_list") or []],
        observed=result.result.get("observed_value"),
    )

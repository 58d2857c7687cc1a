"""Describes the result of running one expectation on one table, whichever evaluator ran it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Rows = Sequence[tuple[Any, ...]]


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

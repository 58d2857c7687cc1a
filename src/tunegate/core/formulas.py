"""Computes the formulas in tunegate's own data files, which are Jinja expressions. A user's text is never one."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from jinja2 import Environment

_ENVIRONMENT = Environment()


@cache
def _compiled(formula: str) -> Callable[..., Any]:
    return _ENVIRONMENT.compile_expression(formula)


def compute(formula: str, values: Mapping[str, Any]) -> Any:
    return values[formula] if formula in values else _compiled(formula)(values)

"""Compares an answer with what a test case expects."""

import json
import re
from collections.abc import Iterator

from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable

from tunegate.config.pipeline import SmokeCase


def compare(case: SmokeCase, answer: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the name of each check that the case asks for, with a list of the ways in which the answer fails it."""
    if case.exact is not None:
        yield "exact", [] if answer == case.exact.strip() else [f"it is not {case.exact!r}"]
    if case.contains is not None:
        yield "contains", [] if case.contains in answer else [f"it lacks {case.contains!r}"]
    if case.pattern is not None:
        yield "pattern", [] if re.search(case.pattern, answer) else [f"it does not match {case.pattern!r}"]
    if case.json_schema is not None:
        # With a registry of its own, the validator never fetches a $ref from the network.
        validator = Draft202012Validator(case.json_schema, registry=Registry())
        try:
            mismatches = [f"{error.json_path}: {error.message}" for error in validator.iter_errors(json.loads(answer))]
        except (ValueError, RecursionError):
            mismatches = ["it is not JSON"]
        except Unresolvable as error:
            mismatches = [f"the schema refers to {error.ref}, which is not part of it"]
        yield "json_schema", mismatches

"""Real generations from an endpoint."""

import json
import re
from collections.abc import Iterator, Sequence

import numpy as np
from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable

from tunegate.config.pipeline import SmokeCase
from tunegate.facts.tables import Comparison, Facts, Generation, NotChecked, Response
from tunegate.serve.client import Reply
from tunegate.serve.probes import SmokePlan

LOOP_COPIES = 4


def measure_smoke(smoke: SmokePlan, replies: Sequence[Reply]) -> Facts:
    responses, generations, comparisons = [], [], []
    taught_share = max(map(looped_share, smoke.taught_answers), default=0.0)
    for probe, reply in zip(smoke.probes, replies, strict=True):
        responses.append(Response(probe.prompt, reply.status, reply.detail))
        if reply.status != 200:
            continue
        answer = reply.text.strip()
        generations.append(
            Generation(
                probe.prompt, answer, len(answer), reply.tokens, reply.finish_reason, looped_share(answer), taught_share
            )
        )
        for check, mismatches in compare(probe.case, answer) if probe.case else ():
            comparisons.append(Comparison(probe.prompt, answer, check, len(mismatches), "; ".join(mismatches)))
    return Facts(
        "smoke",
        {
            "responses": responses,
            "generations": generations or NotChecked("answers (the endpoint gave none)"),
            "comparisons": comparisons or NotChecked("what the answers say (no smoke case expects anything)"),
        },
        {"max_new_tokens": smoke.max_new_tokens, "taught_to_stop": smoke.taught_to_stop},
    )


def looped_share(text: str) -> float:
    """The share of the text taken by its longest stretch that says one thing four or more times in a row."""
    codes = np.array([ord(character) for character in text])
    longest = 0
    for period in range(1, len(text) // LOOP_COPIES + 1):
        breaks = np.flatnonzero(np.concatenate(([True], codes[period:] != codes[:-period], [True])))
        stretch = int(np.diff(breaks).max()) - 1 + period
        if stretch >= LOOP_COPIES * period:
            longest = max(longest, stretch)
    return longest / len(text) if text else 0.0


def compare(case: SmokeCase, answer: str) -> Iterator[tuple[str, list[str]]]:
    """Each check that the case asks for, with the ways in which the answer misses it."""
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

"""Real generations from an endpoint."""

from collections.abc import Sequence

import numpy as np

from tunegate.facts.answers import compare
from tunegate.facts.identity import measure_likeness
from tunegate.facts.quality import NO_DATA
from tunegate.facts.tables import Comparison, Facts, Generation, NotChecked, Response
from tunegate.smoke.client import Reply
from tunegate.smoke.probes import SmokePlan

LOOP_COPIES = 4


def measure_smoke(smoke: SmokePlan, replies: Sequence[Reply]) -> Facts:
    """`replies` answer `smoke.requests`."""
    replies, identifying = replies[: len(smoke.probes)], replies[len(smoke.probes) :]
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
            "likeness": NotChecked(NO_DATA) if smoke.known is None else measure_likeness(smoke.known, identifying),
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

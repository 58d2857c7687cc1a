"""Successive halving: every trial of a sweep trains for a part of its steps, and only the better ones go on."""

import math
from itertools import pairwise
from typing import NamedTuple


class Round(NamedTuple):
    share: float
    """The share of its own steps that each trial has trained at the round's end."""
    trials: int


def rounds_of(trials: int) -> list[Round]:
    """The shares fall on the default evaluations. A round is left out if it could drop no trial."""
    rounds = [
        Round(0.2, trials),
        Round(0.5, min(trials, max(2, math.ceil(trials / 2)))),
        Round(1, math.ceil(trials / 6)),
    ]
    return [each for each, later in pairwise(rounds) if later.trials < each.trials] + rounds[-1:]


def whole_trainings(trials: int) -> float:
    """Return the work of a sweep in which no trial fails, as a number of whole trainings."""
    rounds = rounds_of(trials)
    starts = [0, *(each.share for each in rounds)]
    return sum((each.share - start) * each.trials for start, each in zip(starts, rounds, strict=False))


def describe_sweep(trials: int) -> list[str]:
    if trials < 2:
        return []
    first, *later = rounds_of(trials)
    going_on = "".join(f", then the best {each.trials} up to {each.share:.0%}" for each in later)
    return [
        f"the sweep has {trials} trials, and the lines above describe the first",
        f"all train {first.share:.0%} of their steps{going_on}: "
        f"the work of about {whole_trainings(trials):.1f} trainings, and at most {trials}",
    ]

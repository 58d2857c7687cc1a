"""Searches for serving plans that pass, trying the smallest changes first and judging as few plans as it can."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tunegate.engines.candidates import Candidate, Changes, with_shards
from tunegate.engines.instances import Hardware, offered_instances
from tunegate.engines.plan import ServingPlan

MOST_OF_NEAREST_KIND = 3
MOST_SHARDS_TRIED = 64
# A higher number means that the change asks more of the user. With "fallback", the engine's slow loader would serve.
DISTANCES = {"shards": 1, "env": 1, "export": 2, "version": 2, "instance": 3, "quantize": 3, "fallback": 3, "family": 5}


class _Place(NamedTuple):
    """Says where a candidate runs, and how that differs from what the user asked for."""

    hardware: Hardware
    shards: int
    changes: Changes


class _Option(NamedTuple):
    """Pairs settings with a place. There are thousands, so a serving plan is built only for those that are judged."""

    settings: Candidate
    place: _Place
    changes: Changes
    kinds: frozenset[str]

    def candidate(self) -> Candidate:
        hardware = self.place.hardware
        size = None if hardware.instance else hardware.gpu_memory_bytes
        update = {"instance": hardware.instance, "gpus": hardware.gpus, "gpu_memory_bytes": size}
        plan = with_shards(self.settings.plan.model_copy(update=update), self.place.shards)
        return replace(self.settings, plan=plan, changes=self.changes)


def find_alternatives(
    asked: ServingPlan, settings: Sequence[Candidate], passes: Callable[[Candidate], bool]
) -> Iterator[Candidate]:
    """Try the settings on the user's hardware and on others, and yield those that pass and are worth listing."""

    @cache
    def is_worth_placing(number: int) -> bool:
        """Return whether these settings pass on one shard of an unlimited GPU, and ask for no needless export."""
        own = settings[number]
        if own.needs_export:
            unexported = own.changes - {("export", True)}
            if any(is_worth_placing(n) for n, other in enumerate(settings) if other.changes == unexported):
                return False
        return passes(own)

    chosen: list[_Option] = []
    for number, place in _nearest_first(asked, settings):
        changes = settings[number].changes | place.changes
        option = _Option(settings[number], place, changes, _kinds(changes))
        if not _is_needless(option, chosen) and is_worth_placing(number) and passes(option.candidate()):
            chosen.append(option)
            yield option.candidate()


def _kinds(changes: Changes) -> frozenset[str]:
    return frozenset([kind for kind, _ in changes])


def _distance(changes: Changes) -> int:
    return sum(DISTANCES[kind] for kind, _ in changes)


def _total_gpu_bytes(hardware: Hardware) -> int:
    return (hardware.gpus or 0) * (hardware.gpu_memory_bytes or 0)


def _places(asked: ServingPlan) -> Iterator[_Place]:
    """Yield each number of shards on the user's hardware and, if its size is known, the other instances."""
    own = asked.hardware
    most_shards = min(asked.shards if own.gpus is None else own.gpus, MOST_SHARDS_TRIED)
    for shards in range(1, max(most_shards, 1) + 1):
        yield _Place(own, shards, frozenset({("shards", shards)} if shards != asked.shards else ()))
    for other in offered_instances() if own.gpu_memory_bytes or own.instance else ():
        if other.gpus and (other.gpu, other.gpus) != (own.gpu, own.gpus):
            for shards in filter(None, (other.gpus, other.gpus // 2)):
                yield _Place(other, shards, frozenset({("instance", other.instance)}))


def _nearest_first(asked: ServingPlan, settings: Sequence[Candidate]) -> list[tuple[int, _Place]]:
    """Pair the number of each setting with each place. The smallest changes come first, then the smallest hardware."""
    places = list(_places(asked))
    distances = [_distance(candidate.changes) for candidate in settings]
    ranks = [
        (
            _distance(place.changes),
            _total_gpu_bytes(place.hardware),
            -place.shards if "instance" in _kinds(place.changes) else abs(place.shards - asked.shards),
        )
        for place in places
    ]
    ranked = sorted(
        (distance + moved, size, shards, number, where)
        for (number, distance), (where, (moved, size, shards)) in itertools.product(
            enumerate(distances), enumerate(ranks)
        )
    )
    return [(number, places[where]) for _, _, _, number, where in ranked]


def _is_needless(option: _Option, chosen: Sequence[_Option]) -> bool:
    """Return whether the list has a better option already, or enough with the same kinds of change.

    The kinds of the first option get a few places in the list, and all others get one.
    """
    room = MOST_OF_NEAREST_KIND if not chosen or option.kinds == chosen[0].kinds else 1
    is_crowded = sum(other.kinds == option.kinds for other in chosen) >= room
    return is_crowded or any(_is_better(other, option) for other in chosen)


def _is_better(chosen: _Option, option: _Option) -> bool:
    """Return whether `option` only adds changes to `chosen`, and saves no hardware by them."""
    if chosen.changes <= option.changes and "instance" not in option.kinds - chosen.kinds:
        return True
    own = chosen.kinds - {"shards", "instance"}
    other = option.kinds - {"shards", "instance"}
    if not own <= other:
        return False
    if chosen.place.hardware.instance == option.place.hardware.instance:
        return own < other or chosen.settings.plan.engine != option.settings.plan.engine
    is_no_smaller = _total_gpu_bytes(option.place.hardware) >= _total_gpu_bytes(chosen.place.hardware) > 0
    return is_no_smaller and (own < other or "instance" not in chosen.kinds)

"""Proposes other settings for a blocked model, and searches them for plans that pass, smallest change first."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from tunegate.core.errors import Alternative
from tunegate.engines.catalog import Engine, load_engine, recommended_engines
from tunegate.engines.families import all_families, family_of, read_variables
from tunegate.engines.plan import Hardware, ServingPlan, offered_instances
from tunegate.engines.prediction import predict_loader, with_tools
from tunegate.engines.settings.variables import with_setting, with_settings
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.packing import BNB_4BIT, BNB_8BIT, FLOAT

TOKEN_SETTINGS = ("max_input_tokens", "max_total_tokens", "max_prefill_tokens", "max_batch_tokens", "max_batch_size")
UNJUDGED_KINDS = ("flag", "unknown-flag", "switched-on", "refused-option")
TOTAL_TOKENS = (8192, 4096, 2048, 1024)
SEQUENCES = (128, 16)

Changes = frozenset[tuple[str, object]]
"""Each change from the plan that the user asked for is a kind and a new value, such as ("shards", 4)."""
MOST_OF_NEAREST_KIND = 3
MOST_SHARDS_TRIED = 64
# A higher number means that the change asks more of the user. With "fallback", the engine's slow loader would serve.
DISTANCES = {"shards": 1, "env": 1, "export": 2, "version": 2, "instance": 3, "quantize": 3, "fallback": 3, "family": 5}


@dataclass(frozen=True)
class Candidate:
    plan: ServingPlan
    needs_export: bool = False
    changes: Changes = frozenset()
    is_alternative: bool = False

    def as_alternative(self) -> Alternative:
        shown = self.plan.model_dump(include={"engine", "instance", "shards", "quantize", "env"})
        return Alternative(**shown, needs_export=self.needs_export)


def _without(env: Mapping[str, str], engine: Engine, *settings: str) -> dict[str, str]:
    controlling = {name for name, variable in engine.variables.items() if variable.setting in settings}
    return {name: value for name, value in env.items() if name not in controlling}


def with_shards(plan: ServingPlan, shards: int) -> ServingPlan:
    engine = load_engine(plan.engine)
    env = plan.env
    if "shards" in read_variables(engine, env).settings or shards != engine.default_shard_count(plan.gpus):
        env = with_setting(env, engine, "shards", shards)
    return plan.model_copy(update={"shards": shards, "env": env})


def _environments(plan: ServingPlan, engine: Engine, checkpoint: Checkpoint) -> Iterator[tuple[bool, dict[str, str]]]:
    """Yield the user's variables, then variants with other limits or dtypes, each with whether it is a change."""
    refused = {problem.variable for problem in read_variables(engine, plan.env).problems if problem.kind != "ignored"}
    if engine.record is None:  # This version's flags cannot be judged, so what the asked one refuses is left out.
        asked_problems = read_variables(load_engine(plan.engine), plan.env).problems
        refused |= {problem.variable for problem in asked_problems if problem.kind in UNJUDGED_KINDS}
    prefix = family_of(engine.name).traits.flag_prefix
    known = (name for name in plan.env if name in engine.variables or (prefix and name.startswith(prefix)))
    own = {name: plan.env[name] for name in known if name not in refused}
    own = _without(own, engine, "sharded", "visible_gpus")
    dtypes = [own, _without(own, engine, "dtype", "task")]
    if checkpoint.scans is not None and engine.variable_for("dtype"):
        dtypes.append(with_setting(own, engine, "dtype", "bfloat16"))
    asked = read_variables(engine, own).settings.get("max_total_tokens", 0)
    totals = [asked] * (asked > 1) + [total for total in TOTAL_TOKENS if asked <= 0 or total < asked]
    # Each sequence of a model with recurrent layers takes memory from the start.
    sequences = SEQUENCES if checkpoint.geometry.state_values and engine.record else ()
    seen: list[dict[str, str]] = []
    for total, env in itertools.product([None, *totals], dtypes):
        if total:
            limits = family_of(engine.name).token_settings(total)
            env = _without(env, engine, *(setting for setting in TOKEN_SETTINGS if setting not in limits))
            env = with_settings(env, engine, limits)
        for each in [env, *(with_setting(env, engine, "max_batch_size", count) for count in sequences)]:
            if each not in seen:
                yield bool(seen or refused), each
                seen.append(each)


def nearby_settings(plan: ServingPlan, checkpoint: Checkpoint, *, may_export: bool) -> list[Candidate]:
    """Vary the engine, the export, the quantization and the variables. Each plan has one shard and no hardware."""
    own_traits = family_of(plan.engine).traits
    stored = checkpoint.packing.stored
    names = [plan.engine, *recommended_engines(own_traits.name)]
    for traits in (family.traits for family in all_families()):
        names += recommended_engines(traits.name)[: traits.versions_offered]
    exports = [False, True] if may_export else [False]
    candidates: list[Candidate] = []
    for engine in map(load_engine, dict.fromkeys(names)):
        traits = family_of(engine.name).traits
        moved = set()
        if engine.name != plan.engine:
            moved.add(("version" if traits is own_traits else "family", engine.name))
        if traits.slow_loader and predict_loader(checkpoint, engine) == traits.slow_loader:
            moved.add(("fallback", traits.slow_loader))
        others = traits.load_time_quantizations if stored in (FLOAT, BNB_4BIT, BNB_8BIT) else (stored,)
        quantizations = [q for q in dict.fromkeys([plan.quantize, None, *others]) if not q or q in engine.quantizations]
        environments = list(_environments(plan, engine, checkpoint))
        for exported, quantize, (is_changed, env) in itertools.product(exports, quantizations, environments):
            changes: set[tuple[str, object]] = {*moved, ("export", True)} if exported else {*moved}
            changes |= {("quantize", quantize)} if quantize != quantizations[0] else set()
            changes |= {("env", True)} if is_changed else set()
            if quantize and "quantize" in read_variables(engine, env).settings:
                env = with_setting(env, engine, "quantize", quantize)
            else:
                env = _without(env, engine, "quantize")
            bare = with_shards(ServingPlan(engine=engine.name, quantize=quantize, env=env), 1)
            bare = with_tools(bare, checkpoint, overrules=True) if plan.tools else bare
            candidates.append(Candidate(bare, exported, frozenset(changes), is_alternative=True))
    return candidates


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
        plan = with_shards(self.settings.plan.model_copy(update=self.place.hardware.plan_fields), self.place.shards)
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
    ranked: list[tuple[int, int, int, int, int]] = []
    for where, (hardware, shards, changes) in enumerate(places):
        moved = _distance(changes)
        size = hardware.total_gpu_bytes
        shard_rank = -shards if "instance" in _kinds(changes) else abs(shards - asked.shards)
        ranked += [(distance + moved, size, shard_rank, number, where) for number, distance in enumerate(distances)]
    return [(number, places[where]) for _, _, _, number, where in sorted(ranked)]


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
    is_no_smaller = option.place.hardware.total_gpu_bytes >= chosen.place.hardware.total_gpu_bytes > 0
    return is_no_smaller and (own < other or "instance" not in chosen.kinds)

"""Proposes other serving plans, those with the smallest change first. The suites decide which of them pass."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tunegate.artifact.checkpoint import Checkpoint
from tunegate.artifact.packing import BNB_4BIT, BNB_8BIT, FLOAT
from tunegate.core.findings import Alternative
from tunegate.engines.catalog import Engine, load_engine, recommended_engines
from tunegate.engines.families import all_families, family_of
from tunegate.engines.instances import Hardware, offered_instances
from tunegate.engines.launch import Launch
from tunegate.engines.plan import ServingPlan
from tunegate.engines.variables import read_variables, with_setting

# A higher number means that the change asks more of the user.
DISTANCES = {"shards": 1, "env": 1, "export": 2, "version": 2, "instance": 3, "quantize": 3, "family": 5}
DISTANCES["fallback"] = 3  # The engine's slow loader would serve the model.
MOST_OF_NEAREST_KIND = 3
TOKEN_SETTINGS = ("max_input_tokens", "max_total_tokens", "max_prefill_tokens", "max_batch_tokens", "max_batch_size")
TOTAL_TOKENS = (8192, 4096, 2048, 1024)


@dataclass(frozen=True)
class Candidate:
    plan: ServingPlan
    needs_export: bool = False
    changes: frozenset[tuple[str, object]] = frozenset()
    is_alternative: bool = False

    @property
    def kinds(self) -> frozenset[str]:
        return frozenset(kind for kind, _ in self.changes)

    def as_alternative(self) -> Alternative:
        plan = self.plan
        return Alternative(
            engine=plan.engine,
            instance=plan.instance,
            shards=plan.shards,
            quantize=plan.quantize,
            env=plan.env,
            needs_export=self.needs_export,
        )


def _without(env: Mapping[str, str], engine: Engine, *settings: str) -> dict[str, str]:
    return {name: value for name, value in env.items() if engine.variables[name].setting not in settings}


def with_shards(plan: ServingPlan, shards: int) -> ServingPlan:
    engine = load_engine(plan.engine)
    env = plan.env
    if "shards" in read_variables(engine, env).settings or shards != engine.default_shard_count(plan.gpus):
        env = with_setting(env, engine, "shards", shards)
    return plan.model_copy(update={"shards": shards, "env": env})


def _environments(plan: ServingPlan, engine: Engine, has_values: bool) -> Iterator[tuple[bool, dict[str, str]]]:
    """Yield the user's variables, then variants with other limits or dtypes, each with whether it is a change."""
    refused = {problem.variable for problem in read_variables(engine, plan.env).problems if problem.kind != "ignored"}
    own = {name: value for name, value in plan.env.items() if name in engine.variables and name not in refused}
    own = _without(own, engine, "sharded", "visible_gpus")
    dtypes = [own, _without(own, engine, "dtype", "task")]
    if has_values and engine.variable_for("dtype"):
        dtypes.append(with_setting(own, engine, "dtype", "bfloat16"))
    asked = read_variables(engine, own).settings.get("max_total_tokens", 0)
    totals = [asked] * (asked > 1) + [total for total in TOTAL_TOKENS if asked <= 0 or total < asked]
    seen: list[dict[str, str]] = []
    for total, env in itertools.product([None, *totals], dtypes):
        if total:
            limits = family_of(engine.name).token_settings(total)
            env = _without(env, engine, *(setting for setting in TOKEN_SETTINGS if setting not in limits))
            for setting, tokens in limits.items():
                env = with_setting(env, engine, setting, tokens)
        if env not in seen:
            yield bool(seen or refused), env
            seen.append(env)


def nearby_settings(plan: ServingPlan, checkpoint: Checkpoint, *, may_export: bool) -> list[Candidate]:
    """Vary the engine, the export, the quantization and the variables. Each plan has one shard and no hardware."""
    own_traits = family_of(plan.engine).traits
    stored = checkpoint.packing.stored
    names = [plan.engine, *recommended_engines(own_traits.name)]
    for traits in (family.traits for family in all_families()):
        names += recommended_engines(traits.name)[: traits.versions_offered]
    candidates: list[Candidate] = []
    for engine in map(load_engine, dict.fromkeys(names)):
        traits = family_of(engine.name).traits
        moved = set()
        if engine.name != plan.engine:
            moved.add(("version" if traits is own_traits else "family", engine.name))
        if traits.slow_loader and Launch(checkpoint, ServingPlan(engine=engine.name)).loader == traits.slow_loader:
            moved.add(("fallback", traits.slow_loader))
        others = traits.load_time_quantizations if stored in (FLOAT, BNB_4BIT, BNB_8BIT) else (stored,)
        quantizations = [q for q in dict.fromkeys([plan.quantize, None, *others]) if not q or q in engine.quantizations]
        environments = list(_environments(plan, engine, checkpoint.scans is not None))
        for exported, quantize, (is_changed, env) in itertools.product(
            [False, True][: 1 + may_export], quantizations, environments
        ):
            changes: set[tuple[str, object]] = {*moved, ("export", True)} if exported else {*moved}
            changes |= {("quantize", quantize)} if quantize != quantizations[0] else set()
            changes |= {("env", True)} if is_changed else set()
            is_set_by_variable = "quantize" in read_variables(engine, env).settings
            env = (
                with_setting(env, engine, "quantize", quantize)
                if quantize and is_set_by_variable
                else _without(env, engine, "quantize")
            )
            bare = with_shards(ServingPlan(engine=engine.name, quantize=quantize, env=env), 1)
            candidates.append(Candidate(bare, exported, frozenset(changes), is_alternative=True))
    return candidates


def _total_gpu_bytes(hardware: Hardware) -> int:
    return (hardware.gpus or 0) * (hardware.gpu_memory_bytes or 0)


def place_on_hardware(settings: Sequence[Candidate], asked: ServingPlan) -> Iterator[Candidate]:
    """Try each candidate on the user's hardware and, if its size is known, on other instances.

    The smallest changes come first, and among equal changes the smallest hardware.
    """
    own = asked.hardware
    places = [(own, shards) for shards in range(1, min(asked.shards if own.gpus is None else own.gpus, 64) + 1)]
    places = places or [(own, 1)]
    for other in offered_instances() if own.gpu_memory_bytes or own.instance else ():
        if other.gpus and (other.gpu, other.gpus) != (own.gpu, own.gpus):
            places += [(other, shards) for shards in (other.gpus, other.gpus // 2) if shards]
    needless_exports = {candidate.changes | {("export", True)} for candidate in settings if not candidate.needs_export}

    def moved(hardware: Hardware, shards: int) -> set[tuple[str, object]]:
        if hardware is not own:
            return {("instance", hardware.instance)}
        return {("shards", shards)} if shards != asked.shards else set()

    def order(option: tuple[Candidate, tuple[Hardware, int]]) -> tuple[int, ...]:
        candidate, (hardware, shards) = option
        distance = sum(DISTANCES[kind] for kind, _ in (*candidate.changes, *moved(hardware, shards)))
        return distance, _total_gpu_bytes(hardware), abs(shards - asked.shards) if hardware is own else -shards

    kept = (candidate for candidate in settings if candidate.changes not in needless_exports)
    for candidate, (hardware, shards) in sorted(itertools.product(kept, places), key=order):
        size = None if hardware.instance else hardware.gpu_memory_bytes
        update = {"instance": hardware.instance, "gpus": hardware.gpus, "gpu_memory_bytes": size}
        plan = with_shards(candidate.plan.model_copy(update=update), shards)
        yield replace(candidate, plan=plan, changes=candidate.changes | moved(hardware, shards))


def choose(passing: Sequence[Candidate]) -> list[Candidate]:
    """Keep the passing candidates that are worth showing, in their order."""
    chosen: list[Candidate] = []
    for candidate in passing:
        if not is_needless(candidate, chosen):
            chosen.append(candidate)
    return chosen


def is_needless(candidate: Candidate, chosen: Sequence[Candidate]) -> bool:
    """Return whether the list has a better candidate already, or enough with the same kinds of change.

    The kinds of the first candidate get a few places in the list, and all others get one.
    """
    room = MOST_OF_NEAREST_KIND if not chosen or candidate.kinds == chosen[0].kinds else 1
    is_crowded = sum(other.kinds == candidate.kinds for other in chosen) >= room
    return is_crowded or any(_is_better(other, candidate) for other in chosen)


def _is_better(chosen: Candidate, candidate: Candidate) -> bool:
    """Return whether `candidate` only adds changes to `chosen`, and saves no hardware by them."""
    own = chosen.kinds - {"shards", "instance"}
    other = candidate.kinds - {"shards", "instance"}
    if chosen.changes <= candidate.changes and "instance" not in candidate.kinds - chosen.kinds:
        return True
    if not own <= other:
        return False
    if chosen.plan.instance == candidate.plan.instance:
        return own < other or chosen.plan.engine != candidate.plan.engine
    is_no_smaller = _total_gpu_bytes(candidate.plan.hardware) >= _total_gpu_bytes(chosen.plan.hardware) > 0
    return is_no_smaller and (own < other or "instance" not in chosen.kinds)

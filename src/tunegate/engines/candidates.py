"""Other serving plans to try, from the nearest. This only proposes and orders them: the suites say which pass."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tunegate.artifact.checkpoint import Checkpoint
from tunegate.artifact.packing import BNB_4BIT, BNB_8BIT, FLOAT
from tunegate.core.findings import Alternative
from tunegate.engines.catalog import Engine, load_engine, recommended_engines
from tunegate.engines.instances import Hardware, offered_instances
from tunegate.engines.launch import Launch
from tunegate.engines.plan import ServingPlan
from tunegate.engines.variables import read_variables

# How much each change asks of the user.
DISTANCES = {"shards": 1, "env": 1, "export": 2, "version": 2, "instance": 3, "quantize": 3, "family": 5}
DISTANCES["fallback"] = 3  # TGI's AutoModel serves, but slowly
MOST_OF_NEAREST_KIND = 3
IN_FLIGHT = {"tgi": ("bitsandbytes-nf4", "eetq"), "vllm": ("fp8",), "hf-toolkit": ()}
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


def with_setting(env: Mapping[str, str], engine: Engine, setting: str, value: object) -> dict[str, str]:
    """Under the name that the user chose for it, if any."""
    own = [name for name in env if name in engine.variables and engine.variables[name].setting == setting]
    return {**env, **dict.fromkeys(own or filter(None, [engine.variable_for(setting)]), str(value))}


def with_shards(plan: ServingPlan, shards: int) -> ServingPlan:
    engine, env = load_engine(plan.engine), plan.env
    if "shards" in read_variables(engine, env).settings or shards != engine.shards_unasked(plan.gpus):
        env = with_setting(env, engine, "shards", shards)
    return plan.model_copy(update={"shards": shards, "env": env})


def _environments(plan: ServingPlan, engine: Engine, has_values: bool) -> Iterator[tuple[bool, dict[str, str]]]:
    """Whether each is a change, and its variables: the user's first, then with other limits and another dtype."""
    refused = {fault.variable for fault in read_variables(engine, plan.env).faults if fault.kind != "ignored"}
    own = {name: value for name, value in plan.env.items() if name in engine.variables and name not in refused}
    own = _without(own, engine, "sharded", "visible_gpus")
    dtypes = [own, _without(own, engine, "dtype", "task")]
    if has_values and engine.variable_for("dtype"):
        dtypes.append(with_setting(own, engine, "dtype", "bfloat16"))
    asked = read_variables(engine, own).settings.get("max_total_tokens", 0)
    totals = [asked] * (asked > 1) + [total for total in TOTAL_TOKENS if asked <= 0 or total < asked]
    seen: list[dict[str, str]] = []
    for total, env in itertools.product([None, *totals] if engine.token_defaults else [None], dtypes):
        if total:
            limits = {"max_total_tokens": total}
            if engine.family == "tgi":
                limits |= {"max_input_tokens": total - 1, "max_prefill_tokens": total}
            env = _without(env, engine, *(setting for setting in TOKEN_SETTINGS if setting not in limits))
            for setting, tokens in limits.items():
                env = with_setting(env, engine, setting, tokens)
        if env not in seen:
            yield bool(seen or refused), env
            seen.append(env)


def nearby_settings(plan: ServingPlan, checkpoint: Checkpoint, *, may_export: bool) -> list[Candidate]:
    """Engines, exports, quantizations and variables, on one shard and no hardware."""
    family, stored = load_engine(plan.engine).family, checkpoint.packing.stored
    names = [plan.engine, *recommended_engines(family), *recommended_engines("tgi")[:1], *recommended_engines("vllm")]
    candidates: list[Candidate] = []
    for engine in map(load_engine, dict.fromkeys(names)):
        moved = (
            {("version" if engine.family == family else "family", engine.name)} if engine.name != plan.engine else set()
        )
        if engine.family == "tgi" and Launch(checkpoint, ServingPlan(engine=engine.name)).loader == "auto-model":
            moved.add(("fallback", "auto-model"))
        others = IN_FLIGHT[engine.family] if stored in (FLOAT, BNB_4BIT, BNB_8BIT) else (stored,)
        quantizations = [q for q in dict.fromkeys([plan.quantize, None, *others]) if not q or q in engine.quantizations]
        environments = list(_environments(plan, engine, checkpoint.scans is not None))
        for exported, quantize, (is_changed, env) in itertools.product(
            [False, True][: 1 + may_export], quantizations, environments
        ):
            changes: set[tuple[str, object]] = {*moved, ("export", True)} if exported else {*moved}
            changes |= {("quantize", quantize)} if quantize != quantizations[0] else set()
            changes |= {("env", True)} if is_changed else set()
            names_it = "quantize" in read_variables(engine, env).settings
            env = (
                with_setting(env, engine, "quantize", quantize)
                if quantize and names_it
                else _without(env, engine, "quantize")
            )
            bare = with_shards(ServingPlan(engine=engine.name, quantize=quantize, env=env), 1)
            candidates.append(Candidate(bare, exported, frozenset(changes), is_alternative=True))
    return candidates


def _size(hardware: Hardware) -> int:
    return (hardware.gpus or 0) * (hardware.gpu_memory_bytes or 0)


def everywhere(settings: Sequence[Candidate], asked: ServingPlan) -> Iterator[Candidate]:
    """Each on the asked hardware and, if that has a known size, on other instances. Nearest and smallest first."""
    own = asked.hardware
    places = [(own, shards) for shards in range(1, min(asked.shards if own.gpus is None else own.gpus, 64) + 1)]
    places = places or [(own, 1)]
    for other in offered_instances() if own.gpu_memory_bytes or own.instance else ():
        if other.gpus and (other.gpu, other.gpus) != (own.gpu, own.gpus):
            places += [(other, shards) for shards in (other.gpus, other.gpus // 2) if shards]
    needless = {candidate.changes | {("export", True)} for candidate in settings if not candidate.needs_export}

    def moved(hardware: Hardware, shards: int) -> set[tuple[str, object]]:
        if hardware is not own:
            return {("instance", hardware.instance)}
        return {("shards", shards)} if shards != asked.shards else set()

    def order(option: tuple[Candidate, tuple[Hardware, int]]) -> tuple[int, ...]:
        candidate, (hardware, shards) = option
        distance = sum(DISTANCES[kind] for kind, _ in (*candidate.changes, *moved(hardware, shards)))
        return distance, _size(hardware), abs(shards - asked.shards) if hardware is own else -shards

    kept = (candidate for candidate in settings if candidate.changes not in needless)
    for candidate, (hardware, shards) in sorted(itertools.product(kept, places), key=order):
        size = None if hardware.instance else hardware.gpu_memory_bytes
        update = {"instance": hardware.instance, "gpus": hardware.gpus, "gpu_memory_bytes": size}
        plan = with_shards(candidate.plan.model_copy(update=update), shards)
        yield replace(candidate, plan=plan, changes=candidate.changes | moved(hardware, shards))


def choose(passing: Sequence[Candidate]) -> list[Candidate]:
    chosen: list[Candidate] = []
    for candidate in passing:
        if not is_needless(candidate, chosen):
            chosen.append(candidate)
    return chosen


def is_needless(candidate: Candidate, chosen: Sequence[Candidate]) -> bool:
    """The nearest kind of change gets a few places in the list, and every other kind one."""
    room = MOST_OF_NEAREST_KIND if not chosen or candidate.kinds == chosen[0].kinds else 1
    is_crowded = sum(other.kinds == candidate.kinds for other in chosen) >= room
    return is_crowded or any(_outdoes(other, candidate) for other in chosen)


def _outdoes(chosen: Candidate, candidate: Candidate) -> bool:
    """Whether the candidate only adds changes to one that passes already, and saves no hardware by them."""
    own, other = (one.kinds - {"shards", "instance"} for one in (chosen, candidate))
    if chosen.changes <= candidate.changes and "instance" not in candidate.kinds - chosen.kinds:
        return True
    if not own <= other:
        return False
    if chosen.plan.instance == candidate.plan.instance:
        return own < other or chosen.plan.engine != candidate.plan.engine
    is_no_smaller = _size(candidate.plan.hardware) >= _size(chosen.plan.hardware) > 0
    return is_no_smaller and (own < other or "instance" not in chosen.kinds)

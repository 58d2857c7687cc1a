"""Proposes other settings for a model that is blocked. The suites decide which of them pass."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tunegate.artifact.checkpoint import Checkpoint
from tunegate.artifact.packing import BNB_4BIT, BNB_8BIT, FLOAT
from tunegate.core.findings import Alternative
from tunegate.engines.catalog import Engine, load_engine, recommended_engines
from tunegate.engines.families import all_families, family_of
from tunegate.engines.launch import Launch
from tunegate.engines.plan import ServingPlan
from tunegate.engines.tools import with_tools
from tunegate.engines.variables import read_variables, with_setting

TOKEN_SETTINGS = ("max_input_tokens", "max_total_tokens", "max_prefill_tokens", "max_batch_tokens", "max_batch_size")
UNJUDGED_KINDS = ("flag", "unknown-flag", "switched-on", "refused-option")
TOTAL_TOKENS = (8192, 4096, 2048, 1024)

Changes = frozenset[tuple[str, object]]
"""Each change from the plan that the user asked for is a kind and a new value, such as ("shards", 4)."""


@dataclass(frozen=True)
class Candidate:
    plan: ServingPlan
    needs_export: bool = False
    changes: Changes = frozenset()
    is_alternative: bool = False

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
    controlling = {name for name, variable in engine.variables.items() if variable.setting in settings}
    return {name: value for name, value in env.items() if name not in controlling}


def with_shards(plan: ServingPlan, shards: int) -> ServingPlan:
    engine = load_engine(plan.engine)
    env = plan.env
    if "shards" in read_variables(engine, env).settings or shards != engine.default_shard_count(plan.gpus):
        env = with_setting(env, engine, "shards", shards)
    return plan.model_copy(update={"shards": shards, "env": env})


def _environments(plan: ServingPlan, engine: Engine, has_values: bool) -> Iterator[tuple[bool, dict[str, str]]]:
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
            bare = with_tools(bare, checkpoint, overrules=True) if plan.tools else bare
            candidates.append(Candidate(bare, exported, frozenset(changes), is_alternative=True))
    return candidates

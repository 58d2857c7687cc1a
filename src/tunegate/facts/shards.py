"""Shard feasibility: can this engine version load this model over this many shards, and compute what was trained?"""

import json
from collections.abc import Iterator

from tunegate.artifact.checkpoint import Checkpoint
from tunegate.artifact.layout import Layout
from tunegate.artifact.rope import old_rope_keys, scaling_type
from tunegate.engines import sharding
from tunegate.engines.catalog import Engine, load_engine
from tunegate.engines.plan import ServingPlan
from tunegate.facts import tables
from tunegate.facts.tables import EngineNeed, Facts, NotChecked, Setting


def measure_shards(checkpoint: Checkpoint, plan: ServingPlan) -> Facts:
    engine = load_engine(plan.engine)
    loader, layout = engine.loader(checkpoint.config), checkpoint.layout
    measured = tables.unmeasured("shards", "shard feasibility (it needs the config of a known language model)")
    if checkpoint.config:
        most_shards = plan.shards if sharding.can_shard(checkpoint, engine) else 1
        measured["support"] = [
            tables.EngineSupport(checkpoint.model_type or "unnamed", loader, plan.shards, most_shards)
        ]
    if plan.instance and plan.gpus:
        measured["placement"] = [tables.Placement(plan.instance, plan.gpus, plan.shards)]
    else:
        measured["placement"] = NotChecked("shards against GPUs (no serve.instance is named)")
    if layout:
        sizes = sharding.split_sizes(checkpoint, engine)
        measured["splits"] = [tables.Split(name, size, plan.shards, size % plan.shards) for name, size in sizes.items()]
        settings, needs = list(_rope_settings(checkpoint, engine)), []
        if loader == "native":
            settings += _native_settings(checkpoint, layout, engine)
            needs = list(_native_needs(checkpoint, layout, engine))
        measured["settings"], measured["needs"] = settings, needs

    *fewer, most = map(str, sharding.working_shards(checkpoint, engine, plan.gpus))
    context = {
        "engine": engine.name,
        "model_type": checkpoint.model_type,
        "loader": loader,
        "working_shards": f"{', '.join(fewer)} or {most} shards" if fewer else "1 shard",
    }
    return Facts("shards", measured, context, not_checked=["GPU memory, GPU kernels and token limits"])


def _setting(name: str, kind: str, intended: object, engine_reads: object) -> Setting:
    def show(value: object) -> str:
        return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)

    return Setting(name, kind, show(intended), show(engine_reads))


def _rope_settings(checkpoint: Checkpoint, engine: Engine) -> Iterator[Setting]:
    for key, intended in old_rope_keys(checkpoint.config).items():
        default = 1.0 if key == "partial_rotary_factor" else engine.config_defaults.get(key)
        yield _setting(key, "rope", intended, checkpoint.config.get(key, default))


def _native_settings(checkpoint: Checkpoint, layout: Layout, engine: Engine) -> Iterator[Setting]:
    config, model_type = checkpoint.config, checkpoint.model_type
    meant = {**config, **old_rope_keys(config)}
    if meant.get("partial_rotary_factor") and model_type not in engine.partial_rotary_types:
        yield _setting("partial_rotary_factor", "partial_rotary", meant["partial_rotary_factor"], 1)
    scaling = meant.get("rope_scaling")
    if isinstance(scaling, dict):
        kind = scaling_type(scaling)
        needed = engine.rope_scaling_keys.get(kind)
        lacking = [key for key in needed or [] if key not in scaling]
        applied = "no scaling" if needed is None else f"{kind} without {', '.join(lacking)}" if lacking else kind
        yield _setting("rope_scaling", "rope_scaling", kind, applied)
    if (
        model_type in engine.derived_head_dim_types
        and layout.head_dim
        and layout.hidden_size
        and layout.attention_heads
    ):
        yield _setting("head_dim", "head_dim", layout.head_dim, layout.hidden_size // layout.attention_heads)
    if config.get("num_kv_heads") is not None:
        yield _setting("num_kv_heads", "config", layout.kv_heads, config["num_kv_heads"])
    for key, implied in engine.required_config_keys.get(model_type, {}).items():
        yield _setting(key, "config", config.get(key, implied), config.get(key))
    if model_type in engine.tied_head_types:
        yield _setting("tie_word_embeddings", "head", layout.tied, True)
    head_bias = layout.head.replace(".weight", ".bias")
    if model_type in engine.dropped_head_bias_types and head_bias in checkpoint.tensors:
        yield _setting(head_bias, "head", "added", "left out")


def _native_needs(checkpoint: Checkpoint, layout: Layout, engine: Engine) -> Iterator[EngineNeed]:
    if checkpoint.model_type in engine.explicit_head_types and layout.tied and checkpoint.headers:
        yield EngineNeed(layout.head, "head", 1, len(checkpoint.tensors.get(layout.head, [])))
    if least_layers := engine.least_layers.get(checkpoint.model_type):
        yield EngineNeed("num_hidden_layers", "layers", least_layers, layout.layers)

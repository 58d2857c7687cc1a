"""Measures whether an engine version can load a model over the planned shards, and compute what was trained."""

import json
import math
from collections.abc import Iterator

from tunegate.engines.answer import Answer
from tunegate.engines.catalog import Engine, Loader
from tunegate.engines.config_demands import NO_REPAIR, unmet_demands
from tunegate.engines.families import family_of
from tunegate.engines.loading import sharding, stored_forms
from tunegate.engines.loading.config_differences import Setting, config_readings
from tunegate.engines.loading.loaders import Loading, offers_code
from tunegate.engines.plan import Hardware
from tunegate.engines.settings.variables import Limits, Setup, gpus_per_shard, visible_gpus
from tunegate.gate.facts import Facts, NotChecked, Table
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.packing import FLOAT
from tunegate.stages.check import container_settings, named_files, tables
from tunegate.stages.check.engine_answers import refusals
from tunegate.stages.check.subject import engine_context
from tunegate.stages.check.tables import EngineNeed

# No SageMaker instance has more GPUs than this.
MOST_SHARDS = 8


def measure_shards(
    stored: Checkpoint, setup: Setup, loading: Loading, limits: Limits, answer: Answer, *, worded: bool = True
) -> Facts:
    """Build the tables of the shards suite. `stored` is the model before any override of its config.

    Without `worded`, the context that only messages use is left empty.
    """
    engine = setup.engine
    family = family_of(engine.name)
    shards = setup.plan.shards
    checkpoint = loading.checkpoint
    loader = loading.loader
    measured = tables.SHARDS_SCHEMA.unmeasured("shard feasibility (it needs a readable config.json)")
    named, not_checked = named_files.measure_named(stored, setup, loading, answer)
    measured |= {
        **named,
        "variables": container_settings.variable_problems(setup, loading, answer),
        "placement": _placement(setup),
        "engine_refusals": refusals(answer, "settings", "config", "model", problems=setup.problems),
    }
    if checkpoint.config:
        most_shards = min(shards, sharding.most_shards(engine, loading) or shards)
        is_split = loader != "auto-model" or shards > 1
        has_weights = checkpoint.packing.stored != FLOAT or checkpoint.headers or loading.pickled_weights
        measured |= {
            "support": [tables.EngineSupport(checkpoint.model_type or "unnamed", loader, shards, most_shards)],
            "splits": list(family.splits(checkpoint, setup, loader, shards)) if is_split else [],
            "settings": [
                *_in_effect(_config_settings(checkpoint, engine, loader), limits.total_tokens, answer),
                *family.task_settings(setup, loading),
                *container_settings.tool_settings(checkpoint, setup),
                *(container_settings.quantization_settings(engine, loading) if has_weights else ()),
            ],
            "config_demands": checkpoint.remember(("demands", engine.name), lambda: _demands(checkpoint, engine)),
            "needs": list(_needs(checkpoint, engine)) if loader == "native" else [],
            "head_size": _head_size(checkpoint, engine) if loading.is_paged and setup.hardware.gpus else [],
            "token_limits": limits.bounds,
            "gpu_features": _gpu_features(engine, setup.hardware, loading, limits.input_tokens),
        }
        if engine.nearest_record and loader == "none" and checkpoint.model_type and not answer.covers("config"):
            name = checkpoint.named_class or checkpoint.model_type
            measured["support"] = NotChecked(f"whether {engine.name} has {name} ({engine.nearest_record} has not)")
    context = {
        "model_type": checkpoint.model_type,
        "working_shards": _working_shards(checkpoint, setup, loader) if worded else "",
        "quantize": loading.quantize or "none",
        "own_code": "offered" if offers_code(checkpoint.config) else "none",
        **engine_context(engine, loader, answer),
    }
    not_checked += [*answer.not_checked, *_unjudged(setup, loading, answer), *container_settings.unjudged_tools(setup)]
    return Facts("shards", measured, context, not_checked)


def _unjudged(setup: Setup, loading: Loading, answer: Answer) -> list[str]:
    """Name the settings that only the engine could judge, or a record of its parser that this version lacks."""
    engine = setup.engine
    traits = family_of(engine.name).traits
    lines = []
    if engine.nearest_record:
        lines.append(f"what is new in {engine.name} (it was judged by the record of {engine.nearest_record})")
    if not answer.covers("settings"):
        lacking = (f"{each.variable}, as {each.found}" for each in container_settings.unlisted(setup))
        lines += [f"whether {engine.name} takes {each} ({engine.nearest_record} does not)" for each in lacking]
    if engine.nearest_record and loading.quantize and loading.quantize not in engine.quantizations:
        lines.append(f"whether {engine.name} takes {loading.quantize} ({engine.nearest_record} does not)")
    if engine.record or not traits.can_be_asked:
        return lines
    known = (*engine.variables, *engine.other_variables)
    names = [name for name in setup.plan.env if name.startswith(traits.flag_prefix) and name not in known]
    return [*lines, f"{', '.join(names)} (the flags of {engine.name} are not recorded)"] if names else lines


def _demands(checkpoint: Checkpoint, engine: Engine) -> list[tables.ConfigDemand]:
    rows = []
    for demand in unmet_demands(checkpoint, engine):
        if demand.repair is NO_REPAIR:
            fix = "Correct it in config.json."
        else:
            edit = "Remove it" if demand.repair is None else f"Set it to {json.dumps(demand.repair)}"
            fix = f"{edit} in config.json" + ("." if checkpoint.failures else ", or run tunegate export.")
        key = ".".join(demand.keys)
        rows.append(tables.ConfigDemand(key, demand.kind, demand.needed, json.dumps(demand.found), fix))
    return rows


def _working_shards(checkpoint: Checkpoint, setup: Setup, loader: Loader) -> str:
    """Name the shard counts that divide the model evenly. Remedies quote them, but only the suites say what passes."""

    def divides(shards: int) -> bool:
        splits = family_of(setup.engine.name).splits(checkpoint, setup, loader, shards)
        return not any(split.remainder for split in splits if split.dimension != "vocab_size")

    *fewer, most = map(str, [1, *filter(divides, range(2, (setup.hardware.gpus or MOST_SHARDS) + 1))])
    return f"{', '.join(fewer)} or {most} shards" if fewer else "1 shard"


def _placement(setup: Setup) -> Table:
    hardware = setup.hardware
    needed = setup.plan.shards * gpus_per_shard(setup.settings)
    if hardware.gpus is None:
        return NotChecked("shards against GPUs (no hardware is named)")
    if family_of(setup.engine.name).traits.runs_on_cpu:
        return []
    place = hardware.instance or "this machine"
    visible = visible_gpus(setup.settings)
    if visible and visible < hardware.gpus:
        return [tables.Placement(f"the container on {place}", visible, needed)]
    return [tables.Placement(place, hardware.gpus, needed)]


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**63 else number


def _config_settings(checkpoint: Checkpoint, engine: Engine, loader: Loader) -> list[Setting]:
    def show(value: object) -> str:
        # Whole floats are written as integers, even inside a mapping, so that 32.0 and 32 compare equal.
        return json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)

    def measure() -> list[Setting]:
        readings = config_readings(checkpoint, engine, loader)
        return [Setting(name, kind, show(intended), show(reads)) for name, kind, intended, reads in readings]

    return checkpoint.remember(("readings", engine.name, loader), measure)


def _in_effect(rows: list[Setting], total_tokens: int | None, answer: Answer) -> list[Setting]:
    # A window changes nothing while no request is longer.
    rows = [row for row in rows if row.kind != "window" or (total_tokens or math.inf) > float(row.engine_reads)]
    # The keys of this kind keep the model from loading, so an engine that has loaded it had no need of them.
    return [row for row in rows if row.kind != "config"] if "weights" in answer.passed else rows


def _needs(checkpoint: Checkpoint, engine: Engine) -> Iterator[EngineNeed]:
    """List what the engine's own code needs of a model, and transformers does not."""
    layout = checkpoint.layout
    if layout is None:
        return
    if least_layers := engine.least_layers.get(checkpoint.model_type):
        yield EngineNeed("num_hidden_layers", "layers", least_layers, layout.geometry.layers)
    if checkpoint.headers and checkpoint.model_type in engine.explicit_head_types and layout.tied:
        yield EngineNeed(layout.head, "head", 1, len(checkpoint.tensors.get(layout.head, [])))
    if checkpoint.headers and (buffer := engine.stored_buffers.get(checkpoint.model_type)):
        yield EngineNeed(buffer, "buffer", 1, len(checkpoint.tensors.get(buffer, [])))
    if checkpoint.headers and engine.needs_shared_key_norms and layout.geometry.shared_layers:
        norms = [layout.bare(name) for name in checkpoint.tensors if name.endswith("k_norm.weight")]
        for name in (f"{module}k_norm.weight" for module in stored_forms.shared_layers(layout)):
            yield EngineNeed(name, "shared norm", 1, norms.count(layout.bare(name)))


def _head_size(checkpoint: Checkpoint, engine: Engine) -> list[tables.HeadSize]:
    size = checkpoint.geometry.head_dim
    nearest = min(sorted(engine.head_sizes), key=lambda other: abs(other - size), default=None)
    return [tables.HeadSize("head_dim", size, nearest)] if size and nearest else []


def _gpu_features(engine: Engine, hardware: Hardware, loading: Loading, input_tokens: int | None) -> Table:
    capability = hardware.capability
    if capability is None:
        return [] if hardware.gpus == 0 else NotChecked("GPU capability (no instance is named)")
    window = loading.checkpoint.config.get("sliding_window")
    used = {
        "attention kernels": True,
        "bfloat16": loading.dtype == "bfloat16",
        "logit soft-capping": loading.checkpoint.config.get("attn_logit_softcapping"),
        "a sliding window": type(window) is int and 0 < window < (input_tokens or 0),
    }
    least = {feature: bound for feature, bound in engine.capabilities.items() if loading.is_paged and used[feature]}
    if (quantization := engine.quantization(loading.quantize)) and quantization.capability:
        least[f"{loading.quantize} kernels"] = quantization.capability
    gpu = hardware.gpu or "GPU"
    rows = [
        tables.GpuFeature(feature, "least", gpu, capability, bound, round(capability - bound, 1))
        for feature, bound in least.items()
    ]
    bounds: dict[tables.Bounding, float | None] = {
        "newest": engine.newest_capability,
        "newest built": engine.newest_built_capability,
    }
    for kind, newest in bounds.items():
        if newest:
            rows.append(tables.GpuFeature("GPU code", kind, gpu, capability, newest, round(newest - capability, 1)))
    return rows

"""Config values beside what an engine reads in their place. The checks report these, and export mends them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tunegate.artifact.checkpoint import CONFIG, Checkpoint
from tunegate.artifact.rope import meant_rope_scaling, old_rope_keys, scaling_type
from tunegate.core.formulas import compute
from tunegate.engines.catalog import ANY_TYPE, Engine, Loader, covers

TYPE_KEYS = ("type", "rope_type")


class Reading(NamedTuple):
    setting: str
    kind: str
    """Those of the kinds `rope` and `config` are mended by writing `intended` into config.json."""
    intended: Any
    engine_reads: Any


def config_readings(checkpoint: Checkpoint, engine: Engine, loader: Loader) -> Iterator[Reading]:
    config, model_type = checkpoint.config, checkpoint.model_type
    own_code = loader == "native" or engine.family == "vllm"
    old_keys = old_rope_keys(config)
    if not engine.library.reads_rope_parameters:
        defaults = engine.library.config_defaults[ANY_TYPE] | engine.library.config_defaults.get(model_type, {})
        defaults |= engine.config_defaults.get(model_type, {}) if own_code else {}
        for key, intended in old_keys.items():
            if not (key == "rope_scaling" and engine.reads_nested_scaling):
                yield Reading(key, "rope", intended, config.get(key, defaults.get(key)))
        if config.get("scale_decoder_outputs") is False:  # how transformers 5 marks a T5 whose head is its own
            yield Reading("tie_word_embeddings", "config", False, config.get("tie_word_embeddings", True))
    if loader == "none" or CONFIG in checkpoint.failures:
        return
    if isinstance(text := config.get("text_config"), dict) and (scaling := meant_rope_scaling(text)):
        yield from (r for r in _scaling(scaling, checkpoint, engine, own_code) if r.kind == "rope_scaling")
    if scaling := meant_rope_scaling(config):
        yield from _scaling(scaling, checkpoint, engine, own_code)
    if not own_code:
        if (sizes := checkpoint.geometry).heads and model_type in engine.library.derived_head_dim_types:
            yield Reading("head_dim", "head_dim", sizes.head_dim, sizes.hidden // sizes.heads)
        return
    share = (config | old_keys).get("partial_rotary_factor")
    if (
        share
        and checkpoint.layout
        and checkpoint.layout.formulas
        and not covers(engine.partial_rotary_types, model_type)
    ):
        yield Reading("partial_rotary_factor", "partial_rotary", share, 1)
    if checkpoint.geometry.heads:
        yield from _quirks(checkpoint, engine)


def _scaling(scaling: Mapping[str, Any], checkpoint: Checkpoint, engine: Engine, own_code: bool) -> Iterator[Reading]:
    kind, model_type = scaling_type(scaling), checkpoint.model_type
    applied = engine.rope_scaling_keys if own_code else engine.library.rope_scaling_keys
    if not own_code and (model_type not in engine.library.causal_types or kind == "default"):
        return  # the model's own code reads it
    if kind == "default" and kind not in applied:
        yield Reading("rope_scaling", "config", None, scaling)
    elif kind not in applied or (not own_code and model_type in engine.library.unscaled_rope_types):
        yield Reading("rope_scaling", "rope_scaling", kind, "no scaling")
    elif lacking := [key for key in applied[kind] if key not in scaling]:
        yield Reading("rope_scaling", "rope_scaling", kind, f"{kind} without {', '.join(lacking)}")
    else:
        yield Reading("rope_scaling", "rope_scaling", kind, kind)
        spelling = engine.rope_type_keys.get(model_type) or engine.rope_type_keys.get(ANY_TYPE)
        parameters = {key: value for key, value in scaling.items() if key not in TYPE_KEYS}
        wanted = dict(scaling)
        if spelling == "not both" and all(key in scaling for key in TYPE_KEYS):
            wanted = parameters | {"rope_type": kind}
        elif spelling in ("type", "only type"):
            # Where it must be rewritten anyway, it gets the form that transformers before 4.43 reads too.
            wanted = (wanted if spelling == "type" and "type" in scaling else parameters) | {"type": kind}
        yield Reading("rope_scaling", "config", wanted, scaling)


def _quirks(checkpoint: Checkpoint, engine: Engine) -> Iterator[Reading]:
    layout, scaling = checkpoint.layout, meant_rope_scaling(checkpoint.config)
    values = {
        "s": scaling,
        "rope": scaling_type(scaling),
        "tied": layout.tied if layout else checkpoint.config.get("tie_word_embeddings", True),
        "c": checkpoint.config,
        "named_class": checkpoint.named_class,
        "g": checkpoint.geometry,
        "q": checkpoint.packing,
        "layout": layout,
        "stored": checkpoint.tensors,
    }
    for quirk in engine.quirks:
        if (quirk.types is None or checkpoint.model_type in quirk.types) and compute(quirk.when, values):
            yield Reading(quirk.setting, quirk.kind, compute(quirk.intended, values), compute(quirk.reads, values))

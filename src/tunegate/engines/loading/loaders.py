"""What an engine loads of a model, and the steps in working that out which several families share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunegate.engines.catalog import Engine, Loader
from tunegate.engines.plan import Dtype
from tunegate.engines.settings.variables import json_object
from tunegate.model.checkpoint import Checkpoint, indexed_files
from tunegate.model.lora.adapter import Adapter
from tunegate.model.packing import FLOAT, Packing
from tunegate.model.weights.headers import SINGLE_FILE

PICKLED_WEIGHTS = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")
MAX_STOP_TOKENS = 1000
DTYPES: dict[str, Dtype] = {
    **dict.fromkeys(("float16", "half"), "float16"),
    **dict.fromkeys(("float32", "float"), "float32"),
    "bfloat16": "bfloat16",
}


class Unmerged(NamedTuple):
    """An adapter that is served on top of the model."""

    label: str
    adapter: Adapter | None
    """It is None if only the server can see its files."""
    is_declared_fused: bool = False


@dataclass(frozen=True, kw_only=True)
class Loading:
    """What an engine would load: which files, with which code, and in which form."""

    checkpoint: Checkpoint
    """This is the model with only the safetensors files that the engine reads."""
    pickled_weights: Sequence[str]
    fetches_from_hub: bool
    """Whether the container downloads the model itself. The files being checked may be a copy of it."""
    towers: tuple[str, ...]
    loader: Loader
    trusts_remote_code: bool
    is_paged: bool
    quantize: str | None
    """This is the quantization that the plan names, or else the one that the engine detects in config.json."""
    dtype: Dtype
    measured_weights_bytes: int | None
    """The real engine put this much on each GPU, if it was asked."""
    adapters: Sequence[Unmerged] = ()


def offers_code(document: Mapping[str, Any]) -> bool:
    """Return whether a config names a language model class in the model's own Python files."""
    auto_map = document.get("auto_map")
    return isinstance(auto_map, dict) and not auto_map.keys().isdisjoint(
        ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM")
    )


def has_trusted_code(model: Checkpoint, trusts_remote_code: bool) -> bool:
    """Return whether the model brings its own code and the settings allow the engine to run it."""
    return trusts_remote_code and bool(model.model_type) and offers_code(model.config)


def auto_model_loader(model: Checkpoint, engine: Engine, has_code: bool) -> Loader:
    """Return `auto-model` if the image's transformers can load the model, and otherwise `none`."""
    model_type = model.model_type
    is_causal = model_type in engine.library.causal_types
    can_load = (
        (is_causal and ("causal types" in engine.auto_model_for or model_type in engine.native_types))
        or (has_code and "own code" in engine.auto_model_for)
        or model_type in engine.library.seq2seq_types
    )
    return "auto-model" if can_load else "none"


def top_level_safetensors(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.files.sizes if name.endswith(".safetensors") and "/" not in name]


def files_of_index(checkpoint: Checkpoint) -> list[str]:
    return checkpoint.remember("indexed files", lambda: sorted(indexed_files(checkpoint.index)))


def transformers_weight_files(checkpoint: Checkpoint) -> list[str]:
    """Return the single weight file if there is one, and otherwise the files that the index names."""
    return [SINGLE_FILE] if SINGLE_FILE in checkpoint.files.sizes else files_of_index(checkpoint)


def chosen_quantization(packing: Packing, engine: Engine, planned: str | None) -> str | None:
    if engine.obeys_declared_quantization:
        return planned or {"fbgemm_fp8": "fp8"}.get(packing.declared or "", packing.declared)
    return planned or engine.detected_quantizations.get(packing.declared or "")


def weight_formats(engine: Engine, loading: Loading) -> tuple[str, ...]:
    """List the formats in which the weights may be stored."""
    if not engine.uses_own_code(loading.loader):
        return engine.transformers_formats
    packing = loading.checkpoint.packing
    quantization = engine.quantization(loading.quantize)
    takes = quantization.takes if quantization else (FLOAT,)
    if not takes:
        return (packing.stored,)
    if engine.obeys_declared_quantization and quantization:
        return tuple(form for form in takes if (form == FLOAT) != packing.described) or takes
    return takes


def saved_dtype(model: Checkpoint) -> Dtype:
    return DTYPES.get(model.declared_dtype, "float32")


def configured_stop_tokens(model: Checkpoint) -> list[int]:
    """List the stop tokens that the model's files name, up to a number that keeps a damaged file cheap to check."""
    return model.stop_token_ids[:MAX_STOP_TOKENS]


def active_towers(model: Checkpoint, engine: Engine, settings: Mapping[str, Any]) -> tuple[str, ...]:
    """List the model's towers that the settings leave on. A tower is off only if each of its media is."""
    if settings.get("text_only") or "vision_config" not in model.config:
        return ()
    media = {"vision": {"image"} if model.model_type in engine.image_only_types else {"image", "video"}}
    if model.config.get("audio_config"):
        media["audio"] = {"audio"}
    switched_off = _media_limited_to_zero(settings.get("media_limits", "{}"))
    return tuple(tower for tower, own in media.items() if own - switched_off)


def _media_limited_to_zero(text: str) -> set[str]:
    """Read vLLM's limits for each prompt, in which a medium has a count, or options that include its count."""
    limits = json_object(text)
    return {name for name, limit in limits.items() if (limit.get("count") if isinstance(limit, dict) else limit) == 0}


def builds_towers(checkpoint: Checkpoint, engine: Engine) -> bool:
    """Return whether the engine is known to build the active towers, and then to load the model's processor."""
    classes = engine.record["multimodal_architectures"] if engine.record else ()
    return checkpoint.named_class in classes and not checkpoint.is_in_mistral_format

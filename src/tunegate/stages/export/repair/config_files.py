"""Rewrites a model's JSON files so that the engine's older libraries read in them what transformers 5 does."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tunegate.core.errors import StageFailed
from tunegate.engines.catalog import Engine
from tunegate.engines.config_demands import NO_REPAIR, unmet_demands
from tunegate.engines.loading.config_differences import config_readings
from tunegate.engines.prediction import predict_loader
from tunegate.engines.settings import prompts
from tunegate.model.architecture.config_values import has_old_form, old_rope_keys
from tunegate.model.architecture.layout import text_part
from tunegate.model.architecture.meta_model import has_transformers, read_config
from tunegate.model.checkpoint import CONFIG, GENERATION_CONFIG, TEMPLATE_JSON, TOKENIZER_CONFIG, Checkpoint, Document

Edit = tuple[str, str, Any]
"""An edit names a file, a key and its new value. A value of None removes the key."""

NULL_KEYS = ("sliding_window",)  # These are set to null, because without them a default would apply.
OLDER_CLASS_NAMES = {"TokenizersBackend": "PreTrainedTokenizerFast"}  # Every version reads the older name.
# These keys follow the exported weights, or mean nothing to the model's answers.
FREE_KEYS = (
    *("architectures", "dtype", "torch_dtype", "quantization_config", "compression_config", "tie_word_embeddings"),
    *("vocab_size", "scale_decoder_outputs", "use_cache"),
)


def repair_documents(
    checkpoint: Checkpoint, engine: Engine, stop_tokens: Sequence[int], config_edits: Mapping[str, Any]
) -> tuple[dict[str, Document], list[str]]:
    """Return the JSON files as they should be served, and a line that describes each change.

    `config_edits` are the changes to config.json that the exported weights require.
    """
    documents = copy.deepcopy(dict(checkpoint.documents))
    changes = []
    config = {key: value for _, key, value in _config(checkpoint, engine)} | dict(config_edits)
    if (text := text_part(checkpoint.config)) is not checkpoint.config:
        text = dict(config.get("text_config", text))
        text |= {"tie_word_embeddings": False} if "tie_word_embeddings" in config_edits else {}
        if not config_edits.get("quantization_config", True):
            text.pop("quantization_config", None)
        config["text_config"] = text
    edits = (
        *((CONFIG, *edit) for edit in config.items() if checkpoint.config),
        *_tokenizer(checkpoint, engine),
        *_stop_tokens(checkpoint, stop_tokens),
    )
    for file, key, value in edits:
        document = documents.get(file, {})
        if document.get(key) != value or (value is None and (key in document) != (key in NULL_KEYS)):
            changes.append(_apply(documents.setdefault(file, {}), file, (key,), value))
    # These come last, because the keys that were added for older libraries must meet the demands too.
    for demand in unmet_demands(replace(checkpoint, documents=documents), engine):
        if demand.repair is not NO_REPAIR:
            change = _apply(documents[CONFIG], CONFIG, demand.keys, demand.repair)
            if demand.repair is None and demand.keys[0] not in checkpoint.config:
                changes = [line for line in changes if not line.startswith(f"{CONFIG}: set {demand.keys[0]}")]
            else:
                changes.append(change)
    # Whether BOS is added twice depends on the repaired tokenizer class.
    for file, key, value in _template(replace(checkpoint, documents=documents), engine):
        if documents.get(file, {}).get(key) != value:
            changes.append(_apply(documents.setdefault(file, {}), file, (key,), value))
    return documents, changes


def _apply(document: Document, file: str, keys: Sequence[str], value: Any) -> str:
    """Set or remove the value that the keys lead to, and describe the change."""
    for key in keys[:-1]:
        document = document[key]
    if value is None and keys[-1] not in NULL_KEYS:
        del document[keys[-1]]
        return f"{file}: removed {'.'.join(keys)}"
    document[keys[-1]] = value
    shown = json.dumps(value)
    return f"{file}: set {'.'.join(keys)}" + (f" to {shown}" if len(shown) <= 60 else "")


def _config(checkpoint: Checkpoint, engine: Engine) -> Iterator[Edit]:
    config = checkpoint.config
    layout = checkpoint.layout
    text = text_part(config)
    is_studied = layout is not None and engine.knows_quirks_of(checkpoint.model_type)
    # The studied types get the old keys for every engine, so that one export serves on many of them.
    if (not engine.library.reads_rope_parameters or is_studied) and has_old_form(text):
        old_keys = old_rope_keys(text)
        for key, value in (old_keys if text is config else {"text_config": {**text, **old_keys}}).items():
            yield CONFIG, key, value
    if "dtype" in config:
        yield CONFIG, "torch_dtype", config["dtype"]
    # FSDP renames the class, and a model that was saved without its head names another class.
    if layout and (is_studied or checkpoint.named_class in ("", f"FSDP{layout.architecture}")):
        yield CONFIG, "architectures", [layout.architecture]
    if "_sliding_window_pattern" in config:
        yield CONFIG, "sliding_window_pattern", config["_sliding_window_pattern"]
    loader = predict_loader(checkpoint, engine)
    for reading in config_readings(checkpoint, engine, loader):
        if reading.kind in ("config", "window") and reading.intended != reading.engine_reads:
            yield CONFIG, reading.setting, reading.intended


def _tokenizer(checkpoint: Checkpoint, engine: Engine) -> Iterator[Edit]:
    settings = checkpoint.tokenizer_config
    if known_class := OLDER_CLASS_NAMES.get(str(settings.get("tokenizer_class"))):
        yield TOKENIZER_CONFIG, "tokenizer_class", known_class
    if isinstance(extra := settings.get("extra_special_tokens"), list):
        present = present if isinstance(present := settings.get("additional_special_tokens"), list) else []
        added = [token for token in extra if token not in present]
        yield TOKENIZER_CONFIG, "additional_special_tokens", present + added
        yield TOKENIZER_CONFIG, "extra_special_tokens", None
    if prompts.is_rebuilt(checkpoint, engine) and checkpoint.tokenizer and checkpoint.special_token("eos_token"):
        yield TOKENIZER_CONFIG, "tokenizer_class", OLDER_CLASS_NAMES["TokenizersBackend"]
        is_added = checkpoint.tokenizer.step("pre_tokenizer").get("add_prefix_space")
        yield TOKENIZER_CONFIG, "add_prefix_space", is_added
    elif prompts.loses_prefix_space(checkpoint, engine):
        yield TOKENIZER_CONFIG, "add_prefix_space", True
    if prompts.loses_spaces(checkpoint, engine):
        yield TOKENIZER_CONFIG, "tokenizer_class", OLDER_CLASS_NAMES["TokenizersBackend"]
    # Only a model that was trained here still lacks the token by now, and training went without it.
    if prompts.missing_bos(checkpoint, engine):
        yield TOKENIZER_CONFIG, "add_bos_token", False
    length = settings.get("model_max_length")
    positions = checkpoint.geometry.positions
    if engine.obeys_model_max_length and type(length) is int and length < positions:
        yield TOKENIZER_CONFIG, "model_max_length", positions


def _template(checkpoint: Checkpoint, engine: Engine) -> Iterator[Edit]:
    if prompts.meant_template(checkpoint):
        repaired = prompts.repaired_template(checkpoint, engine)
        yield TOKENIZER_CONFIG, "chat_template", repaired
        if TEMPLATE_JSON in checkpoint.documents:
            yield TEMPLATE_JSON, "chat_template", repaired


def served_stop_tokens(checkpoint: Checkpoint) -> list[int]:
    own = [] if checkpoint.eos_token_id is None else [checkpoint.eos_token_id]
    return list(dict.fromkeys(checkpoint.stop_token_ids + own))


def _stop_tokens(checkpoint: Checkpoint, trained: Sequence[int]) -> Iterator[Edit]:
    # transformers stops at the tokens in generation_config.json. TGI does so only if they are written as a list.
    stops = list(dict.fromkeys([*served_stop_tokens(checkpoint), *trained]))
    if set(ending := prompts.turn_end_tokens(checkpoint)).isdisjoint(stops):
        stops += ending[:1]
    if len(stops) > 1 or stops != checkpoint.stop_token_ids:
        yield GENERATION_CONFIG, "eos_token_id", stops


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """Yield each key whose value differs between two readings of a config. A key that only `after` has is no change."""
    for key, value in before.items():
        other = after.get(key)
        if isinstance(value, dict) and isinstance(other, dict):
            yield from () if key in FREE_KEYS else (f"{key}.{inner}" for inner in differences(value, other))
        elif key not in FREE_KEYS and value is not None and value != other and (key, other) != ("type", None):
            yield key


def _reading(config: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(read_config(config).to_dict())
    except Exception:  # A class may refuse a config in any way, and an unknown type has no reading.
        return {}


def require_same_meaning(source: Checkpoint, repaired: Mapping[str, Any]) -> None:
    """Raise StageFailed if transformers reads the repaired config differently from the source's.

    Repairs that tests already compare are not compared again, which saves the import of transformers.
    """
    is_tested = source.layout is not None and source.layout.known.tested_repairs
    keys = {*source.config, *repaired}.difference(FREE_KEYS)
    if is_tested or not has_transformers() or all(source.config.get(key) == repaired.get(key) for key in keys):
        return
    if changed := list(differences(_reading(source.config), _reading(repaired))):
        message = f"This engine needs a repair of the config that would change the meaning of {', '.join(changed[:5])}."
        raise StageFailed.of("export.config", CONFIG, message, "Export for a newer engine, which reads it as it is.")

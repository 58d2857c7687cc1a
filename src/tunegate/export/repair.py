"""Rewrites a model's JSON files so that the engine's older libraries read in them what transformers 5 does."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tunegate.artifact.checkpoint import (
    CONFIG,
    GENERATION_CONFIG,
    TEMPLATE_JSON,
    TOKENIZER_CONFIG,
    Checkpoint,
    Document,
)
from tunegate.artifact.rope import old_rope_keys
from tunegate.artifact.template import for_serving
from tunegate.engines.catalog import Engine
from tunegate.engines.demands import NO_REPAIR, unmet_demands
from tunegate.engines.families import family_of
from tunegate.engines.launch import Launch
from tunegate.engines.plan import ServingPlan
from tunegate.engines.readings import config_readings

Edit = tuple[str, str, Any]
"""An edit names a file, a key and its new value. A value of None removes the key."""

OLDER_CLASS_NAMES = {"TokenizersBackend": "PreTrainedTokenizerFast"}  # Every version reads the older name.


def repair_documents(
    checkpoint: Checkpoint, engine: Engine, stop_tokens: Sequence[int], config_edits: Mapping[str, Any]
) -> tuple[dict[str, Document], list[str]]:
    """Return the JSON files as they should be served, and a line that describes each change.

    `config_edits` are the changes to config.json that the exported weights require.
    """
    documents = copy.deepcopy(dict(checkpoint.documents))
    changes = []
    config = {key: value for _, key, value in _config(checkpoint, engine)} | dict(config_edits)
    edits = (
        *((CONFIG, *edit) for edit in config.items() if checkpoint.config),
        *_tokenizer(checkpoint, engine),
        *_stop_tokens(checkpoint, stop_tokens),
    )
    for file, key, value in edits:
        if documents.get(file, {}).get(key) != value or (value is None and key in documents.get(file, {})):
            changes.append(_apply(documents.setdefault(file, {}), file, (key,), value))
    # These come last, because the keys that were added for older libraries must meet the demands too.
    for demand in unmet_demands(replace(checkpoint, documents=documents), engine):
        if demand.repair is not NO_REPAIR:
            change = _apply(documents[CONFIG], CONFIG, demand.keys, demand.repair)
            if demand.repair is None and demand.keys[0] not in checkpoint.config:
                changes = [line for line in changes if not line.startswith(f"{CONFIG}: set {demand.keys[0]}")]
            else:
                changes.append(change)
    return documents, changes


def _apply(document: Document, file: str, keys: Sequence[str], value: Any) -> str:
    """Set or remove the value that the keys lead to, and describe the change."""
    for key in keys[:-1]:
        document = document[key]
    if value is None:
        del document[keys[-1]]
        return f"{file}: removed {'.'.join(keys)}"
    document[keys[-1]] = value
    shown = json.dumps(value)
    return f"{file}: set {'.'.join(keys)}" + (f" to {shown}" if len(shown) <= 60 else "")


def _config(checkpoint: Checkpoint, engine: Engine) -> Iterator[Edit]:
    config = checkpoint.config
    for key, value in old_rope_keys(config).items():
        yield CONFIG, key, value
    if "dtype" in config:
        yield CONFIG, "torch_dtype", config["dtype"]
    # FSDP renames the class, and a model that was saved without its head names another class.
    if checkpoint.layout and checkpoint.layout.formulas:
        yield CONFIG, "architectures", [checkpoint.layout.architecture]
    if "_sliding_window_pattern" in config:
        yield CONFIG, "sliding_window_pattern", config["_sliding_window_pattern"]
    loader = Launch(checkpoint, ServingPlan(engine=engine.name)).loader
    for reading in config_readings(checkpoint, engine, loader):
        if reading.kind == "config" and reading.intended != reading.engine_reads:
            yield CONFIG, reading.setting, reading.intended


def _tokenizer(checkpoint: Checkpoint, engine: Engine) -> Iterator[Edit]:
    settings = checkpoint.tokenizer_config
    if known_class := OLDER_CLASS_NAMES.get(str(settings.get("tokenizer_class"))):
        yield TOKENIZER_CONFIG, "tokenizer_class", known_class
    if isinstance(extra := settings.get("extra_special_tokens"), list):
        present = present if isinstance(present := settings.get("additional_special_tokens"), list) else []
        yield (
            TOKENIZER_CONFIG,
            "additional_special_tokens",
            present + [token for token in extra if token not in present],
        )
        yield TOKENIZER_CONFIG, "extra_special_tokens", None
    if template := checkpoint.chat_template or checkpoint.documents.get(TEMPLATE_JSON, {}).get("chat_template"):
        features = family_of(engine.name).template_features(engine)
        yield TOKENIZER_CONFIG, "chat_template", for_serving(template, features)


def served_stop_tokens(checkpoint: Checkpoint) -> list[int]:
    own = [] if checkpoint.eos_token_id is None else [checkpoint.eos_token_id]
    return list(dict.fromkeys(checkpoint.stop_token_ids + own))


def _stop_tokens(checkpoint: Checkpoint, trained: Sequence[int]) -> Iterator[Edit]:
    # transformers stops at the tokens in generation_config.json. TGI does so only if they are written as a list.
    stops = list(dict.fromkeys([*served_stop_tokens(checkpoint), *trained]))
    if len(stops) > 1 or stops != checkpoint.stop_token_ids:
        yield GENERATION_CONFIG, "eos_token_id", stops

"""Applies `--hf-overrides` to a model's config, so that every rule judges the model that the engine would build."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tunegate.engines.settings.variables import Setup, json_object
from tunegate.model.checkpoint import CONFIG, Checkpoint, expected_layout
from tunegate.model.documents import check_usual_keys

ROPE_KEYS = ("rope_parameters", "rope_scaling")


def given_overrides(setup: Setup) -> dict[str, Any]:
    return json_object(setup.settings.get("config_overrides", ""))


def _updated(config: Mapping[str, Any], overrides: Mapping[str, Any], *, is_nested: bool = False) -> dict[str, Any]:
    """Follow `_apply_dict_overrides` in vLLM's config/model.py, which merges only inside a nested config."""
    updated = dict(config)
    for given, value in overrides.items():
        key = given
        if is_nested and given in ROPE_KEYS:  # Both name one dict, which transformers takes from rope_scaling first.
            key = next(filter(config.get, reversed(ROPE_KEYS)), given)
        old = config.get(key)
        is_part = is_nested or (key.endswith("_config") and key != "quantization_config")
        if is_part and isinstance(old, dict) and isinstance(value, dict):
            updated[key] = _updated(old, value, is_nested=True)
        else:
            updated[key] = value
    return updated


def _with_one_rope(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """To transformers 5 the two keys for RoPE are one, so an override of either replaces both."""
    if named := [key for key in ROPE_KEYS if key in overrides]:
        return {key: value for key, value in config.items() if key not in ROPE_KEYS or key == named[-1]}
    return config


def with_overrides(model: Checkpoint, setup: Setup) -> Checkpoint:
    overrides = given_overrides(setup)
    if not overrides or not model.config or CONFIG in model.failures:
        return model

    def apply() -> Checkpoint:
        config = _with_one_rope(_updated(model.config, overrides), overrides)
        changed = replace(model, documents={**model.documents, CONFIG: config})
        try:
            check_usual_keys(config)
            changed.checked_packing()
            return replace(changed, layout=expected_layout(changed))
        except ValueError as error:
            return replace(model, failures={**model.failures, "--hf-overrides": str(error)})

    return model.remember(("overrides", setup.settings["config_overrides"]), apply)


def changed_keys(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield each key that the overrides change, with its old and its new value."""
    for key, value in overrides.items():
        old = config.get(key)
        if key.endswith("_config") and isinstance(old, dict) and isinstance(value, dict):
            yield from ((f"{key}.{inner}", before, after) for inner, before, after in changed_keys(old, value))
        elif old != value:
            yield key, old, value

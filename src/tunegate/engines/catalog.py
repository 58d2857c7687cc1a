"""Engine and instance knowledge, read from configs/engines/."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

from packaging.version import Version

from tunegate.config.strict import StrictModel
from tunegate.config.yaml_file import read_yaml
from tunegate.shipped import CONFIGS

DEFAULT_ENGINE = "tgi:3.3.6"
FAMILIES = ("tgi",)

Loader = Literal["native", "transformers", "auto-model", "none"]


class Engine(StrictModel):
    """One version of an engine. The data file explains each fact."""

    name: str
    native_types: frozenset[str]
    transformers_backend_types: frozenset[str]
    auto_model_types: frozenset[str]
    auto_model_when_set: dict[str, str]
    unshardable_types: frozenset[str]
    copied_kv_head_types: frozenset[str]
    bare_name_types: frozenset[str]
    explicit_head_types: frozenset[str]
    tied_head_types: frozenset[str]
    dropped_head_bias_types: frozenset[str]
    derived_head_dim_types: frozenset[str]
    partial_rotary_types: frozenset[str]
    least_layers: dict[str, int]
    required_config_keys: dict[str, dict[str, str]]
    config_defaults: dict[str, float]
    rope_scaling_keys: dict[str, list[str]]
    tokenizer_class_names: dict[str, str]
    skipped_name_parts: list[str]
    bfloat16_types: frozenset[str]

    def loader(self, config: Mapping[str, Any]) -> Loader:
        model_type = str(config.get("model_type"))
        if model_type in self.auto_model_types or config.get(self.auto_model_when_set.get(model_type, "")):
            return "auto-model"
        if model_type in self.native_types:
            return "native"
        return "transformers" if model_type in self.transformers_backend_types else "none"

    def reads_as_weights(self, file: str) -> bool:
        skipped = any(part in file for part in self.skipped_name_parts)
        return file.endswith(".safetensors") and "/" not in file and not skipped


@cache
def _data(name: str) -> Any:
    return read_yaml(CONFIGS / "engines" / f"{name}.yaml")


def engine_names() -> list[str]:
    return [f"{family}:{version}" for family in FAMILIES for version in _data(family)["versions"]]


@cache
def load_engine(name: str) -> Engine:
    family, _, version = name.partition(":")
    entries = sorted(_data(family)["facts"], key=lambda entry: Version(entry["since"]))
    facts = {entry["fact"]: entry["value"] for entry in entries if Version(entry["since"]) <= Version(version)}
    return Engine(name=name, **facts)


def instance_gpus() -> Mapping[str, int]:
    return dict(_data("instances")["gpus"])

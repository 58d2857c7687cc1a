"""Reads what real engines and libraries said that they accept. `make record-vllm` writes these files."""

import json
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypedDict

from packaging.version import Version

from tunegate.core.shipped import CONFIGS


class Flag(TypedDict, total=False):
    values: int | Literal["+", "*", "?"]
    """This many words follow the flag, in argparse's notation."""
    choices: list[str]
    takes: list[str]
    """These are the kinds of value that the flag takes. Without this and `choices`, it takes any text."""
    other_names: list[str]
    of_server: bool
    """Whether the flag belongs to the API server, and not to the engine inside it."""


class EngineRecord(TypedDict):
    transformers: str
    architectures: list[str]
    multimodal_architectures: list[str]
    backend_architectures: list[str]
    renamed_prefixes: dict[str, dict[str, str | None]]
    own_config_types: list[str]
    """The engine reads the configs of these model types with classes of its own, and not with those of transformers."""
    quantizations: list[str]
    load_time_quantizations: list[str]
    tool_parsers: list[str]
    reasoning_parsers: list[str]
    load_formats: list[str]
    flags: dict[str, Flag]


class Rope(TypedDict):
    default_theta: Any
    is_replaced_by_scaling: bool
    """Whether a `rope_scaling` takes the place of all of `rope_parameters`."""


class ConfigClass(TypedDict, total=False):
    fields: dict[str, list[str]]
    """The names of the fields are grouped by the kinds of value that they take."""
    parts: dict[str, str]
    """This maps each nested config to its model type, which is empty if the file chooses it."""
    rope: Rope


class LibraryRecord(TypedDict):
    model_types: dict[str, str]
    """This maps each class that generates text to its model type."""
    rope_types: list[str]
    configs: dict[str, ConfigClass]


def record_file(package: str, version: str) -> Path:
    return CONFIGS / "engines" / package / f"{version}.json"


@cache
def recorded_versions(package: str) -> list[str]:
    return sorted((path.stem for path in record_file(package, "any").parent.glob("*.json")), key=Version)


@cache
def _read(package: str, version: str) -> Any:
    return json.loads(record_file(package, version).read_bytes()) if version in recorded_versions(package) else None


def engine_record(name: str) -> EngineRecord | None:
    """Return the record of an engine such as `vllm:0.30.0`, or None if that version has none."""
    record: EngineRecord | None = _read(*name.split(":"))
    return record


def library_record(version: str) -> LibraryRecord | None:
    record: LibraryRecord | None = _read("transformers", version)
    return record

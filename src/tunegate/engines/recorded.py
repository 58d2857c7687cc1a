"""Reads what real engines and libraries said that they accept.

`make record-vllm` writes the shipped records. Any other version is recorded into the user's state on first use.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, cast

from packaging.version import Version
from pydantic import model_validator

from tunegate.core.errors import StageFailed
from tunegate.core.records import StrictModel, read_record
from tunegate.core.shipped import CONFIGS
from tunegate.core.system.home import home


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


class OwnRecord(StrictModel):
    """Holds what a version that tunegate does not ship a record of said on this machine."""

    format: int = 1
    engine: dict[str, Any]
    library: dict[str, Any]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        missing = EngineRecord.__required_keys__ - self.engine.keys()
        missing |= LibraryRecord.__required_keys__ - self.library.keys()
        if missing:
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
        return self


def apply_change(value: Any, change: Any) -> Any:
    """Return a value after one change, which replaces it or has what to `add` and what to `remove`."""
    if not (isinstance(change, dict) and change and change.keys() <= {"add", "remove"}):
        return change
    removed = change.get("remove", ())
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if key not in removed} | change.get("add", {})
    return [item for item in value if item not in removed] + change.get("add", [])


@cache
def _shipped_files(package: str) -> dict[str, Path]:
    return {path.stem: path for path in (CONFIGS / "engines" / package).rglob("*.json")}


@cache
def recorded_versions(package: str) -> list[str]:
    """List the versions whose records are shipped."""
    return sorted(_shipped_files(package), key=Version)


@cache
def shipped_record(package: str, version: str) -> Any:
    """Read a shipped record with all its changes applied, or return None."""
    if version not in recorded_versions(package):
        return None
    changes = json.loads(_shipped_files(package)[version].read_bytes())
    del changes["format"]
    base = shipped_record(package, changes.pop("base")) if "base" in changes else {}
    changed = {key: apply_change(base.get(key), change) for key, change in changes.items()}
    return base | {key: sorted(part) if isinstance(part, list) else part for key, part in changed.items()}


def own_record_file(name: str) -> Path:
    return home() / "records" / f"{name.replace(':', '-')}.json"


def own_record(name: str) -> OwnRecord | None:
    """Return what an engine said on this machine. A file that cannot be read counts as none, and is made again."""
    path = own_record_file(name)
    try:
        return _read_own(path, path.stat().st_mtime_ns)
    except OSError:
        return None


@cache
def _read_own(path: Path, written_ns: int) -> OwnRecord | None:
    try:
        return read_record(path, OwnRecord)
    except StageFailed:
        return None


def engine_record(name: str) -> EngineRecord | None:
    """Return the record of an engine such as `vllm:0.30.0`, or None if that version has none."""
    record = shipped_record(*name.split(":"))
    if record is None and (own := own_record(name)):
        record = own.engine
    return cast(EngineRecord | None, record)


def library_record(version: str) -> LibraryRecord | None:
    """Return the record of a version of transformers, which may have been made with an engine on this machine."""
    record = shipped_record("transformers", version)
    if record is None:
        made_here = (own_record(path.stem) for path in sorted(own_record_file("any").parent.glob("*.json")))
        record = next((own.library for own in made_here if own and own.engine["transformers"] == version), None)
    return cast(LibraryRecord | None, record)

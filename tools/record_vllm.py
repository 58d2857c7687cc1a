"""Records what a version of vLLM accepts into configs/engines/. `make record-vllm` runs this."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.version import Version

from tunegate.core.progress import Note, listening
from tunegate.core.records import write_text
from tunegate.core.shipped import CONFIGS
from tunegate.engines.recorded import OwnRecord, recorded_versions, shipped_record
from tunegate.engines.vllm.environments import Unavailable, interpreter_for
from tunegate.engines.vllm.first_use import record_with


def record_file(package: str, version: str, *, is_whole: bool) -> Path:
    """Only a package's first record is whole. Each of the others has what changed since the version named as `base`."""
    return CONFIGS / "engines" / package / ("" if is_whole else "changes") / f"{version}.json"


def _change(old: Any, new: Any) -> Any:
    """Return what `apply_change` needs to make the new value of the old one."""
    if not isinstance(new, dict | list) or type(old) is not type(new):
        return new
    removed = sorted(name for name in old if name not in new)
    if isinstance(new, dict):
        return {"add": {key: new[key] for key in new if key not in old or old[key] != new[key]}, "remove": removed}
    return {"add": [name for name in new if name not in old], "remove": removed}


def _as_lines(part: Any, depth: int) -> str:
    """Write JSON with a line for each entry down to this depth, so that a person can read what changed."""
    if not (depth and part and isinstance(part, dict)):
        return json.dumps(part, indent=0 if depth and part else None)
    lines = (f"{json.dumps(key)}: {_as_lines(part[key], depth - 1)}" for key in sorted(part))
    return "{\n" + ",\n".join(lines) + "\n}"


def _texts(package: str, new: Mapping[str, Any]) -> dict[Path, str]:
    """Return each of a package's files with these records among them. All but the first hold only their changes."""
    records = {version: shipped_record(package, version) for version in recorded_versions(package)} | dict(new)
    texts = {}
    base = None
    for version in sorted(records, key=Version):
        parts = records[version]
        if base:
            old = records[base]
            parts = {"base": base} | {
                key: _change(old.get(key), parts[key]) for key in parts if parts[key] != old.get(key)
            }
        entries = {"format": 2, **parts}.items()
        lines = (f'"{key}": {_as_lines(part, 2 if base else 1)}' for key, part in entries)
        texts[record_file(package, version, is_whole=base is None)] = "{\n" + ",\n".join(lines) + "\n}\n"
        base = version
    return texts


def files_with(made: Mapping[str, OwnRecord]) -> dict[Path, str]:
    """Return the text of every shipped record, once those of these versions of vLLM are among them."""
    engines = {version: each.engine for version, each in made.items()}
    libraries = {each.engine["transformers"]: each.library for each in made.values()}
    return _texts("vllm", engines) | _texts("transformers", libraries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("transformers", help="the version in that vLLM's image, or else the newest that it allows")
    given = parser.parse_args()
    try:
        with listening(lambda event: print(event.text) if isinstance(event, Note) else None):
            made = record_with(interpreter_for(given.version, given.transformers))
    except Unavailable as error:
        parser.exit(1, f"vLLM {given.version} could not be recorded: {error}\n")
    files = files_with({given.version: made})
    for package in ("vllm", "transformers"):
        # A record that is older than the first takes its place, and the former first is now among the changes.
        if (first := record_file(package, recorded_versions(package)[0], is_whole=True)) not in files:
            first.unlink()
    for path, text in files.items():
        if not path.exists() or path.read_text() != text:
            write_text(path, text)
            print(f"wrote {path}")


if __name__ == "__main__":
    main()

"""Records how a version of vLLM takes adapters and tokenizers. Run it after `make record-vllm`."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from packaging.version import Version

from tunegate.core.records import write_text
from tunegate.engines.catalog import load_engine
from tunegate.engines.settings.classes import CLASSES_FILE, entries_at, recorded_changes
from tunegate.engines.vllm.environments import INSIDE, Unavailable, interpreter_for, run_inside

MOST_SECONDS = 1800


def record(version: str) -> dict[str, Any]:
    python = interpreter_for(version, load_engine(f"vllm:{version}").transformers)
    with tempfile.TemporaryDirectory() as scratch:
        inside = shutil.copytree(INSIDE, Path(scratch, "inside"))
        shutil.copy(Path(__file__).with_name("vllm_classes.py"), inside)
        run_inside(python, "vllm_classes", [], Path(scratch), MOST_SECONDS, inside)
        return dict(json.loads(Path(scratch, "classes.json").read_text()))


def as_changes(records: dict[str, dict[str, Any]]) -> str:
    """Write each version as its changes from the one before, with a line for each."""
    parts = []
    before: dict[str, Any] = {}
    for version in sorted(records, key=Version):
        entries = records[version]
        changed = [name for name in sorted({*before, *entries}) if before.get(name) != entries.get(name)]
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entries.get(name))}" for name in changed)
        parts.append(f'"{version}": {{\n{lines}\n}}')
        before = entries
    return '{"format": 1, "versions": {\n' + ",\n".join(parts) + "\n}}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    version = parser.parse_args().version
    records = {each: entries_at(each) for each in recorded_changes()}
    try:
        records[version] = record(version)
    except Unavailable as error:
        parser.exit(1, f"vLLM {version} could not be recorded: {error}\n")
    write_text(CLASSES_FILE, as_changes(records))
    print(f"wrote {CLASSES_FILE}")


if __name__ == "__main__":
    main()

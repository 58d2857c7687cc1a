"""Measures the time and peak memory of `tunegate check`, each beside a baseline.

The full check writes a temporary 15 GB model. Pass --quick to leave that part out.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from harness import LLAMA_70B, MIXTURE_90K, QWEN_7B, build, compare, fill_with_weights

from tunegate.core.switches import disable_telemetry

HASH = """
import hashlib, pathlib, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    hashlib.file_digest(path.open("rb"), "sha256")
"""
CHECK = [sys.executable, "-m", "tunegate", "check"]


def quick_checks(label: str, model: Path) -> dict[str, tuple[list[object], int]]:
    """Return a check that passes, and one that is blocked and so searches for alternatives."""
    return {
        f"{label}, --quick, passing": ([*CHECK, model, "--quick", "--instance", "ml.p4d.24xlarge"], 0),
        f"{label}, --quick, blocked": ([*CHECK, model, "--quick", "--instance", "ml.g5.2xlarge"], 1),
    }


def compare_quick_checks(folder: Path) -> None:
    dense = quick_checks("70B", build(folder / "70b", LLAMA_70B))
    mixture = quick_checks("90,000 tensors", build(folder / "mixture", MIXTURE_90K))
    compare({"import great_expectations": ([sys.executable, "-c", "import great_expectations"], 0), **dense})
    compare(dense | mixture)


def compare_full_check(folder: Path) -> None:
    model = build(folder / "7b", QWEN_7B)
    fill_with_weights(model)
    compare(
        {
            "7B, SHA-256 of its files": ([sys.executable, "-c", HASH, model], 0),
            "7B, every value": ([*CHECK, model, "--instance", "ml.g5.2xlarge"], 0),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="time only the checks that read no weights")
    arguments = parser.parse_args()
    disable_telemetry()
    # An installed package has its bytecode cached, so the timed processes must be allowed to cache theirs.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as name:
        os.environ["TUNEGATE_HOME"] = name
        compare_quick_checks(Path(name))
        if not arguments.quick:
            compare_full_check(Path(name))


if __name__ == "__main__":
    main()

"""Time and peak memory of `tunegate check`, each beside its floor. It writes a temporary 15 GB model."""

import os
import sys
import tempfile
from pathlib import Path

from harness import LLAMA_70B, QWEN_7B, build, compare, fill_with_weights

from tunegate.core.switches import disable_telemetry

HASH = """
import hashlib, pathlib, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    hashlib.file_digest(path.open("rb"), "sha256")
"""


def main() -> None:
    disable_telemetry()
    check = [sys.executable, "-m", "tunegate", "check"]
    with tempfile.TemporaryDirectory() as name:
        os.environ["TUNEGATE_HOME"] = name
        large = build(Path(name, "70b"), LLAMA_70B)
        compare(
            {
                "import great_expectations": ([sys.executable, "-c", "import great_expectations"], 0),
                "70B, --quick, passing": ([*check, large, "--quick", "--instance", "ml.p4d.24xlarge"], 0),
                "70B, --quick, blocked": ([*check, large, "--quick", "--instance", "ml.g5.2xlarge"], 1),
            }
        )
        small = build(Path(name, "7b"), QWEN_7B)
        fill_with_weights(small)
        compare(
            {
                "7B, SHA-256 of its files": ([sys.executable, "-c", HASH, small], 0),
                "7B, every value": ([*check, small, "--instance", "ml.g5.2xlarge"], 0),
            }
        )


if __name__ == "__main__":
    main()

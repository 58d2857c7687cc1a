"""Time and peak memory of the demo, beside a plain TRL script that only trains and merges."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tunegate.switches import disable_telemetry

SAMPLE_SECONDS = 0.25


def resident_bytes(root: psutil.Process) -> int:
    """Summed over the process tree. Pages that processes share count once for each, so this errs upwards."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total


def measure(label: str, command: list[str], folder: Path) -> None:
    started, peak_bytes = time.monotonic(), 0
    with (folder / "output.log").open("w") as log:
        process = psutil.Popen(command, cwd=folder, stdout=log, stderr=log)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, resident_bytes(process))
            time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        sys.exit((folder / "output.log").read_text())
    print(f"{label}: {time.monotonic() - started:.0f} s, peak {peak_bytes / 1e9:.1f} GB")


def main() -> None:
    disable_telemetry()
    tunegate = [sys.executable, "-m", "tunegate"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["TUNEGATE_HOME"] = str(folder / "home")
        try:
            measure("tunegate run", [*tunegate, "run"], folder)
        finally:
            subprocess.run([*tunegate, "down", "--yes"], cwd=folder, stdout=subprocess.DEVNULL, check=True)
        (run,) = folder.glob("home/pipelines/*/runs/*")
        record = json.loads((run / "run.json").read_text())
        print(f"  stages: {record['stage_seconds']}\n  held-out loss: {record['metrics']}")
        rows = len((run / "data" / "train.jsonl").read_text().splitlines())
        script = Path(__file__).resolve().with_name("bare_trl.py")
        measure("plain TRL, train and merge", [sys.executable, str(script), str(folder / "bare"), str(rows)], folder)


if __name__ == "__main__":
    main()

"""Time and peak memory of the demo through `prefect deployment run --watch`, and of an unchanged rerun."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tunegate.core import loopback, processes
from tunegate.core.switches import disable_telemetry

SAMPLE_SECONDS = 0.25


def resident_bytes(root: psutil.Process) -> int:
    """Summed over the process tree. Pages that processes share count once for each, so this errs upwards."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total


def measure(label: str, up: psutil.Process, folder: Path) -> float:
    command = [sys.executable, "-m", "prefect", "deployment", "run", "train-and-serve", "--watch"]
    started, peak_bytes = time.monotonic(), 0
    with (folder / "watch.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, resident_bytes(up))
            time.sleep(SAMPLE_SECONDS)
    seconds = time.monotonic() - started
    if process.returncode:
        sys.exit((folder / "watch.log").read_text())
    record = json.loads(max(folder.glob("home/pipelines/*/runs/*/run.json")).read_text())
    print(f"{label}: {seconds:.0f} s, peak {peak_bytes / 1e9:.1f} GB")
    print(f"  stages: {record['stage_seconds']}\n  held-out loss: {record['metrics']}")
    return seconds


def main() -> None:
    disable_telemetry()
    tunegate, port = [sys.executable, "-m", "tunegate"], loopback.available_port()
    with tempfile.TemporaryDirectory() as name:
        folder, log = Path(name), Path(name, "up.log")
        os.environ |= {"TUNEGATE_HOME": str(folder / "home"), "PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
        subprocess.run([*tunegate, "init"], cwd=folder, stdout=subprocess.DEVNULL, check=True)
        up = processes.start([*tunegate, "up", f"--port={port}"], log, {})
        try:
            while "Ctrl-C" not in log.read_text():
                if up.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(1)
            time.sleep(10)  # for the worker to start
            first, second = (measure(label, psutil.Process(up.pid), folder) for label in ("first run", "rerun"))
            print(f"ratio: {second / first:.3f}")
        finally:
            up.terminate()
            up.wait()
            subprocess.run([*tunegate, "down", "--yes"], cwd=folder, stdout=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    main()

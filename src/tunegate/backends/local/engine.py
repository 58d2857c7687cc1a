"""The embedded engine: `transformers serve` on loopback, in a process that outlives the run."""

from pathlib import Path

import psutil

from tunegate.core import loopback, processes
from tunegate.core.errors import StageFailed
from tunegate.core.startup import module_command
from tunegate.store.releases import Release, Releases, ReleaseState

START_TIMEOUT_SECONDS = 900


def url(release: Release) -> str:
    return f"http://{loopback.ADDRESS}:{release.port}"


def claim_port(port: int | None) -> int:
    available = loopback.available_port(port or 0)
    if available is None:
        remedy = "Stop what listens there, or choose another serve.port."
        raise StageFailed.of("serve.port", port, f"Port {port} is in use, or you may not listen on it.", remedy)
    return available


def start_engine(release: Release, releases: Releases) -> None:
    """Start the server and wait for it. Its process id is saved first, so that `down` finds it after a crash."""
    import torch

    # Most CPUs only emulate bfloat16.
    placement = ["--device=auto"] if torch.cuda.device_count() else ["--device=cpu", "--dtype=float32"]
    command = [
        *(*module_command("transformers.cli.transformers"), "serve", str(release.artifact)),
        *(f"--host={loopback.ADDRESS}", f"--port={claim_port(release.port)}", *placement),
    ]
    log = log_file(release)
    child = processes.start(command, log, {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"})
    release.pid = child.pid
    releases.save()
    loopback.wait_until_answering(child, f"{url(release)}/health", log, START_TIMEOUT_SECONDS)


def is_running(release: Release) -> bool:
    """Say whether the release's process is alive. Ids are reused, so it must also be serving the release's folder."""
    try:
        return release.pid is not None and str(release.artifact) in psutil.Process(release.pid).cmdline()
    except psutil.Error:
        return False


def stop_engine(release: Release) -> None:
    if release.pid is not None and is_running(release):
        processes.stop(release.pid)
    release.pid = None


def retire(release: Release, releases: Releases, state: ReleaseState) -> None:
    stop_engine(release)
    release.state = state
    releases.save()


def log_file(release: Release) -> Path:
    return release.artifact.parent / "serve" / "output.log"

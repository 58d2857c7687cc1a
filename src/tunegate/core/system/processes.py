"""Starts child processes with their output in a log, and stops them together with their own children."""

import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from tunegate.core.system.startup import NO_TELEMETRY

POLL_SECONDS = 0.2
# A child and its descendants inherit this variable. It names the folder of their log, so that orphans can be found.
OWNER_VARIABLE = "TUNEGATE_STARTED_IN"
# The processes of an endpoint have their log in a folder of this name. They outlive the run that started them.
SERVING_FOLDER = "serve"


def start(
    command: Sequence[str], log: Path, env: Mapping[str, str], inherited: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """Start a command in a session of its own, so that Ctrl-C in the terminal reaches only tunegate.

    The file descriptors in `inherited` stay open in it.
    """
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, **NO_TELEMETRY, "PYTHONUNBUFFERED": "1", OWNER_VARIABLE: str(log.parent), **env},
            # `python -m` imports from the working folder, which must not be the user's or a model's.
            cwd=log.parent,
            start_new_session=True,
            pass_fds=inherited,
        )


def run(command: Sequence[str], log: Path, env: Mapping[str, str], on_poll: Callable[[], None] = lambda: None) -> int:
    """Run a command to its end and return its exit status. An interrupt stops the child too."""
    status = run_watched(command, log, env, lambda _: on_poll())
    on_poll()
    return status


def run_watched(command: Sequence[str], log: Path, env: Mapping[str, str], watch: Callable[[int], None]) -> int:
    """Like `run`, but `watch` gets the child's process id while it runs, and stops it by raising."""
    child = start(command, log, env)
    try:
        while child.poll() is None:
            watch(child.pid)
            time.sleep(POLL_SECONDS)
        return child.returncode
    finally:
        if child.poll() is None:
            stop(child.pid)


def _started_in(process: psutil.Process) -> str:
    try:
        return process.environ().get(OWNER_VARIABLE, "")
    except psutil.Error:
        return ""


def _serves(process: psutil.Process) -> bool:
    return Path(_started_in(process)).name == SERVING_FOLDER


def started_under(folder: Path) -> list[psutil.Process]:
    """List the processes that tunegate started for anything under `folder`, with their descendants."""
    marked = ((process, _started_in(process)) for process in psutil.process_iter())
    # The same folder may be named through a link.
    return [process for process, place in marked if place and Path(place).resolve().is_relative_to(folder.resolve())]


def stop(pid: int, grace_seconds: float = 15, *, spares_endpoints: bool = False) -> None:
    """Terminate a process and its descendants, and kill those that outlast the grace period. It may be gone already."""
    try:
        parent = psutil.Process(pid)
        children = parent.children(recursive=True)
        family = [parent, *(child for child in children if not (spares_endpoints and _serves(child)))]
    except psutil.NoSuchProcess:
        return
    for send in (psutil.Process.terminate, psutil.Process.kill):
        for process in family:
            with suppress(psutil.NoSuchProcess):
                send(process)
        deadline = time.monotonic() + grace_seconds
        while (family := [process for process in family if _is_alive(process)]) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


def stop_orphans(folder: Path, *, spares_endpoints: bool = False) -> int:
    """Stop the processes that tunegate started for anything under `folder`, and return how many there were."""
    orphans = [process.pid for process in started_under(folder) if not (spares_endpoints and _serves(process))]
    for pid in orphans:
        stop(pid, grace_seconds=5, spares_endpoints=spares_endpoints)
    return len(orphans)


def _is_alive(process: psutil.Process) -> bool:
    try:
        # Containers often have no init that reaps orphans, so a stopped process can stay a zombie.
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def last_line(log: Path) -> str:
    return last_line_in(log.read_text(encoding="utf-8", errors="replace"))


def last_line_in(output: str) -> str:
    lines = output.strip().splitlines()
    return lines[-1].strip()[:500] if lines else "it wrote nothing"

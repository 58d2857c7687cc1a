"""Runs an endpoint's process under supervisord, which starts it again when it dies, and reads what became of it.

As a program, this is what supervisord starts: it prepares each start, and then becomes the process itself.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import psutil

from tunegate.core.system import processes

COMMAND_VARIABLE = "TUNEGATE_SUPERVISED"
LOG_FILE = "output.log"
SUPERVISOR_LOG = "supervisor.log"
DEATH = re.compile(r"exited: server \((.*); (?:not )?expected\)")
START_MARK = "tunegate starts the server"
READ_BYTES = 1 << 18


class Death(NamedTuple):
    number: int
    """How often the process has died since its supervisor started."""
    ending: str
    output: str
    """The end of what it wrote before it last died."""


def start(
    command: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    *,
    model: tuple[Path, str] | None = None,
    secrets: Iterable[str] = (),
) -> "subprocess.Popen[bytes]":
    """Start the supervisor. `model` is a folder with the digest that it must still have at each restart.

    The variables that `secrets` names are not handed on.
    """
    (folder / SUPERVISOR_LOG).unlink(missing_ok=True)
    supervised = json.dumps({"command": command, "model": model}, default=str)
    # A process that sets its own title would otherwise overwrite the variable by which it is found.
    own = {COMMAND_VARIABLE: supervised, "TUNEGATE_PYTHON": sys.executable, "SPT_NOENV": "1"}
    settings = str(files("tunegate.configs") / "supervisord.conf")
    supervisor = [sys.executable, "-m", "tunegate.backends.local.supervisord", "--configuration", settings]
    return processes.start(supervisor, folder / LOG_FILE, {**env, **own, **dict.fromkeys(secrets, "")})


def running(folder: Path) -> list[tuple[psutil.Process, Path, list[str]]]:
    """List the processes under a folder, the oldest first, each with its own folder and its command.

    A supervisor has the command that it keeps running.
    """
    found = []
    for process in processes.started_under(folder):
        with suppress(psutil.Error, KeyError):
            env = process.environ()
            words = json.loads(env[COMMAND_VARIABLE])["command"] if COMMAND_VARIABLE in env else process.cmdline()
            found.append((process.create_time(), process, Path(env[processes.OWNER_VARIABLE]), words))
    return [each[1:] for each in sorted(found, key=lambda each: (each[0], each[1].pid))]


def _end_of(path: Path) -> str:
    with suppress(OSError), path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - READ_BYTES))
        return stream.read().decode(errors="replace")
    return ""


def last_death(folder: Path) -> Death | None:
    log = _end_of(folder / SUPERVISOR_LOG)
    if not (endings := DEATH.findall(log)):
        return None
    outputs = _end_of(folder / LOG_FILE).split(f"{START_MARK}\n")
    is_started_again = log.rfind("spawned:") > log.rfind("exited:") and len(outputs) > 1
    return Death(len(endings), endings[-1], outputs[-1 - is_started_again])


def main() -> None:
    supervised = json.loads(os.environ.pop(COMMAND_VARIABLE))
    # A pipe to the supervisor would break the process if that one were killed.
    log = os.open(LOG_FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    print(START_MARK, flush=True)
    if last_death(Path()):
        for process in processes.started_under(Path()):
            if process.pid not in (os.getpid(), os.getppid()):
                processes.stop(process.pid, grace_seconds=5)  # The workers of a killed server still hold the GPUs.
        if model := supervised["model"]:
            from tunegate.model.storage.digest import folder_digest  # A first start has no use for this slow import.

            if folder_digest(Path(model[0])) != model[1]:
                sys.exit(f"The files in {model[0]} changed after they were validated.")
    try:
        os.execv(supervised["command"][0], supervised["command"])
    except OSError as error:
        sys.exit(f"{supervised['command'][0]} cannot be started: {error.strerror}.")


if __name__ == "__main__":
    main()

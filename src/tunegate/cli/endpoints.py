"""The `tunegate rollback` and `tunegate down` commands."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import typer

from tunegate.backends.base import release
from tunegate.backends.base.host import Host, Removal
from tunegate.cli.output import Output
from tunegate.cli.places import collecting, locate, raise_collected
from tunegate.core import processes, progress
from tunegate.core.errors import ConfigError
from tunegate.core.findings import Report
from tunegate.store.home import InProgress, pipeline_folder, pipeline_lock


@contextmanager
def _narrated(output: Output) -> Iterator[None]:
    with progress.listening(lambda event: output.say(f"  {event.text}") if isinstance(event, progress.Note) else None):
        yield


def roll_back(name: str | None, region: str | None, output: Output) -> None:
    name, hosts = locate(name, region)
    with pipeline_lock(name), _narrated(output):
        host = hosts.serving()
        with host.held():
            run_id = release.roll_back(host).run_id
    output.say(f"{name} serves the release of run {run_id} again.")
    output.finish({"format": 1, "name": name, "run_id": run_id})


def _confirm(name: str, question: str, output: Output) -> None:
    try:
        if not typer.confirm(question):
            output.say("Left running.")
            raise typer.Exit(1)
    except typer.Abort:
        if sys.stdin.isatty():
            raise
        output.say()
        raise ConfigError.of("down.confirm", name, "Nobody is there to confirm.", "Pass --yes.") from None


def stop(name: str | None, region: str | None, output: Output, *, confirmed: bool) -> None:
    name, hosts = locate(name, region)
    runs_folder = pipeline_folder(name) / "runs"
    failures: list[Report] = []
    running: list[tuple[Host[Any], Removal]] = []
    (local,) = hosts.on_this_machine()
    for host in [local, *(host for region in hosts.regions for host in hosts.in_region(region))]:
        with collecting(failures):
            if removal := host.removal():
                running.append((host, removal))
    if not running:
        if pipeline_folder(name).exists():
            with suppress(InProgress), pipeline_lock(name):
                processes.stop_orphans(runs_folder)
        raise_collected(failures)
        output.say(f"Nothing is served for {name}.")
        return
    if not confirmed:
        for resource in (resource for _, removal in running for resource in removal.resources):
            output.say(f"  {resource}")
        question = " and ".join(dict.fromkeys(removal.action for _, removal in reversed(running)))
        _confirm(name, f"{question[0].upper()}{question[1:]}?", output)
    with pipeline_lock(name), _narrated(output):
        # Each host looks again, because a run may have changed things while the user was being asked.
        _remove(local, output)
        processes.stop_orphans(runs_folder)
        for host in (host for host, _ in running if host is not local):
            with collecting(failures):
                _remove(host, output)
    raise_collected(failures)


def _remove(host: Host[Any], output: Output) -> None:
    with host.held():
        for line in host.remove():
            output.say(line)

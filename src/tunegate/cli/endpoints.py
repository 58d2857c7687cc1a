"""`tunegate rollback` and `down`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import typer

from tunegate.backends.local import engine as local
from tunegate.backends.sagemaker import inventory, owned
from tunegate.cli.output import Output
from tunegate.cli.places import collecting, locate, raise_collected
from tunegate.core import processes, progress
from tunegate.core.errors import ConfigError
from tunegate.core.findings import Report
from tunegate.store.home import InProgress, pipeline_folder, pipeline_lock
from tunegate.store.releases import Releases


@contextmanager
def _narrated(output: Output) -> Iterator[None]:
    with progress.listening(lambda event: output.say(f"  {event.text}") if isinstance(event, progress.Note) else None):
        yield


def roll_back(name: str | None, region: str | None, output: Output) -> None:
    name, accounts = locate(name, region)
    with pipeline_lock(name), _narrated(output):
        # A pipeline that only trained on SageMaker has its endpoint here.
        is_there = accounts and (any(owned.ours(accounts[0], name, "endpoint")) or region)
        if is_there or (accounts and not Releases.load(name).in_state("live")):
            with inventory.held(accounts[0], name):
                run_id = inventory.live_releaser(accounts[0], name).roll_back().run_id
        else:
            from tunegate.backends.local import release  # which loads Great Expectations

            run_id = release.roll_back(name).run_id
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
    name, accounts = locate(name, region)
    serving = Releases.load(name).in_state("live", "candidate")
    remote, failures = [], list[Report]()
    for aws in accounts:
        with collecting(failures):
            if found := list(owned.ours(aws, name, *owned.KINDS)):
                remote.append((aws, found))
    if not serving and not remote:
        if pipeline_folder(name).exists():
            with suppress(InProgress), pipeline_lock(name):
                processes.stop_orphans(pipeline_folder(name) / "runs", ())
        raise_collected(failures)
        output.say(f"Nothing is served for {name}.")
        return
    if not confirmed:
        for aws, resources in remote:
            for resource in resources:
                output.say(f"  {resource.kind} {resource.name} in {aws.region}")
        here = [f"stop {name} at {local.url(serving[0])}"] if serving else []
        question = " and ".join([*["remove these from SageMaker"] * bool(remote), *here])
        _confirm(name, f"{question[0].upper()}{question[1:]}?", output)
    with pipeline_lock(name), _narrated(output):
        releases = Releases.load(name)
        for served in releases.in_state("live", "candidate"):
            local.retire(served, releases, "stopped")
            output.say(f"Stopped {name} at {local.url(served)}. Its model stays in {served.artifact}.")
        processes.stop_orphans(pipeline_folder(name) / "runs", ())
        for aws, resources in remote:
            with collecting(failures), inventory.held(aws, name):
                # Listed again, as a run may have gone on while the question waited.
                for resource in inventory.remove(aws, list(owned.ours(aws, name, *owned.KINDS))):
                    verb = "Stopped" if resource.kind == "job" else "Deleted"
                    output.say(f"{verb} {resource.kind} {resource.name}.")
                output.say(f"Models and records stay in {resources[0].root}/, where S3 bills for them.")
    raise_collected(failures)

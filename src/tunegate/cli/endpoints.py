"""`tunegate status` and `tunegate down`."""

import sys

import typer

from tunegate.cli.output import Output
from tunegate.config.loading import find_pipeline_file, read_pipeline_name
from tunegate.config.problems import suggest
from tunegate.errors import ConfigError
from tunegate.serve import local
from tunegate.shipped import DEMO_PIPELINE
from tunegate.store.files import home, pipeline_lock, pipeline_names
from tunegate.store.releases import Releases


def _require_known(name: str) -> None:
    if name not in (names := pipeline_names()):
        remedy = suggest(name, names) if names else "Check the name and TUNEGATE_HOME."
        raise ConfigError.of("pipeline.unknown", name, f"No pipeline of this name has run under {home()}.", remedy)


def show_status(name: str | None, output: Output) -> None:
    if name:
        _require_known(name)
    elif (path := find_pipeline_file(None)) != DEMO_PIPELINE:
        name = read_pipeline_name(path)
    endpoints = [
        {
            "name": pipeline,
            "state": release.state if local.is_running(release) else "exited",
            "url": local.url(release),
            "run_id": release.run_id,
            "artifact": str(release.artifact),
        }
        for pipeline in ([name] if name else pipeline_names())
        for release in Releases.load(pipeline).in_state("live", "candidate")
    ]
    for endpoint in endpoints:
        output.say("{name}: {state} at {url}, from run {run_id}".format_map(endpoint))
    if not endpoints:
        output.say(f"Nothing is served{f' for {name}' if name else ''}.")
    output.finish({"format": 1, "endpoints": endpoints})


def stop(name: str, output: Output, *, named: bool, confirmed: bool) -> None:
    if named:
        _require_known(name)
    serving = Releases.load(name).in_state("live", "candidate")
    if not serving:
        output.say(f"Nothing is served for {name}.")
        return
    if not confirmed:
        try:
            confirmed = typer.confirm(f"Stop {name} at {local.url(serving[0])}?")
        except typer.Abort:
            if sys.stdin.isatty():
                raise
            output.say()
            raise ConfigError.of("down.confirm", name, "Nobody is there to confirm.", "Pass --yes.") from None
    if not confirmed:
        output.say("Left running.")
        raise typer.Exit(1)
    with pipeline_lock(name):
        releases = Releases.load(name)
        for release in releases.in_state("live", "candidate"):
            local.retire(release, releases, "stopped")
            output.say(f"Stopped {name} at {local.url(release)}. Its model stays in {release.artifact}.")

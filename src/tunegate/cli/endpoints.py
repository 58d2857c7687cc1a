"""The `tunegate status`, `rollback` and `down` commands, and the search for the pipeline that they mean."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import typer

from tunegate.backends import release
from tunegate.backends.host import Host, HostCommands, Removal, Status
from tunegate.cli.output import Output
from tunegate.config import validators
from tunegate.config.pipeline_file import find_pipeline_file, pipeline_file_in, read_pipeline_name
from tunegate.config.problems import suggest
from tunegate.core.errors import ConfigError, Report, StageFailed, TunegateError
from tunegate.core.progress import listening
from tunegate.core.system import processes
from tunegate.core.system.home import home
from tunegate.pipeline.backend_choice import HostFinder
from tunegate.pipeline.ownership import require_own_name
from tunegate.pipeline.report.summary import percent, verdict
from tunegate.store.runs import InProgress, pipeline_folder, pipeline_lock, pipeline_names

Entry = dict[str, Any]


def roll_back(name: str | None, region: str | None, output: Output) -> None:
    name, hosts = _locate(name, region)
    with pipeline_lock(name), listening(output.note):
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
    name, hosts = _locate(name, region)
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
    with pipeline_lock(name), listening(output.note):
        # Each host looks again, because a run may have changed things while the user was being asked.
        _remove(local, output)
        processes.stop_orphans(runs_folder)
        for host in (host for host, _ in running if host is not local):
            with collecting(failures):
                _remove(host, output)
    raise_collected(failures)


def _remove(host: HostCommands, output: Output) -> None:
    with host.held():
        for line in host.remove():
            output.say(line)


def _locate(name: str | None, region: str | None) -> tuple[str, HostFinder]:
    if not name:
        path = find_pipeline_file(None)
        name = read_pipeline_name(path)
        require_own_name(name, path)
        return name, HostFinder(name, region)
    if not validators.NAME.fullmatch(name):
        raise ConfigError.of("pipeline.unknown", name, "That is no pipeline's name.", "See `tunegate status`.")
    hosts = HostFinder(name, region)
    if not hosts.regions:
        known_name(name, " To look on AWS, pass --region.")
    return name, hosts


def known_name(name: str, advice: str = "") -> str:
    if name not in (names := pipeline_names()):
        remedy = (suggest(name, names) if names else "Check the name and TUNEGATE_HOME.") + advice
        raise ConfigError.of("pipeline.unknown", name, f"No pipeline of this name has run under {home()}.", remedy)
    return name


@contextmanager
def collecting(failures: list[Report]) -> Iterator[None]:
    """Set a failure aside, so that an expired sign-in does not keep a local endpoint from being shown or stopped."""
    try:
        yield
    except TunegateError as error:
        failures.append(error.report)


def raise_collected(failures: list[Report]) -> None:
    if failures:
        raise StageFailed(sum(failures, Report()))


def show_status(name: str | None, region: str | None, output: Output) -> None:
    if name or pipeline_file_in(Path()):
        name, hosts = _locate(name, region)
    else:
        hosts = HostFinder(None, region)
    statuses = [host.status() for host in hosts.on_this_machine()]
    failures: list[Report] = []
    for known_region in hosts.regions:
        with collecting(failures):
            for host in hosts.in_region(known_region):
                statuses.append(host.status())
    endpoints = [endpoint for status in statuses for endpoint in status.endpoints]
    billing = [billed for status in statuses for billed in status.billing]
    runs = _recent_runs(statuses)

    if not endpoints and not failures:
        output.say(f"Nothing is served for {name}." if name else "Nothing is served.")
    _say_status(endpoints, billing, runs, output)
    raise_collected(failures)
    if hosts.regions and not billing:
        output.say(f"No instance is billing in {', '.join(hosts.regions)}.")
    entries = [{"capture": None} | details for _, details in endpoints]
    output.finish({"format": 1, "endpoints": entries, "billing": billing, "runs": runs})


def _recent_runs(statuses: Sequence[Status]) -> list[Entry]:
    """List each run once, the newest first. A record that saw the run end wins over one that did not."""
    by_id: dict[str, Entry] = {}
    for record, report in (run for status in statuses for run in status.runs):
        if record.run_id not in by_id or by_id[record.run_id]["state"] == "running":
            entry = record.model_dump(mode="json", include={"name", "run_id", "started_at", "state"})
            by_id[record.run_id] = entry | {"verdict": verdict(record), "report": report}
    return [by_id[run_id] for run_id in sorted(by_id, reverse=True)]


def _say_status(
    endpoints: Sequence[tuple[str, Entry]], billing: Sequence[Entry], runs: Sequence[Entry], output: Output
) -> None:
    for place, endpoint in endpoints:
        output.say(f"{endpoint['name']}: {endpoint['state']} {place}, from run {endpoint['run_id'] or 'unknown'}")
        if (seconds := endpoint.get("answer_seconds")) is not None:
            output.say(f"  it gave one token in {seconds:.2f} s")
        if restarts := endpoint.get("restarts"):
            output.say(f"  it has died {'once' if restarts == 1 else f'{restarts} times'}: {endpoint['cause']}")
        if endpoint["state"] in ("exited", "standby"):
            output.say(f"  `tunegate start {endpoint['name']}` gives the live release its address again")
        if capture := endpoint.get("capture"):
            output.say(f"  its traffic is captured in {capture}")
        if scores := endpoint.get("scores"):
            output.say(f"  scores: {', '.join(f'{name} {percent(value)}' for name, value in scores.items())}")
        if earlier := [kept["run_id"] for kept in endpoint.get("releases", []) if kept["state"] == "replaced"]:
            output.say(f"  kept for rollback: {', '.join(reversed(earlier))}")
    for billed in billing:
        output.say("Billing: {kind} {name} in {region}, {count} x {instance} ({status})".format_map(billed))
    if runs:
        output.say("Recent runs:", style="bold")
    for run in runs:
        output.say(f"  {run['name']} {run['run_id']}  {run['verdict']:<20}  {run['report'] or ''}".rstrip())

"""The `tunegate status` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunegate.backends.base.host import Status
from tunegate.cli.output import Output
from tunegate.cli.places import collecting, locate, raise_collected
from tunegate.config.loading import pipeline_file_in
from tunegate.core.findings import Report
from tunegate.report.scores import percent
from tunegate.report.summary import verdict
from tunegate.run.backends import HostFinder

Entry = dict[str, Any]


def show_status(name: str | None, region: str | None, output: Output) -> None:
    if name or pipeline_file_in(Path()):
        name, hosts = locate(name, region)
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
    _say(endpoints, billing, runs, output)
    raise_collected(failures)
    if hosts.regions and not billing:
        output.say(f"No instance is billing in {', '.join(hosts.regions)}.")
    output.finish({"format": 1, "endpoints": [details for _, details in endpoints], "billing": billing, "runs": runs})


def _recent_runs(statuses: Sequence[Status]) -> list[Entry]:
    """List each run once, the newest first. A record that saw the run end wins over one that did not."""
    by_id: dict[str, Entry] = {}
    for record, report in (run for status in statuses for run in status.runs):
        if record.run_id not in by_id or by_id[record.run_id]["state"] == "running":
            entry = record.model_dump(mode="json", include={"name", "run_id", "started_at", "state"})
            by_id[record.run_id] = entry | {"verdict": verdict(record), "report": report}
    return [by_id[run_id] for run_id in sorted(by_id, reverse=True)]


def _say(
    endpoints: Sequence[tuple[str, Entry]], billing: Sequence[Entry], runs: Sequence[Entry], output: Output
) -> None:
    for place, endpoint in endpoints:
        output.say(f"{endpoint['name']}: {endpoint['state']} {place}, from run {endpoint['run_id'] or 'unknown'}")
        if (seconds := endpoint.get("answer_seconds")) is not None:
            output.say(f"  it gave one token in {seconds:.2f} s")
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

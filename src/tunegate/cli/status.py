"""`tunegate status`."""

from contextlib import suppress
from itertools import islice
from typing import Any

from tunegate.backends.local import engine as local
from tunegate.backends.sagemaker import inventory, owned
from tunegate.backends.sagemaker.account import open_account
from tunegate.backends.sagemaker.client import Aws
from tunegate.backends.sagemaker.history import History
from tunegate.backends.sagemaker.shared_runs import RECENT_RUNS, SharedRuns
from tunegate.cli.output import Output
from tunegate.cli.places import collecting, find_accounts, folder_settings, locate, raise_collected
from tunegate.config.loading import find_pipeline_file
from tunegate.core.errors import TunegateError
from tunegate.core.findings import Report
from tunegate.core.shipped import DEMO_PIPELINE
from tunegate.report.summary import verdict
from tunegate.store.cloud import CloudReleases
from tunegate.store.home import pipeline_names
from tunegate.store.releases import Releases
from tunegate.store.runs import REPORT_FILE, Run, RunRecord, stored_runs

Listings = dict[str, list[dict[str, Any]]]


def _listed(record: RunRecord, report: str | None) -> dict[str, Any]:
    entry = record.model_dump(mode="json", include={"name", "run_id", "started_at", "state"})
    return entry | {"verdict": verdict(record), "report": report}


def _local_run(run: Run) -> dict[str, Any]:
    record = run.record.model_copy(update={"state": "interrupted"}) if run.was_killed else run.record
    return _listed(record, str(run.report) if run.report.exists() else None)


def _shared_runs(shared: SharedRuns, listed: list[dict[str, Any]]) -> list[dict[str, Any]]:
    known = {run["run_id"] for run in listed if run["state"] != "running"}
    records = filter(None, (shared.read(run_id) for run_id in shared.run_ids()[:RECENT_RUNS] if run_id not in known))
    return [_listed(r, None if r.state == "running" else shared.uri(r.run_id, REPORT_FILE)) for r in records]


def _on_sagemaker(aws: Aws, name: str | None, shown: Listings) -> None:
    resources = list(owned.ours(aws, name, "endpoint", "job"))
    roots = {resource.root for resource in resources}
    if name and (settings := folder_settings(name)):
        roots.add(open_account(name, settings.model_copy(update={"region": aws.region})).root)
    for root in roots:
        with suppress(TunegateError):  # what bills is shown even so
            shown["runs"] += _shared_runs(SharedRuns(aws, root), shown["runs"])
    for resource in resources:
        fleets = inventory.fleets(aws, resource.kind, resource.name)
        where = {"pipeline": resource.pipeline, "region": aws.region, "kind": resource.kind, "name": resource.name}
        shown["billing"] += [
            where | {"status": resource.status, "instance": f.instance, "count": f.count} for f in fleets
        ]
        if resource.kind != "endpoint":
            continue
        is_live = resource.name == resource.pipeline
        try:
            record = History(aws, resource.root).record
        except TunegateError:  # what bills is shown even so
            record = CloudReleases(name=resource.pipeline)
        served = record.named(fleets[0].config if fleets else resource.name)
        state = "exited" if resource.status == "Failed" else "live" if is_live else "candidate"
        kept = [
            {"run_id": r.run_id, "state": r.state, "artifact": r.model_data}
            for r in record.in_state("live", "replaced")
        ]
        shown["endpoints"].append(
            {
                **{"name": resource.name, "state": state, "url": None, "region": aws.region, "status": resource.status},
                **{"run_id": served and served.run_id, "artifact": served and served.model_data},
                "releases": kept if is_live else [],
            }
        )


def show_status(name: str | None, region: str | None, output: Output) -> None:
    if name or find_pipeline_file(None) != DEMO_PIPELINE:
        name, accounts = locate(name, region)
    else:
        accounts = find_accounts(None, region)
    endpoints = [
        {
            "name": pipeline,
            "state": served.state if local.is_running(served) else "exited",
            "url": local.url(served),
            "run_id": served.run_id,
            "artifact": str(served.artifact),
        }
        for pipeline in ([name] if name else pipeline_names())
        for served in Releases.load(pipeline).in_state("live", "candidate")
    ]
    shown: Listings = {"endpoints": endpoints, "billing": []}
    shown["runs"] = [
        _local_run(run)
        for pipeline in ([name] if name else pipeline_names())
        for run in islice(stored_runs(pipeline), RECENT_RUNS)
    ]
    failures: list[Report] = []
    for aws in accounts:
        with collecting(failures):
            _on_sagemaker(aws, name, shown)
    shown["runs"] = [run for _, run in sorted({run["run_id"]: run for run in shown["runs"]}.items(), reverse=True)]
    if not shown["endpoints"] and not failures:
        output.say(f"Nothing is served{f' for {name}' if name else ''}.")
    _say(shown, output)
    raise_collected(failures)
    if accounts and not shown["billing"]:
        output.say(f"No instance is billing in {', '.join(aws.region for aws in accounts)}.")
    output.finish({"format": 1, **shown})


def _say(shown: Listings, output: Output) -> None:
    for endpoint in shown["endpoints"]:
        place = (
            f"at {endpoint['url']}" if endpoint["url"] else "on SageMaker in {region} ({status})".format_map(endpoint)
        )
        output.say(f"{endpoint['name']}: {endpoint['state']} {place}, from run {endpoint['run_id'] or 'unknown'}")
        if earlier := [kept["run_id"] for kept in endpoint.get("releases", []) if kept["state"] == "replaced"]:
            output.say(f"  kept for rollback: {', '.join(reversed(earlier))}")
    for billed in shown["billing"]:
        output.say("Billing: {kind} {name} in {region}, {count} x {instance} ({status})".format_map(billed))
    if shown["runs"]:
        output.say("Recent runs:", style="bold")
    for run in shown["runs"]:
        output.say(f"  {run['name']} {run['run_id']}  {run['verdict']:<20}  {run['report'] or ''}".rstrip())

"""Describes what a pipeline serves on this machine, for `tunegate status`."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from tunegate.backends.host import RECENT_RUNS, Status
from tunegate.backends.local import servers
from tunegate.backends.local.front import Front, fronts, url_of
from tunegate.core.system import loopback
from tunegate.store.local_releases import LocalRelease, Releases, RunningServer
from tunegate.store.routes import capture_folder
from tunegate.store.runs import stored_runs


def _described(name: str, release: LocalRelease, routed: str | None) -> dict[str, Any]:
    """Describe a release. `routed` is the run that gets the requests at its port, whatever the history says."""
    front = Front(name, release.port)
    has_address = routed == release.run_id or (release.state == "live" and not routed)
    usual = {("live", True): "live", ("live", False): "standby", ("candidate", False): "candidate"}
    state = usual.get((release.state, has_address), "promoting") if servers.is_running(release) else "exited"
    deaths, cause = servers.restarts(release.server_folder)
    proxy_deaths, proxy_cause = servers.restarts(front.folder) if has_address else (0, None)
    seconds = None
    if state == "live" and deaths and not loopback.is_answering(f"{servers.server_url(release)}/health"):
        state = "restarting"
    elif state == "live" and (seconds := servers.answer_seconds(front.own_url)) is None:
        state = "unresponsive"
    return {
        "name": name,
        "state": state,
        "url": url_of(release.port, release.access) if has_address else servers.server_url(release),
        "run_id": release.run_id,
        "artifact": release.model,
        "adapter": str(release.adapter_folder) if release.unmerged else None,
        "capture": str(capture_folder(name)) if release.access.captures else None,
        "scores": release.scores,
        "answer_seconds": seconds,
        "restarts": deaths + proxy_deaths,
        "cause": cause or (proxy_cause and f"the proxy: {proxy_cause}"),
    }


def read_status(name: str, history: Releases, unaccounted: Mapping[str, RunningServer]) -> Status:
    """Collect the status. `unaccounted` has the servers of which no release is known, by their runs."""
    status = Status()
    routed = {front.port: route.run_id for front in fronts(name) if (route := front.route)}
    for release in history.releases:
        if release.state in ("live", "candidate") or release.run_id in routed.values():
            details = _described(name, release, routed.get(release.port))
            status.endpoints.append((f"at {details['url']}", details))
    for run_id, server in unaccounted.items():
        url = f"http://{loopback.ADDRESS}:{server.port}"
        unknown = {"name": name, "state": "unknown", "url": url, "run_id": run_id, "artifact": None}
        status.endpoints.append((f"at {url}", unknown))
    for run in islice(stored_runs(name), RECENT_RUNS):
        record = run.record.model_copy(update={"state": "interrupted"}) if run.was_killed else run.record
        status.runs.append((record, str(run.report) if run.report.exists() else None))
    return status

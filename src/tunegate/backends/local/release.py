"""Candidate, smoke test, promotion. The live release is touched only once its successor has answered well."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tunegate.artifact.digest import folder_digest
from tunegate.backends.local import engine as local
from tunegate.core import loopback, progress
from tunegate.core.errors import GateBlocked, StageFailed, TunegateError
from tunegate.engines.plan import ServingPlan
from tunegate.gate.judge import Gate
from tunegate.gate.receipt import require_receipt
from tunegate.smoke.probes import SmokeTest
from tunegate.store.releases import Release, Releases
from tunegate.store.runs import Run


def check_port(name: str, port: int | None) -> None:
    """A port that something else holds is known before training."""
    ours = Releases.load(name).in_state("live", "candidate")
    if port and not any(release.port == port and local.is_running(release) for release in ours):
        local.claim_port(port)


def deploy(
    run: Run,
    plan: ServingPlan,
    gate: Gate,
    port: int | None,
    smoke_test: SmokeTest,
    approve: Callable[[], None] | None = None,
) -> Release:
    """The caller holds the pipeline's lock."""
    digest = require_receipt(run.receipt, run.artifact, plan, gate).artifact_digest
    releases = Releases.load(run.record.name)
    live = next(iter(releases.in_state("live")), None)
    answering = live is not None and local.is_running(live)
    # Clients keep their address from one release to the next.
    address = port or (live.port if live and (answering or loopback.available_port(live.port)) else None)
    in_the_way = live if live and answering and live.port == address else None

    first_port = local.claim_port(None if in_the_way or approve else address)
    release = Release(
        run_id=run.record.run_id,
        artifact=run.artifact,
        artifact_digest=digest,
        plan=plan,
        port=first_port,
        weights=run.record.weights,
        release_key=run.record.release_key,
    )
    releases.history.append(release)
    with _rejected_on_failure(release, releases):
        local.start_engine(release, releases)
        smoke_test("smoke", local.url(release))
        if approve:
            approve()
    if address and address != first_port:
        with _restored_on_failure(in_the_way, releases), _rejected_on_failure(release, releases):
            progress.note(f"moving the candidate to port {address}")
            for engine in filter(None, (release, in_the_way)):
                local.stop_engine(engine)
            release.port = address
            local.start_engine(release, releases)
            smoke_test("smoke-promoted", local.url(release))
    release.state = "live"
    if live:
        local.retire(live, releases, "replaced")
    releases.save()
    return release


def roll_back(name: str) -> Release:
    """The caller holds the pipeline's lock."""
    releases = Releases.load(name)
    was_unfinished = releases.in_state("candidate")
    reconcile(releases)
    if was_unfinished and (restored := releases.in_state("live")):  # going back from a half-made release is undoing it
        return restored[0]
    earlier = [release for release in releases.in_state("replaced") if release.artifact.is_dir()]
    if not earlier or not (live := next(iter(releases.in_state("live")), None)):
        remedy = "Run the pipeline with the earlier model."
        raise StageFailed.of("rollback.none", name, "There is no live release with an earlier one behind it.", remedy)
    release = earlier[-1]
    _require_unchanged(release)
    with _restored_on_failure(live, releases):
        local.stop_engine(live)
        release.port = live.port
        try:
            local.start_engine(release, releases)
        except BaseException:
            local.retire(release, releases, "replaced")
            raise
    release.state = "live"
    live.rolled_back = True
    local.retire(live, releases, "rejected")
    return release


@contextmanager
def _rejected_on_failure(release: Release, releases: Releases) -> Iterator[None]:
    try:
        yield
    except BaseException:
        local.retire(release, releases, "rejected")
        raise


@contextmanager
def _restored_on_failure(live: Release | None, releases: Releases) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if live:
            _restore(live, releases)
        raise


def _restore(live: Release, releases: Releases) -> None:
    if local.is_running(live):
        return
    try:
        _require_unchanged(live)
        local.start_engine(live, releases)
        progress.note(f"release {live.run_id} is back at {local.url(live)}")
    except TunegateError as error:
        progress.note(f"release {live.run_id} could not be restored: {error}")


def _require_unchanged(release: Release) -> None:
    if folder_digest(release.artifact) != release.artifact_digest:
        message = "The model's files changed after they were validated."
        raise GateBlocked.of("receipt.artifact", release.artifact, message, "Run the pipeline with that model.")


def reconcile(releases: Releases, *, restarts: bool = True) -> None:
    """Undoes what a killed run or rollback left half made, and starts the live release where it is down."""
    for release in releases.history:
        if release.state == "candidate":
            progress.note(f"undoing the unfinished release {release.run_id}")
        if release.state == "candidate" or (release.state != "live" and release.pid):
            local.retire(release, releases, "rejected" if release.state == "candidate" else release.state)
    for live in releases.in_state("live") if restarts else ():
        _restore(live, releases)

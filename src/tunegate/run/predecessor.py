"""Finds what the live release has kept for its successor."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunegate.backends.base.host import Host, StoredRelease, live_release
from tunegate.core.errors import StageFailed
from tunegate.evaluate.evidence import Evidence
from tunegate.run.backends import Backends
from tunegate.store.scores import ReleaseScores

CHARTED_RELEASES = 20


@dataclass(frozen=True)
class Predecessor:
    release: StoredRelease
    evidence: Evidence

    @property
    def run_id(self) -> str:
        return self.release.run_id


def _read(host: Host[Any] | None) -> Predecessor | None:
    live = live_release(host) if host else None
    return Predecessor(live, host.evidence(live) or Evidence()) if host and live else None


def find_predecessor(backends: Backends) -> Predecessor | None:
    if backends.is_in_control:
        return _read(backends.host)
    # Outside a run there may be no endpoint to find the history by, or no account. The `aws` gate reports the latter.
    with suppress(StageFailed):
        return _read(backends.host)
    return None


def released_scores(host: Host[Any] | None) -> list[ReleaseScores]:
    """Return the scores of the latest releases that have been live, the oldest first."""
    unreleased = ("candidate", "promoting", "rejected")
    releases = [r for r in (host.releases() if host else ()) if r.rolled_back or r.state not in unreleased]
    return [ReleaseScores(run_id=r.run_id, scores=r.scores) for r in releases if r.scores][-CHARTED_RELEASES:]

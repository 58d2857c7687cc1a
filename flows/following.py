"""Follows and cancels the runs on the pool of `tunegate up`."""

import time
from datetime import UTC, datetime
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import (
    FlowRunFilter,
    FlowRunFilterExpectedStartTime,
    WorkPoolFilter,
    WorkPoolFilterName,
)
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Cancelled, Cancelling

from tunegate.flows.deployment import WORK_POOL

CANCEL_SECONDS = 45
UNDER_WAY = (StateType.PENDING, StateType.RUNNING, StateType.PAUSED, StateType.CANCELLING)


def _recent_runs() -> list[FlowRun]:
    ours = WorkPoolFilter(name=WorkPoolFilterName(any_=[WORK_POOL]))
    due = FlowRunFilter(expected_start_time=FlowRunFilterExpectedStartTime(before_=datetime.now(UTC)))
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(
            flow_run_filter=due, work_pool_filter=ours, sort=FlowRunSort.EXPECTED_START_TIME_DESC, limit=50
        )


def state_changes(seen: dict[UUID, str]) -> list[str]:
    """Return a line for each run whose state has changed since it was put in `seen`, and update `seen`."""
    lines = []
    for run in reversed(_recent_runs()):
        if (
            run.state
            and (run.state.is_running() or run.state.is_paused() or run.state.is_final())
            and seen.get(run.id) != run.state.name
        ):
            seen[run.id] = str(run.state.name)
            lines.append(f"{run.name}: {run.state.name}. {run.state.message or ''}")
    return lines


def cancel_runs() -> list[str]:
    """Cancel the runs under way while there is still a server to record it, and return their names."""
    runs = [run for run in _recent_runs() if run.state_type in UNDER_WAY]
    deadline = time.monotonic() + CANCEL_SECONDS
    with get_client(sync_client=True) as client:
        for run in runs:
            client.set_flow_run_state(run.id, Cancelling())
        for run in runs:
            while client.read_flow_run(run.id).state_type in UNDER_WAY:
                if time.monotonic() > deadline:
                    client.set_flow_run_state(run.id, Cancelled(), force=True)
                time.sleep(0.5)
    return [run.name for run in runs]

"""Decides which failures of a task Prefect retries."""

from typing import Any

from prefect import State

from tunegate.core.errors import TransientFailure

RETRY_DELAYS_SECONDS = [2.0, 10.0]


def is_transient(_task: Any, _task_run: Any, state: State[Any]) -> bool:
    """Say whether a download or a call to AWS failed. Nothing else is retried, as a gate would only block again."""
    return isinstance(state.data, TransientFailure)

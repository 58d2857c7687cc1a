"""Writes to Prefect's log and artifacts."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from httpx import HTTPError
from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.exceptions import PrefectException

from tunegate.core.errors import TunegateError
from tunegate.core.findings import Report


@contextmanager
def best_effort() -> Iterator[None]:
    """Turn a failed call to Prefect's server into a warning, so that a short outage does not undo good work."""
    try:
        yield
    except (HTTPError, PrefectException) as error:
        get_run_logger().warning("Prefect's server did not take a record (%s).", type(error).__name__)


def publish(key: str, markdown: str, description: str) -> None:
    with best_effort():
        create_markdown_artifact(markdown, key=key, description=description)


def log_warnings(report: Report) -> None:
    """Log the findings that do not block. Errors reach the log with the failure that they cause."""
    for finding in report.findings:
        if finding.severity != "error":
            get_run_logger().warning("%s", finding)


def hide_tracebacks() -> None:
    """Log tunegate's own failures without a traceback, as their findings already give the cause and the fix."""
    for logger in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(logger).addFilter(_without_traceback)


def _without_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(error := record.exc_info[1], TunegateError):
        record.msg = "%s"
        record.args = (error,)
        record.exc_info = None
    return True

"""Writes to Prefect's log and artifacts."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from httpx import HTTPError
from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.exceptions import PrefectException

from tunegate.core.errors import TunegateError
from tunegate.core.findings import Report
from tunegate.core.masking import mask, printable

OWN_FAILURE = re.compile(r": error [\w.-]+ \(")

_logged: WeakSet[TunegateError] = WeakSet()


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


def tidy_logs() -> None:
    """Keep control characters out of the log, and give each failure of tunegate's own once, with no traceback."""
    for logger in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
        logging.getLogger(logger).addFilter(_tidied)


def _tidied(record: logging.LogRecord) -> bool:
    text = record.getMessage()
    if record.exc_info and isinstance(error := record.exc_info[1], TunegateError):
        if error in _logged:
            return False
        _logged.add(error)
        text, record.exc_info = str(error), None
    elif text.startswith("Finished in state") and OWN_FAILURE.search(text):
        text = text.partition("(")[0]  # The state's message would repeat the findings.
    record.msg, record.args = "%s", (printable(mask(text)),)
    return True

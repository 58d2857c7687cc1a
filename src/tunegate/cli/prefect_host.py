"""Finds or starts the Prefect server that a command needs, and leaves none of its processes behind."""

import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

from tunegate.config.pipeline import Start
from tunegate.core import loopback, processes
from tunegate.core.errors import StageFailed
from tunegate.core.home import home

# Prefect's default of 20 is often missed on a busy machine.
START_TIMEOUT_SECONDS = 180


def configure() -> None:
    """Before Prefect is imported. Its database joins tunegate's state, and the user's profiles still count."""
    os.environ["TUNEGATE_HOME"] = str(home())
    if "PREFECT_HOME" not in os.environ:
        os.environ["PREFECT_HOME"] = str(home() / "prefect")
        os.environ.setdefault("PREFECT_PROFILES_PATH", str(Path("~/.prefect/profiles.toml").expanduser()))
    Path(os.environ["PREFECT_HOME"]).expanduser().mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", str(START_TIMEOUT_SECONDS))


def local_port(url: str) -> int | None:
    parts = urlsplit(url)
    return parts.port if parts.hostname in (loopback.ADDRESS, "localhost") else None


def run_flow(pipeline_file: Path, overrides: list[str], start_from: Start, *, force: bool) -> None:
    """On the server that Prefect's settings name, or on an ephemeral one where no server is up."""
    configure()
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    from tunegate.flows.train_and_serve import train_and_serve
    from tunegate.tasks.context import has_ui

    with ExitStack() as stack:
        url = get_current_settings().api.url
        if not url or (local_port(url) and not loopback.answers(f"{url}/health")):
            port, log = loopback.available_port(), home() / "logs" / "prefect-ephemeral.log"
            url = f"http://{loopback.ADDRESS}:{port}/api"
            server = processes.start([sys.executable, "-m", "tunegate.flows.ephemeral", str(port)], log, {})
            stack.callback(processes.stop, server.pid)
            loopback.wait_until_answering(server, f"{url}/health", log, START_TIMEOUT_SECONDS)
            stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
            stack.callback(_flush_to_server)
            has_ui.set(False)
        try:
            train_and_serve(str(pipeline_file), overrides, start_from=start_from, force=force)
        except RuntimeError as error:
            if "Failed to reach API" not in str(error):
                raise
            remedy = "Start that server, or unset PREFECT_API_URL to run without one."
            raise StageFailed.of("prefect.unreachable", "PREFECT_API_URL", "Prefect does not answer.", remedy) from None


def _flush_to_server() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (APILogWorker, EventsWorker):
        with suppress(TimeoutError):
            worker.drain_all(timeout=10)

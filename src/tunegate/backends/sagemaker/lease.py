"""A pipeline's lock on S3, so that only one machine acts on its jobs and endpoints."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from tunegate.backends.sagemaker.client import Aws
from tunegate.backends.sagemaker.shared_record import Overtaken, SharedRecord
from tunegate.core import progress
from tunegate.core.errors import TunegateError
from tunegate.store.cloud import Lease
from tunegate.store.home import this_machine

SILENCE = timedelta(minutes=15)
RENEWAL_SECONDS = 60


@contextmanager
def leased(aws: Aws, root: str, kms_key: str | None) -> Iterator[Callable[[], None]]:
    """Yields a check that raises once the lease is lost, as it is to a machine that slept.

    The caller holds this machine's lock, so a lease that names this machine is a dead run's.
    """
    shared = SharedRecord(aws, f"{root}/lease.json", Lease())
    lease, ended, writing = shared.record, threading.Event(), threading.Lock()
    if lease.held and lease.writer != this_machine():
        if lease.written_at and datetime.now(UTC) - lease.written_at < SILENCE:
            remedy = f"Wait for it. If it has died, it is taken over after {SILENCE.seconds // 60} minutes."
            raise Overtaken.of("run.in-progress", root, f"{lease.writer} is running this pipeline.", remedy)
        progress.note(f"taking over from {lease.writer}, which has fallen silent")
    lease.held = True
    shared.save(kms_key)

    def renew() -> None:
        with writing:
            shared.save(kms_key)

    def keep_renewing() -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with suppress(TunegateError):  # the run's own next check says so
                renew()

    renewing = threading.Thread(target=keep_renewing, daemon=True)
    renewing.start()
    try:
        yield renew
    finally:
        ended.set()
        renewing.join()
        lease.held = False
        with suppress(TunegateError):  # it then runs out by itself
            shared.save(kms_key)

"""A progress bar for bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from tunegate.cli.output import Output

LOGGED_BYTES = 10**9


@contextmanager
def byte_progress(output: Output) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that shows progress. A log cannot be redrawn, so it gets a line for each tenth instead."""
    columns = (TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TransferSpeedColumn())
    is_terminal, tenths = output.errors.is_terminal, 0
    options = {"transient": True, "redirect_stdout": False, "redirect_stderr": False, "disable": not is_terminal}
    with Progress(*columns, TimeRemainingColumn(), console=output.errors, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task("reading", total=None)

        def show(done_bytes: int, total_bytes: int) -> None:
            nonlocal tenths
            if is_terminal:
                bar.update(task, description="writing", completed=done_bytes, total=total_bytes)
            elif total_bytes >= LOGGED_BYTES and 10 * done_bytes // total_bytes > tenths:
                tenths = 10 * done_bytes // total_bytes
                output.errors.print(
                    f"[{'#' * tenths:-<10}] {done_bytes / 1e9:.1f} of {total_bytes / 1e9:.1f} GB", markup=False
                )

        yield show

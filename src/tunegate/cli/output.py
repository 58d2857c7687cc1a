"""tunegate's own output in the terminal. Whatever libraries and child processes print goes to a log."""

import json
import os
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn
from rich.table import Table
from rich.text import Text

from tunegate.core.errors import MemoryEstimate, Report, StageFailed, TunegateError, unexpected
from tunegate.core.privacy import mask, printable
from tunegate.core.progress import Event, Note
from tunegate.core.system.home import private_folder

NOISY_COMMANDS = ("check", "compare", "export", "plan", "run", "size", "up")
SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}
LOGGED_BYTES = 10**9


def plain(value: object, style: str = "") -> Text:
    """Return the text with markup and terminal control characters made harmless."""
    return Text(printable(str(value)), style=style)


class Output:
    def __init__(self, stdout: TextIO, stderr: TextIO, *, as_json: bool) -> None:
        self._json = stdout if as_json else None
        self.errors = Console(file=stderr, highlight=False)
        self.console = self.errors if as_json else Console(file=stdout, highlight=False)
        self.log: Path | None = None

    def say(self, line: object = "", style: str = "") -> None:
        """Print a line without wrapping it, so that a command or a path can be copied."""
        self.console.print(plain(line, style), soft_wrap=True)

    def note(self, event: Event) -> None:
        """Print a note about slow work, such as an installation. Other events are ignored."""
        if isinstance(event, Note):
            self.say(event.text, style="dim")

    def findings(self, report: Report, console: Console | None = None) -> None:
        for each in report.findings:
            heading = Text.assemble((each.severity, SEVERITY_STYLES[each.severity]), " ", (each.rule, "bold"))
            body = plain(f"  {each.subject}\n  {each.message}\n  Fix: {each.remedy}")
            (console or self.console).print(heading + body, soft_wrap=True)

    def finish(self, result: dict[str, Any], exit_status: int = 0) -> None:
        if self._json:
            print(json.dumps(result, indent=2), file=self._json, flush=True)
        raise typer.Exit(exit_status)


@contextmanager
def _diverted(descriptor: int, log: Path) -> Iterator[None]:
    saved = os.dup(descriptor)
    with log.open("ab") as stream:
        os.dup2(stream.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(saved, descriptor)
        os.close(saved)


def _log_file(command: str) -> Path:
    try:
        log = private_folder("logs") / f"{command}.log"
        log.touch()
    except OSError:
        if command not in ("check", "export", "size"):  # These keep no state, so they work without a home folder.
            raise
        return Path(os.devnull)
    return log


@contextmanager
def command_output(command: str, *, as_json: bool = False) -> Iterator[Output]:
    """Set up a command's output, and turn every failure into findings and an exit status."""
    with ExitStack() as stack:
        stdout, stderr = (stack.enter_context(os.fdopen(os.dup(fd), "w", errors="replace")) for fd in (1, 2))
        output = Output(stdout, stderr, as_json=as_json)
        try:
            if command in NOISY_COMMANDS:
                output.log = _log_file(command)
                stack.enter_context(_diverted(1, output.log))
                stack.enter_context(_diverted(2, output.log))
            yield output
            return
        except (typer.Exit, typer.Abort):
            raise
        except TunegateError as error:
            failure = error
        except KeyboardInterrupt:
            failure = StageFailed.of("run.interrupted", command, "The command was stopped.", "Run it again.")
        except OSError as error:
            remedy = "Check the path, its permissions and the free disk space."
            failure = StageFailed.of("system.file", error.filename or command, f"{error.strerror or error}.", remedy)
        except Exception as error:
            print(printable(mask(traceback.format_exc())), file=sys.stderr)
            failure = unexpected(error, output.log or "the output")
        output.findings(failure.report, output.errors)
        output.finish(failure.report.to_dict(), failure.exit_status)


@contextmanager
def byte_progress(output: Output) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that shows progress. A log cannot be redrawn, so it gets a line for each tenth instead."""
    columns = (TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TransferSpeedColumn())
    is_terminal = output.errors.is_terminal
    tenths = 0
    options = {"transient": True, "redirect_stdout": False, "redirect_stderr": False, "disable": not is_terminal}
    with Progress(*columns, TimeRemainingColumn(), console=output.errors, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task("reading", total=None)

        def show(done_bytes: int, total_bytes: int) -> None:
            nonlocal tenths
            if is_terminal:
                bar.update(task, description="writing", completed=done_bytes, total=total_bytes)
            elif total_bytes >= LOGGED_BYTES and 10 * done_bytes // total_bytes > tenths:
                tenths = 10 * done_bytes // total_bytes
                sizes = f"{done_bytes / 1e9:.1f} of {total_bytes / 1e9:.1f} GB"
                output.errors.print(f"[{'#' * tenths:-<10}] {sizes}", markup=False)

        yield show


def show_report(output: Output, report: Report, hardware: Mapping[str, str] | None = None) -> None:
    """Print a report. `hardware` has the GPU options to repeat for an alternative that names no instance."""
    output.findings(report)
    if report.memory:
        output.console.print(_memory_table(report.memory))
    if report.alternatives:
        output.say("These settings pass:", style="bold")
    for alternative in report.alternatives:
        output.say(f"  {alternative.as_options(hardware)}")
    if report.launch and not report.errors:
        variables = [f"{name}={shlex.quote(value)}" for name, value in report.launch.env.items()]
        if variables:
            output.say(f"Container variables: {' '.join(variables)}", style="dim")
        output.say(f"Command: {report.launch.command}", style="dim")
    if report.not_checked:
        output.say(f"Not checked: {'; '.join(report.not_checked)}.", style="dim")
    if count := len(report.errors):
        output.say(f"Stopped by {count} {'error' if count == 1 else 'errors'}.", style="bold red")
    elif report.uncompared:
        output.say("Nothing stopped it, but its tensors were not checked: see the first warning.", style="bold yellow")
    elif report.asked_engine:
        output.say("Passed. The engine itself was asked.", style="bold green")
    else:
        output.say("Passed.", style="bold green")


def _memory_table(memory: MemoryEstimate) -> Table:
    heading = "Estimated memory" + ("" if memory.device == "RAM" else f" per {memory.device}")
    table = Table(heading, "GiB", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.columns[1].justify = "right"
    rows = {
        "Weights": memory.weights_gib,
        f"KV cache, {memory.cached_tokens:,} tokens": memory.cache_gib,
        f"Warm-up, {memory.prefill_tokens:,} tokens": memory.warm_up_gib,
        "Overhead": memory.overhead_gib,
        "Needed": memory.required_gib,
        "Available": memory.available_gib,
    }
    for part, size_gib in rows.items():
        table.add_row(part, f"{size_gib:.2f}", style="bold" if part == "Needed" else None)
    return table

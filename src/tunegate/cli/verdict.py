"""Prints a report in the terminal."""

import shlex
from collections.abc import Mapping

from rich import box
from rich.table import Table

from tunegate.cli.output import Output
from tunegate.core.findings import MemoryEstimate, Report


def show_report(output: Output, report: Report, hardware: Mapping[str, str] | None = None) -> None:
    """Print a report. `hardware` has the GPU options to repeat for an alternative that names no instance."""
    for finding in report.findings:
        output.finding(finding)
    if report.memory:
        output.console.print(_memory_table(report.memory))
    if report.alternatives:
        output.say("These settings pass:", style="bold")
    for alternative in report.alternatives:
        output.say(f"  {alternative.as_options(hardware)}")
    if report.launch and not report.errors:
        variables = [f"{name}={shlex.quote(value)}" for name, value in report.launch.env.items()]
        output.say(f"Container variables: {' '.join(variables)}", style="dim")
        output.say(f"Command: {report.launch.command}", style="dim")
    if report.not_checked:
        output.say(f"Not checked: {'; '.join(report.not_checked)}.", style="dim")
    if report.errors:
        output.say(
            f"Stopped by {len(report.errors)} {'error' if len(report.errors) == 1 else 'errors'}.", style="bold red"
        )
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

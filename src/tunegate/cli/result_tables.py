"""Shows scores, comparisons and the ways to serve a model in the terminal, as tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table

from tunegate.cli.output import Output, plain
from tunegate.core.errors import Report
from tunegate.pipeline.report.sizing_wording import HEADINGS, legend, option_row
from tunegate.pipeline.report.summary import LEGEND, MODEL_HEADINGS, ScoreTable, score_table
from tunegate.stages.evaluate.scoring.scores import ShownRow
from tunegate.stages.serve.sizing.forecasts import Sizing

if TYPE_CHECKING:
    from tunegate.api.comparing import Comparison

SHOWN_ROWS = 3
MAX_CELL_CHARACTERS = 300
SHOWN_OPTIONS = 12


def show_tables(output: Output, tables: Sequence[ScoreTable], legend: str = LEGEND) -> None:
    for table in tables:
        output.say(table.title, style="bold")
        drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for position, heading in enumerate(table.headings):
            drawn.add_column(plain(heading), overflow="fold", no_wrap=not position)
        for row in table.rows:
            drawn.add_row(*map(plain, row))
        output.console.print(drawn)
    if tables:
        output.say(legend, style="dim")


def show_texts(output: Output, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*headings, box=box.SQUARE, show_lines=True)
    for row in rows:
        table.add_row(*(plain(text[:MAX_CELL_CHARACTERS] + " ..." * (len(text) > MAX_CELL_CHARACTERS)) for text in row))
    output.console.print(table)


def show_worse_rows(output: Output, rows: Sequence[ShownRow], count: int) -> None:
    cut = f", of which the worst {SHOWN_ROWS} are shown" if count > SHOWN_ROWS else ""
    output.say(f"Rows that got worse: {count:,}{cut}", style="bold")
    cells = [(row.prompt, row.reference, row.answers["live"], row.answers["tuned"]) for row in rows[:SHOWN_ROWS]]
    show_texts(output, ("Prompt", "Reference", MODEL_HEADINGS["live"], MODEL_HEADINGS["tuned"]), cells)


def show_comparison(output: Output, comparison: "Comparison") -> None:
    numbers = [str(position) for position in range(1, len(comparison.models) + 1)]
    for number, model in zip(numbers, comparison.models, strict=True):
        output.say(f"Model {number}: {model}")
    if comparison.lines:
        changes = {number: f"{number} less 1" for number in numbers}
        table = score_table("Answers to {rows} rows", comparison.lines, {n: f"Model {n}" for n in numbers}, changes)
        show_tables(output, [table])
    losses = [
        f"{loss:.3f} for model {n}" for n, loss in zip(numbers, comparison.losses, strict=True) if loss is not None
    ]
    if losses:
        output.say(f"Loss for each token: {', '.join(losses)}.")
    for number, count in zip(numbers, comparison.cut_answers, strict=True):
        if count:
            output.say(f"Model {number} did not finish {count:,} answers. If it needs longer, raise --max-new-tokens.")


def show_sizing(output: Output, sizing: Sizing, report: Report) -> None:
    output.findings(report)
    output.say(f"For {sizing.load}:", style="bold")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    rows = list(map(option_row, sizing.options[:SHOWN_OPTIONS]))
    for heading, cells in zip(HEADINGS, zip(*rows, strict=True), strict=True):
        table.add_column(heading, width=max(map(len, [*cells, *heading.split()])))
    for row in rows:
        table.add_row(*map(plain, row))
    output.console.print(table)
    if more := len(sizing.options[SHOWN_OPTIONS:]):
        output.say(f"--json lists {more} more.", style="dim")
    output.say(legend(sizing), style="dim")
    first = sizing.options[0]
    output.say("For the first, put this in the pipeline file:", style="bold")
    if first.quantize:
        output.say(f"  export: {{quantize: {first.quantize}}}")
    env = "".join(f"{name}: {value}, " for name, value in first.env.items())
    settings = f"instance: {first.instance}, count: {first.count}, shards: {first.shards}"
    output.say(f"  serve: {{engine: '{sizing.engine}', {settings}{f', env: {{{env[:-2]}}}' if env else ''}}}")

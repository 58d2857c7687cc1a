"""Puts a run into words: its verdict, the score tables that every report leads with, and a few lines of summary."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tunegate.core.errors import Finding
from tunegate.core.privacy import mask
from tunegate.stages.evaluate.scoring.scores import LEVEL, Change, Figure, Scorecard, ScoreLine
from tunegate.store.runs import Run, RunRecord, Trial

MODEL_HEADINGS = {"base": "Base", "live": "Live", "tuned": "New", "served": "As served"}
LEGEND = "In brackets is the 95% interval."
TRIAL_LEGEND = "The score is the lowest loss on those rows, or the best metric_for_best_model."
CHART_WIDTH = 260
CHART_HEIGHT = 80
LISTED_FINDINGS = 5
LOSS_RULES = ("quality.beats-live", "quality.no-loss-regression")


class ScoreTable(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


def percent(value: float) -> str:
    """Round to a whole percent, but never up to 100 or down to 0, which would hide the last wrong or right row."""
    return f"{value:.1%}" if 0 < value < 0.005 or 0.995 <= value < 1 else f"{value:.0%}"


def _figure_text(figure: Figure | None) -> str:
    return f"{percent(figure.value)} ({100 * figure.low:.0f} to {100 * figure.high:.0f})" if figure else ""


def _change_text(change: Change | None, rows: int) -> str:
    if not change:
        return ""
    value, low, high = (f"{round(100 * number):+d}" for number in (change.value, change.low, change.high))
    chance = f", p = {change.p_value:.2g}" if change.value < 0 else ""
    subset = f", on {change.rows:,} rows" if change.rows not in (None, rows) else ""
    return f"{value} ({low} to {high}){chance}{subset}"


def worst_comparison(card: Scorecard | None, *, has_higher_loss: bool = False) -> str:
    """Put the score that has fallen most surely, or else risen least, into a sentence."""
    lines = [*card.lines, *card.unnamed] if card else []
    loss = "The new model has a significantly higher loss than the live one" if has_higher_loss else ""
    other = next((name for name in ("live", "base") if any(name in line.changes for line in lines)), None)
    if other is None:
        return loss and f"{loss}."

    def badness(line: ScoreLine) -> tuple[bool, float]:
        return line.changes[other].p_value <= LEVEL, -line.changes[other].value

    line = max((line for line in lines if other in line.changes), key=badness)
    change = line.changes[other]
    before = line.figures[other].value if change.other_value is None else change.other_value
    count = f"{change.rows or line.rows:,}"
    rows = f"{count} held-out rows" if line.rows_of == "held_out" else f"the live release's own {count} rows"
    figures = f"{line.score} goes from {percent(before)} to {percent(round(before + change.value, 9))} on {rows}"
    name = "the live one" if other == "live" else "its base"
    if change.p_value <= LEVEL:
        return f"The new model is significantly worse than {name}: {figures}."
    if loss:
        return f"{loss}, and at worst {figures}."
    if change.value < 0:
        return f"The new model scores lower than {name}, which may be chance: {figures}."
    return f"The new model scores no lower than {name}: at worst, {figures}."


def score_table(
    title: str, lines: Sequence[ScoreLine], models: Mapping[str, str], changes: Mapping[str, str]
) -> ScoreTable:
    """Build a table with a column for each of the figures and changes that are named, and that some line has."""
    models = {name: heading for name, heading in models.items() if any(name in line.figures for line in lines)}
    changes = {name: heading for name, heading in changes.items() if any(name in line.changes for line in lines)}
    most = max(line.rows for line in lines)
    rows = [
        [
            line.score if line.rows == most else f"{line.score} ({line.rows:,} rows)",
            *(_figure_text(line.figures.get(name)) for name in models),
            *(_change_text(line.changes.get(name), line.rows) for name in changes),
        ]
        for line in lines
    ]
    return ScoreTable(title.format(rows=f"{most:,}"), ["Score", *models.values(), *changes.values()], rows)


def score_tables(card: Scorecard | None) -> list[ScoreTable]:
    titled = (
        ("Answers to {rows} held-out rows", card.of("held_out") if card else []),
        ("Answers to the live release's own {rows} rows", card.of("live") if card else []),
    )
    return [score_table(title, lines, MODEL_HEADINGS, {"live": "New less live"}) for title, lines in titled if lines]


def trial_tables(record: RunRecord) -> list[ScoreTable]:
    def fate(trial: Trial) -> str:
        if trial.failure:
            return f"Failed. {mask(trial.failure)}"
        return "Chosen" if trial.chosen else f"Compared at {trial.share:.0%} of its steps" if trial.share else ""

    rows = [
        [trial.label, "" if trial.score is None else f"{trial.score:.4g}", f"{trial.steps:,}", fate(trial)]
        for trial in record.trials
    ]
    title = "Trials, ranked on the validation rows"
    return [ScoreTable(title, ["Options", "Score", "Steps", "Outcome"], rows)] if rows else []


def score_text(card: Scorecard | None) -> list[str]:
    """Write the tables as plain lines, for a chat message, in which columns would not line up."""
    lines = []
    for table in score_tables(card):
        lines.append(f"{table.title}:")
        for score, *cells in table.rows:
            named = (
                f"{heading.lower()} {cell}" for heading, cell in zip(table.headings[1:], cells, strict=True) if cell
            )
            lines.append(f"{score}: {'; '.join(named)}")
    return lines


def charts(card: Scorecard | None, run_id: str) -> list[dict[str, Any]]:
    """Give the points of each score over the releases, ending in this run. A score needs two of them."""
    if not card:
        return []
    runs = [*((release.run_id, release.scores) for release in card.history), (run_id, card.scores("tuned"))]
    found = []
    for score in runs[-1][1]:
        points = [
            {"x": round(CHART_WIDTH * n / max(1, len(runs) - 1), 1), "y": round(CHART_HEIGHT * (1 - scores[score]), 1)}
            | {"run_id": run, "value": percent(scores[score])}
            for n, (run, scores) in enumerate(runs)
            if score in scores
        ]
        if len(points) > 1:
            found.append({"score": score, "points": points, "width": CHART_WIDTH, "height": CHART_HEIGHT})
    return found


def verdict(record: RunRecord) -> str:
    """Return the run's state as a short heading, such as "Released" or "Blocked at validate"."""
    if record.state == "running":
        return "Waiting for approval" if record.stage == "approval" else "Running"
    if record.state == "passed":
        return "Up to date" if record.up_to_date_with else "Released" if record.endpoint else "Passed"
    return record.state.capitalize() + (f" at {record.stage}" if record.stage else "")


def outcome(record: RunRecord) -> str:
    """Say in a sentence or two what the run means for the endpoint."""
    if record.state == "running":
        return "The new model has passed its gates. Resume the run in Prefect to release it or turn it down."
    if record.state != "passed" and record.stage == "publish":
        kept = f"The release serves at {record.endpoint.place}" if record.endpoint else "The model passed its gates"
        return f"{kept}, and is not published yet. The next run publishes it."
    if record.up_to_date_with:
        return f"There was nothing new to release. The live release, from run {record.up_to_date_with}, is answering."
    if record.state == "passed":
        return f"Serving at {record.endpoint.place}" if record.endpoint else f"The model is in {record.artifact}"
    if any(finding.rule in ("release.left-over", "run.killed") for finding in record.report.findings):
        return "The next run will undo any unfinished release. `tunegate status` shows what is serving and billing."
    return "Nothing was released. What was live before stays live."


def comparison(record: RunRecord) -> str:
    """Say in a sentence how the new model compares with the live one where it does worst. It may be empty."""
    has_higher_loss = any(finding.rule in LOSS_RULES for finding in record.report.findings)
    return mask(worst_comparison(record.scorecard, has_higher_loss=has_higher_loss))


def warnings_of(record: RunRecord) -> list[Finding]:
    return [finding for finding in record.report.findings if finding.severity == "warning"]


def _more(findings: list[Finding], kind: str) -> list[str]:
    left_out = len(findings) - LISTED_FINDINGS
    return [f"And {left_out:,} more {kind}, which the report lists."] if left_out > 0 else []


def lead_lines(record: RunRecord) -> list[str]:
    """Give the worst comparison and the warnings, which a reader must see before any table."""
    warnings = warnings_of(record)
    listed = [f"Warning {each.rule} ({each.subject}): {each.message}" for each in warnings[:LISTED_FINDINGS]]
    return [*filter(None, [comparison(record)]), *map(mask, listed), *_more(warnings, "warnings")]


def summary_lines(record: RunRecord) -> list[str]:
    lines = [outcome(record)]
    for error in record.report.errors[:LISTED_FINDINGS]:
        lines += [f"{error.rule} ({error.subject}): {error.message}", f"Fix: {error.remedy}"]
    lines += _more(record.report.errors, "errors")
    if (metrics := record.metrics) and not record.up_to_date_with:
        lines.append(f"Held-out loss: {metrics.losses}.")
    return [*map(mask, lines), f"Report: {Run(record).report}"]

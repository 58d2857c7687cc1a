"""Puts a scorecard into words: the table that every report leads with, and the charts of the page."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tunegate.store.scores import Change, Figure, Scorecard, ScoreLine

MODEL_HEADINGS = {"base": "Base", "live": "Live", "tuned": "New"}
LEGEND = "In brackets is the 95% interval."
CHART_WIDTH = 260
CHART_HEIGHT = 80


class ScoreTable(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


def percent(value: float) -> str:
    """Round to a whole percent, but never up to 100 or down to 0, which would hide the last wrong or right row."""
    return f"{value:.1%}" if 0 < value < 0.005 or 0.995 <= value < 1 else f"{value:.0%}"


def figure_text(figure: Figure | None) -> str:
    return f"{percent(figure.value)} ({100 * figure.low:.0f} to {100 * figure.high:.0f})" if figure else ""


def change_text(change: Change | None) -> str:
    if not change:
        return ""
    value, low, high = (f"{round(100 * number):+d}" for number in (change.value, change.low, change.high))
    return f"{value} ({low} to {high})" + (f", p = {change.p_value:.2g}" if change.value < 0 else "")


def score_table(
    title: str, lines: Sequence[ScoreLine], models: Mapping[str, str], changes: Mapping[str, str]
) -> ScoreTable:
    """Build a table with a column for each of the figures and changes that are named, and that some line has."""
    models = {name: heading for name, heading in models.items() if any(name in line.figures for line in lines)}
    changes = {name: heading for name, heading in changes.items() if any(name in line.changes for line in lines)}
    rows = [
        [
            line.score if line.rows == most else f"{line.score} ({line.rows:,} rows)",
            *(figure_text(line.figures.get(name)) for name in models),
            *(change_text(line.changes.get(name)) for name in changes),
        ]
        for most in [max(line.rows for line in lines)]
        for line in lines
    ]
    heading = title.format(rows=f"{max(line.rows for line in lines):,}")
    return ScoreTable(heading, ["Score", *models.values(), *changes.values()], rows)


def score_tables(card: Scorecard | None) -> list[ScoreTable]:
    titled = (
        ("Answers to {rows} held-out rows", card.of("held_out") if card else []),
        ("Answers to the live release's own {rows} rows", card.of("live") if card else []),
    )
    return [score_table(title, lines, MODEL_HEADINGS, {"live": "New less live"}) for title, lines in titled if lines]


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

"""Puts the scores of the models' answers into the tables of the quality suite."""

from collections.abc import Mapping, Sequence

from tunegate.facts.tables import Floor, Power, Score, ScoreChange, Table
from tunegate.store.scores import Scorecard, ScoreLine

# With fewer right answers than this to lose, the paired test cannot reach 5%.
LEAST_RIGHT_ROWS = 5


def _changes(lines: Sequence[ScoreLine], other: str) -> list[ScoreChange]:
    rows = [
        ScoreChange(
            line.score,
            line.rows,
            line.figures[other].value,
            line.figures["tuned"].value,
            *(change.value, change.low, change.high),
            change.worse_rows,
            change.better_rows,
            change.p_value,
        )
        for line in lines
        if (change := line.changes.get(other))
    ]
    return sorted(rows, key=lambda row: row.p_value)


def _power(lines: Sequence[ScoreLine]) -> list[Power]:
    """Measure how large a drop could hide in each score that is not a part of another."""
    return [
        Power(line.score, line.rows, round(-change.low, 2), change.p_value, change.rows_needed)
        for line in lines
        if (change := line.changes.get("live")) and not line.score.startswith("json_fields.")
    ]


def answers_decide(lines: Sequence[ScoreLine]) -> bool:
    """Say whether the answers can tell if the new model is worse than the live one. If not, the loss has to."""
    rows = {line.score: line.rows for line in lines}
    text_rows = max((count for score, count in rows.items() if score != "tool_call"), default=0)
    # Valid JSON, or rightly calling no tool, says nothing of what a text says.
    of_form = ("json_valid", "tool_call") if text_rows > rows.get("tool_call", 0) / 4 else ("json_valid",)
    compared = [line for line in lines if "live" in line.changes and line.score not in of_form]
    if any(line.rows >= text_rows / 2 and _is_free_field(line) for line in compared):
        compared = [line for line in compared if not line.score.startswith(("exact", "json_fields"))]

    def can_tell(line: ScoreLine) -> bool:
        live = line.figures["live"].value
        # Free text matches its reference word for word only by luck.
        return round(live * line.rows, 6) >= LEAST_RIGHT_ROWS and (line.score != "exact" or live >= 0.5)

    is_flawless = bool(compared) and all(line.figures["tuned"].value == 1 for line in compared)
    return is_flawless or any(map(can_tell, compared))


def _is_free_field(line: ScoreLine) -> bool:
    """Say whether this is a JSON field that neither model gets word for word, such as a summary."""
    return line.score.startswith("json_fields.") and all(figure.value < 0.1 for figure in line.figures.values())


def measure_scores(card: Scorecard, floors: Mapping[str, float]) -> dict[str, Table]:
    own = card.of("held_out")
    scores = {line.score: Score(line.score, line.rows, *line.figures["tuned"].model_dump().values()) for line in own}
    return {
        "scores": list(scores.values()),
        # A user's metric may have left out every row, which must not count as meeting its floor.
        "floors": [Floor(*scores.get(name, (name, 0, 0.0, 0.0, 1.0)), floor) for name, floor in floors.items()],
        "scores_against_base": _changes(own, "base"),
        "scores_against_live": _changes(own, "live"),
        "scores_on_live_rows": _changes(card.of("live"), "live"),
        "power": _power(own),
    }

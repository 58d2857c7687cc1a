"""The scores of a run's models, as its record stores them."""

from typing import Literal

from pydantic import BaseModel, Field

RowsOf = Literal["held_out", "live"]
"""The rows that this run holds out, or those that the live release was scored on."""


class Figure(BaseModel):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


class Change(Figure):
    """How much higher the new model scores than another, on the same rows."""

    worse_rows: int
    better_rows: int
    p_value: float = 1
    """How often equal models would differ this much for the worse, in any of the scores."""
    rows_needed: int


class ScoreLine(BaseModel):
    score: str
    rows_of: RowsOf = "held_out"
    rows: int
    figures: dict[str, Figure]
    """The score of each model, under `base`, `live` or `tuned`."""
    changes: dict[str, Change] = Field(default_factory=dict)
    """The change from `base` and from `live`. A score that only informs has none."""


class ShownRow(BaseModel):
    prompt: str
    reference: str
    answers: dict[str, str]
    rows_of: RowsOf = "held_out"


class Confusion(BaseModel):
    part: str
    reference: str
    answer: str
    rows: int


class ReleaseScores(BaseModel):
    run_id: str
    scores: dict[str, float]


class Scorecard(BaseModel):
    lines: list[ScoreLine] = Field(default_factory=list)
    worse: list[ShownRow] = Field(default_factory=list)
    """Some of the rows on which the new model scores below the live one, the worst first."""
    worse_rows: int = 0
    wrong: list[ShownRow] = Field(default_factory=list)
    """Some of the other rows on which the new model falls short."""
    confusions: list[Confusion] = Field(default_factory=list)
    history: list[ReleaseScores] = Field(default_factory=list)
    """The earlier releases, the oldest first."""

    def of(self, rows_of: RowsOf) -> list[ScoreLine]:
        return [line for line in self.lines if line.rows_of == rows_of]

    def scores(self, model: str) -> dict[str, float]:
        return {line.score: line.figures[model].value for line in self.of("held_out") if model in line.figures}

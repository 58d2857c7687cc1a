"""Measurements of each row. The data suite judges them as tables, so the names of their fields are public."""

from typing import Literal, NamedTuple


class Unreadable(NamedTuple):
    place: str
    cause: str


class DataRow(NamedTuple):
    place: str
    tokens: int
    tokens_past_context: int
    answer_characters: int
    answer_tokens: int
    cut_answer_tokens: int
    trained_stop_tokens: int


class DoubledToken(NamedTuple):
    place: str
    token: str


class CallProblem(NamedTuple):
    place: str
    tool: str
    kind: Literal["undeclared", "arguments", "unlisted", "schema", "no tools"]
    detail: str


class LeftOut(NamedTuple):
    place: str
    kind: Literal["row", "reasoning"]
    """It is `row` for a row that is marked as a bad example, or `reasoning` that the chat template drops."""
    key: str

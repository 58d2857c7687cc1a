"""Keeps the users' rows on their machine. Whatever leaves it gets counts and line numbers."""

from typing import Self

HIDDEN = "[not shown]"


class Quoting(str):
    """A text that may quote rows or answers. It carries the form in which it may leave the machine."""

    shared: str

    def __new__(cls, text: str, shared: str = "") -> Self:
        quoting = super().__new__(cls, text)
        quoting.shared = shared
        return quoting


def shared(text: str) -> str:
    return text.shared if isinstance(text, Quoting) else text


def quote(own_words: str, quoted: object, ending: str = "") -> Quoting:
    """Join tunegate's own words and a quotation, which stays on the machine."""
    return Quoting(f"{own_words}{quoted}{ending}", f"{own_words}{HIDDEN}{ending}")

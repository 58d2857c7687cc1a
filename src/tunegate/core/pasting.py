"""Recognises what comes along when text is copied from a chat or a web page."""

import re

FENCE = re.compile(r"\s*```[\w+-]*\s*")


def starts_with_fence(text: str) -> bool:
    return bool(FENCE.fullmatch(text.lstrip("\ufeff").lstrip().partition("\n")[0]))

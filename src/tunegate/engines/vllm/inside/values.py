"""The kinds of value by which recorded flags and config fields are described. tunegate reads the records with these."""

import json
import re
from typing import Any

# Each kind has a sample, with which the real parser is tried, and a pattern. The first pattern that matches wins.
WORD_KINDS = {
    "a whole number": ("7", r"\s*[-+]?\d+(_\d+)*\s*"),
    "a decimal number": ("0.5", r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*"),
    "a size such as 8K": ("8k", r"\d+[KMGT]|\d+(\.\d+)?[kmgt]"),
    "auto": ("auto", r"(?i)auto"),
    "None": ("None", r"None"),
}
OTHER_WORD_KINDS = {"a JSON object": "{}", "a JSON list": "[]", "text": "some-text"}
JSON_KINDS: dict[str, Any] = {
    "true or false": True,
    "a whole number": 1,
    "a decimal number": 0.5,
    "text": "text",
    "a list": [],
    "a mapping": {},
    "null": None,
}


def word_samples() -> dict[str, str]:
    return {kind: sample for kind, (sample, _) in WORD_KINDS.items()} | OTHER_WORD_KINDS


def word_kind(word: str) -> str:
    """Name the kind of a flag's value."""
    for kind, (_, pattern) in WORD_KINDS.items():
        if re.fullmatch(pattern, word):
            return kind
    try:
        value = json.loads(word)
    except (ValueError, RecursionError):
        return "text"
    return "a JSON object" if isinstance(value, dict) else "a JSON list" if isinstance(value, list) else "text"


def json_kind(value: object) -> str:
    """Name the kind of a value in config.json."""
    return next(kind for kind, sample in JSON_KINDS.items() if type(sample) is type(value))

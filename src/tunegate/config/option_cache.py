"""Remembers training options that passed their check, because that check imports torch and takes seconds."""

import json
from contextlib import suppress
from hashlib import sha256
from importlib.util import find_spec
from typing import Any

from tunegate.config.options import check_options, trackers
from tunegate.config.problems import Problem
from tunegate.core.home import home
from tunegate.core.records import write_text
from tunegate.core.versions import library_versions


def checked_options(section: str, given: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
    """Like `check_options`, but ask the libraries only about options that these versions have not passed yet."""
    if not given:
        return {}, []
    question = repr((section, given, library_versions()))
    path = home() / "cache" / "options" / f"{sha256(question.encode()).hexdigest()}.json"
    with suppress(OSError, ValueError):
        remembered = json.loads(path.read_bytes())
        # A tracker may have been uninstalled since.
        if isinstance(remembered, dict) and all(map(find_spec, trackers(remembered))):
            return remembered, []
    options, problems = check_options(section, given)
    if not problems:
        with suppress(OSError):
            write_text(path, json.dumps(options))
    return options, problems

"""Loads a user's own metric, which is named `module:function`."""

import inspect
import sys
from collections.abc import Sequence
from copy import deepcopy
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

from tunegate.artifact.digest import file_digest
from tunegate.config.pipeline import Quality
from tunegate.config.quality import metric_of
from tunegate.core.errors import ConfigError, StageFailed
from tunegate.core.masking import mask
from tunegate.core.privacy import quote
from tunegate.scoring.metrics import Attempt, Metric, RowScores

FORM = "Write it as function(answer, reference), returning a number from 0 to 1, or None to leave the row out."


def _function(name: str, folder: Path) -> Any:
    module, _, function = name.partition(":")
    sys.path.insert(0, str(folder))
    invalidate_caches()
    try:
        return getattr(import_module(module), function)
    except (Exception, SystemExit) as error:  # Importing runs the user's code.
        message = f"It cannot be imported: {type(error).__name__}: {mask(str(error))[:300]}"
        remedy = f"Put the module in {folder}, or install it."
        raise ConfigError.of("config.invalid", name, message, remedy) from None
    finally:
        sys.path.remove(str(folder))


def source_digests(settings: Quality, folder: Path) -> list[str]:
    """Return a digest of each metric's module beside the pipeline file, so that an edit counts as a change."""
    modules = (name.partition(":")[0] for name in (*settings.metrics, *map(metric_of, settings.min)) if ":" in name)
    places = (folder.joinpath(*module.split(".")) for module in modules)
    paths = (path for place in places for path in (place.with_suffix(".py"), place / "__init__.py"))
    return [file_digest(path) for path in paths if path.is_file()]


def own_metric(name: str, folder: Path) -> Metric:
    function = _function(name, folder)
    try:
        signature = inspect.signature(function)
        extras = ["messages"] if "messages" in signature.parameters else []
        signature.bind("", "", **dict.fromkeys(extras))
    except (TypeError, ValueError):
        raise ConfigError.of("config.invalid", name, "It does not take an answer and a reference.", FORM) from None

    def score(attempt: Attempt) -> RowScores:
        question = attempt.question
        try:
            value = function(attempt.answer, question.reference, **{key: deepcopy(question.messages) for key in extras})
            if value is None:
                return {}
            if not isinstance(value, str) and 0 <= float(value) <= 1:
                return {name: float(value)}
            cause, detail = "It returned ", f"{value!r:.80}"
        except (Exception, SystemExit) as error:  # A metric that wraps a command-line tool may exit.
            cause, detail = f"It raised {type(error).__name__}: ", str(error)[:200]
        message = quote(cause, mask(f"{detail}, for the answer {attempt.answer!r:.200}"), ".")
        raise StageFailed.of("quality.metric", name, message, f"{FORM} A model may answer anything.")

    def metric(attempts: Sequence[Attempt]) -> list[RowScores]:
        return [{} if attempt.question.calls else score(attempt) for attempt in attempts]

    return metric

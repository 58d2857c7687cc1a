"""Chooses the metrics for a set of rows, from the settings or from what the reference answers look like."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tunegate.config.pipeline import Quality
from tunegate.config.problems import Problem, suggest
from tunegate.config.quality import MACRO_F1, metric_of
from tunegate.data.profile import LABEL_CHARACTERS, WHOLE_ANSWER, DataProfile, label_of
from tunegate.data.questions import Question, json_fields, read_json
from tunegate.evaluate.job import RowResult
from tunegate.scoring.judge_model import JudgeModel
from tunegate.scoring.metrics import NUMBER, SHIPPED, Attempt, Metric
from tunegate.scoring.own_metrics import own_metric

# Nobody writes a longer answer word for word as the reference does.
EXACT_CHARACTERS = 200
# A longer number is an amount, even if it repeats.
CLASS_DIGITS = 3
# GSM8K and its kin end a worked answer with #### and the result.
NUMERIC = re.compile(rf"(?s:.*####\s*)?{NUMBER.pattern}\s?[%€]?\.?")


def _are_labels(references: Sequence[str], profile: DataProfile | None) -> bool:
    """Say whether the answers repeat. A few held-out rows may not show that, so the training rows are asked first."""
    if profile and (counts := profile.labels.get(WHOLE_ANSWER)):
        return 2 <= len(counts) <= sum(counts.values()) / 2
    return 2 <= len(set(map(label_of, references))) <= len(references) / 2


def _by_looks(questions: Sequence[Question], profile: DataProfile | None) -> Iterator[str]:
    references = [question.reference for question in questions if not question.calls]

    def share(has_look: Callable[[str], object]) -> float:
        return sum(bool(has_look(text)) for text in references) / len(references)

    if any(question.is_pair for question in questions):
        yield "preference"
    if any(question.calls for question in questions):
        yield "tool_call"
    if not references:
        return
    if share(lambda text: read_json(text) is not None) >= 0.5:
        yield from ("exact", "json_valid", *["json_fields"] * bool(share(lambda text: json_fields(read_json(text)))))
        return
    is_number = share(NUMERIC.fullmatch) >= 0.8
    longest = CLASS_DIGITS if is_number else LABEL_CHARACTERS
    is_label = share(lambda text: len(text) <= longest) >= 0.8 and _are_labels(references, profile)
    # These two forgive a capital or a comma, which `exact` would count as harm.
    if is_label or is_number:
        yield from ["label"] * is_label + ["number"] * is_number
    else:
        yield from ["exact"] * (share(lambda text: len(text) <= EXACT_CHARACTERS) >= 0.8) + ["chrf"]


def choose_metrics(settings: Quality, questions: Sequence[Question], profile: DataProfile | None = None) -> list[str]:
    """Return the metrics that are named, or else those that suit the answers. A floor or a judge adds its metric."""
    chosen = [*(settings.metrics or _by_looks(questions, profile)), *map(metric_of, settings.min)]
    return list(dict.fromkeys([*chosen, *["judge"] * bool(settings.judge)])) if questions else []


def load_metrics(names: Sequence[str], settings: Quality, folder: Path) -> dict[str, Metric]:
    """Load the metrics. A user's own is looked for in `folder` first, and a judge is asked for a trial grade."""
    metrics: dict[str, Metric] = {}
    for name in names:
        if name == "judge" and settings.judge:
            metrics[name] = judge = JudgeModel(settings.judge)
            judge.check()
        else:
            metrics[name] = SHIPPED.get(name) or own_metric(name, folder)
    return metrics


def unusable_scores(settings: Quality, questions: Sequence[Question]) -> Iterator[Problem]:
    """Find the named metrics and floors that no row would give a score for."""
    attempts = [Attempt(question, RowResult()) for question in questions]
    has_text = any(not question.calls for question in questions)
    for key, names in (("quality.metrics", settings.metrics), ("quality.min", settings.min)):
        for name in names:
            metric = SHIPPED.get(metric_of(name))
            given = {score for scores in metric(attempts) for score in scores} if metric else {name} if has_text else ()
            if ("label" if name == MACRO_F1 else name) not in given:
                remedy = suggest(name, given) if given else "Remove it, or give rows with answers of that kind."
                yield Problem(key, f"No held-out row has an answer that {name} can score.", remedy)

"""Scores several models on the same rows, and sets the new one beside the others."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tunegate.config.quality import MACRO_F1
from tunegate.core.masking import mask
from tunegate.data.profile import LABEL_CHARACTERS, WHOLE_ANSWER, label_of, labels_in
from tunegate.data.questions import question_of
from tunegate.data.rows import Row
from tunegate.evaluate.job import Results, row_key
from tunegate.scoring.metrics import Attempt, Metric, RowScores, chrf_scorer
from tunegate.scoring.statistics import bootstrap_figure, mean_figure, p_values_of_harm, paired_change
from tunegate.store.scores import Confusion, Figure, RowsOf, Scorecard, ScoreLine, ShownRow

NEW = "tuned"
# Overlap rewards wording, so a right answer in other words would count as harm.
ONLY_INFORMING = ("chrf",)
MOST_SCORES = 100
SHOWN_ROWS = 25
SHOWN_CHARACTERS = 1000


@dataclass(frozen=True)
class Scored:
    """One model's scores on one set of rows."""

    keys: list[str]
    attempts: list[Attempt]
    rows: list[RowScores]
    figures: dict[str, Figure]


def _macro_f1(attempts: Sequence[Attempt]) -> Figure:
    from sklearn.metrics import f1_score

    numbers = {label: n for n, label in enumerate(sorted({label_of(a.question.reference) for a in attempts}))}
    wanted = np.array([numbers[label_of(attempt.question.reference)] for attempt in attempts])
    given = np.array([numbers.get(label_of(attempt.answer), -1) for attempt in attempts])
    return bootstrap_figure(
        len(attempts),
        lambda rows: f1_score(wanted[rows], given[rows], labels=np.unique(wanted[rows]), average="macro"),
    )


def _corpus_chrf(attempts: Sequence[Attempt]) -> Figure:
    # sacrebleu's public call would count every resample's n-grams again.
    texts = [attempt.answer for attempt in attempts], [[attempt.question.reference for attempt in attempts]]
    counts = np.array(chrf_scorer()._extract_corpus_statistics(*texts))
    return bootstrap_figure(
        len(attempts), lambda rows: chrf_scorer()._compute_score_from_stats(counts[rows].sum(0).tolist()).score / 100
    )


def score_model(rows: Sequence[Row], results: Results, metrics: Mapping[str, Metric], floors: Sequence[str]) -> Scored:
    """Score a model. The rarest of very many JSON fields get no figure of their own, unless they have a floor."""
    asked = [(row_key(row), question) for row in rows if (question := question_of(row))]
    attempts = [Attempt(question, results[key]) for key, question in asked]
    by_row: list[RowScores] = [{} for _ in attempts]
    figures = {}
    for metric in metrics.values():
        scored = metric(attempts)
        counts = Counter(name for scores in scored for name in scores)
        kept = {*floors, *dict(counts.most_common(MOST_SCORES))}
        for name in filter(kept.__contains__, counts):
            own = {number: float(scores[name]) for number, scores in enumerate(scored) if name in scores}
            for number, value in own.items():
                by_row[number][name] = value
            figures[name] = _corpus_chrf([attempts[n] for n in own]) if name == "chrf" else mean_figure([*own.values()])
            if name == "label":
                figures[MACRO_F1] = _macro_f1([attempts[number] for number in own])
    return Scored([key for key, _ in asked], attempts, by_row, figures)


def _differences(new: Scored, other: Scored, score: str) -> dict[int, float]:
    pairs = enumerate(zip(new.rows, other.rows, strict=True))
    return {n: ours[score] - theirs[score] for n, (ours, theirs) in pairs if score in ours and score in theirs}


def score_lines(sets: Mapping[RowsOf, Mapping[str, Scored]]) -> list[ScoreLine]:
    """Give a line for each score of the new model on each set of rows, with its change from each other model."""
    lines = [
        ScoreLine(
            score=score,
            rows_of=rows_of,
            rows=sum(("label" if score == MACRO_F1 else score) in row for row in models[NEW].rows),
            figures={name: model.figures[score] for name, model in models.items() if score in model.figures},
        )
        for rows_of, models in sets.items()
        for score in models[NEW].figures
    ]
    for other in {name for models in sets.values() for name in models} - {NEW}:
        _add_changes([line for line in lines if other in line.figures], sets, other)
    return lines


def _add_changes(lines: Sequence[ScoreLine], sets: Mapping[RowsOf, Mapping[str, Scored]], other: str) -> None:
    # A row that is repeated, or is in both sets, is one piece of evidence.
    keys = dict.fromkeys(key for models in sets.values() for key in models[NEW].keys)
    places = {key: place for place, key in enumerate(keys)}
    tested = []
    for line in lines:
        new = sets[line.rows_of][NEW]
        if line.score in ONLY_INFORMING or not (
            differences := _differences(new, sets[line.rows_of][other], line.score)
        ):
            continue
        line.changes[other] = paired_change(np.array(list(differences.values())))
        by_question = np.bincount([places[new.keys[n]] for n in differences], list(differences.values()), len(places))
        tested.append((line.changes[other], by_question))
    if tested:
        p_values = p_values_of_harm(np.stack([column for _, column in tested], axis=1))
        for (change, _), p_value in zip(tested, p_values, strict=True):
            change.p_value = p_value


def _shortened(text: str) -> str:
    text = mask(text).encode(errors="replace").decode()
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]} ..."


def _shown(models: Mapping[str, Scored], number: int, rows_of: RowsOf) -> ShownRow:
    question = models[NEW].attempts[number].question
    attempts = {name: model.attempts[number] for name, model in models.items()}
    return ShownRow(
        prompt=_shortened(question.messages[-1]["content"]),
        reference=_shortened("\n".join(map(str, question.calls)) or question.reference),
        answers={name: _shortened(str(a.call or a.answer or a.result.answer)) for name, a in attempts.items()},
        rows_of=rows_of,
    )


def _merit(scores: RowScores) -> float:
    """Sum a row's scores up in one number, by which rows are sorted."""
    deciding = [value for name, value in scores.items() if name not in ONLY_INFORMING] or list(scores.values()) or [1]
    return sum(deciding) / len(deciding)


def _confusions(model: Scored) -> Iterator[tuple[str, str, str]]:
    for attempt, scores in zip(model.attempts, model.rows, strict=True):
        question = attempt.question
        given = dict(labels_in(replace(question, reference=attempt.answer, calls=[*filter(None, [attempt.call])])))
        for part, label in labels_in(question):
            score = "tool_call" if question.calls else "label" if part == WHOLE_ANSWER else "json_fields"
            if scores.get(score, 1) < 1 and given.get(part) != label:
                yield part, label[:LABEL_CHARACTERS], given.get(part, "(none)")[:LABEL_CHARACTERS]


def make_scorecard(sets: Mapping[RowsOf, Mapping[str, Scored]]) -> Scorecard:
    worse: dict[str, tuple[float, RowsOf, int]] = {}
    wrong: dict[str, tuple[float, RowsOf, int]] = {}
    for rows_of, models in reversed(list(sets.items())):
        for number, key in enumerate(models[NEW].keys):
            merit = _merit(models[NEW].rows[number])
            if "live" in models and (change := merit - _merit(models["live"].rows[number])) < 0:
                worse[key] = (change, rows_of, number)
            elif merit < 1 and rows_of == "held_out":
                wrong[key] = (merit, rows_of, number)

    def shown(rows: Mapping[str, tuple[float, RowsOf, int]]) -> list[ShownRow]:
        return [_shown(sets[rows_of], number, rows_of) for _, rows_of, number in sorted(rows.values())[:SHOWN_ROWS]]

    confused = Counter(_confusions(next(iter(sets.values()))[NEW])) if sets else Counter()
    return Scorecard(
        lines=score_lines(sets),
        worse=shown(worse),
        worse_rows=len(worse),
        wrong=shown(wrong),
        confusions=[
            Confusion(part=_shortened(part), reference=_shortened(reference), answer=_shortened(answer), rows=rows)
            for (part, reference, answer), rows in confused.most_common(SHOWN_ROWS)
        ],
    )

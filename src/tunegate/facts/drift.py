"""Compares the training data with that of the live release."""

import re
from collections.abc import Iterator

import numpy as np

from tunegate.data.profile import DataProfile
from tunegate.facts.tables import DataChange, LabelChange, LengthChange, PartShift, Table, TextKind

TABLES = ("data_change", "label_changes", "part_shifts", "length_changes")
# Dates repeat as labels do, but old ones are meant to drop out.
PASSING = re.compile(r"\d{4}-W?\d\d|\d\d?[./]\d\d?[./]\d\d|\b(19|20)\d\d\b|^null$")


def data_change(new: DataProfile, live: DataProfile, release: str) -> DataChange:
    """Count by prompt. Of a prompt with several answers, the answer has changed only if none of them is left."""
    ours, theirs = new.pairs, live.pairs
    is_kept = np.isin(theirs[:, 0], ours[:, 0])
    shared = np.unique(theirs[is_kept, 0])
    # Multiplying first keeps a row apart from one with its prompt and answer swapped.
    has_same_answer = np.isin(theirs[:, 0] * 3 ^ theirs[:, 1], ours[:, 0] * 3 ^ ours[:, 1])
    changed = len(shared) - len(np.unique(theirs[has_same_answer, 0]))
    gained, lost = int((~np.isin(ours[:, 0], shared)).sum()), int((~is_kept).sum())
    shares = (len(ours) / len(theirs), lost / len(theirs), changed / max(1, len(shared)))
    return DataChange(release, len(theirs), len(ours), gained, lost, len(shared), changed, *shares)


def _label_parts(new: DataProfile, live: DataProfile) -> Iterator[tuple[str, dict[str, int], dict[str, int]]]:
    for part, theirs in live.labels.items():
        if (
            len(theirs) <= sum(theirs.values()) / 4
            and part not in new.free_parts
            and not all(map(PASSING.search, theirs))
        ):
            yield part, new.labels.get(part, {}), theirs


def _shift(part: str, ours: dict[str, int], theirs: dict[str, int]) -> PartShift:
    rows, live_rows = sum(ours.values()), sum(theirs.values())
    shares = {
        label: (theirs.get(label, 0) / live_rows, ours.get(label, 0) / max(1, rows)) for label in (*theirs, *ours)
    }
    moved = {label: abs(after - before) for label, (before, after) in shares.items()}
    most = max(moved, key=moved.__getitem__)
    return PartShift(
        part, min(rows, live_rows), round(sum(moved.values()) / 2, 3), most, *(round(s, 3) for s in shares[most])
    )


def measure_drift(new: DataProfile, live: DataProfile, release: str) -> dict[str, Table]:
    parts = list(_label_parts(new, live))
    lengths: list[tuple[TextKind, float, float]] = [
        ("prompt", live.prompt_characters / len(live.pairs), new.prompt_characters / len(new.pairs)),
        ("answer", live.answer_characters / len(live.pairs), new.answer_characters / len(new.pairs)),
    ]
    return {
        "data_change": [data_change(new, live, release)],
        "label_changes": [
            LabelChange(label, part, rows, ours.get(label, 0), ours.get(label, 0) / rows)
            for part, ours, theirs in parts
            for label, rows in theirs.items()
        ],
        "part_shifts": [_shift(*part) for part in parts],
        "length_changes": [LengthChange(kind, round(old), round(now), now / old) for kind, old, now in lengths if old],
    }

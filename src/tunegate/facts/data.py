"""Measures the rows as the trainer will see them, after the chat template and truncation."""

from tunegate.data.prepare import PreparedData
from tunegate.data.profile import DataProfile
from tunegate.facts import drift, tables
from tunegate.facts.tables import DataForm, DataSplit, Facts, IdenticalPairs, NotChecked, Situation, Table


def _forms(data: PreparedData) -> list[DataForm]:
    return [DataForm(form, n, data.without_template[form], data.unfit_forms[form]) for form, n in data.forms.items()]


def _splits(data: PreparedData) -> list[DataSplit]:
    train, held_out, unseen = data.train, data.held_out, len(data.held_out.unseen)
    trained = [DataSplit("train", len(train), train.rows_also_in(held_out), *train.repeats())]
    scored = DataSplit("held_out", len(held_out), len(held_out) - unseen, *held_out.repeats(), unseen)
    return [scored] if data.encoding.objective == "none" else [*trained, scored]


def _drift(data: PreparedData, live: tuple[str, DataProfile | None] | None) -> dict[str, Table]:
    if live is None or data.unreadable or not len(data.profile.pairs):
        return dict.fromkeys(drift.TABLES, ())
    if (profile := live[1]) is None:
        return dict.fromkeys(
            drift.TABLES, NotChecked("the data against the live release's (it keeps no summary of any)")
        )
    return drift.measure_drift(data.profile, profile, live[0])


def measure_data(
    data: PreparedData,
    frozen_stop_rows: Table = (),
    live: tuple[str, DataProfile | None] | None = None,
    situation: Situation | None = None,
) -> Facts:
    """Build the data tables. `live` is the live release's run, with the profile of its data."""
    measured = tables.unmeasured("data", "the rows (some cannot be used)") | _drift(data, live)
    measured |= {"unreadable": data.unreadable, "disordered": data.disordered, "doubled_tokens": data.doubled}
    measured["forms"] = _forms(data)
    measured |= {"tool_calls": data.call_problems, "left_out": data.left_out}
    same, pairs = data.identical_pairs, data.forms["preference pairs"]
    measured["identical_pairs"] = [IdenticalPairs(place, len(same), pairs, len(same) / pairs) for place in same[:1]]
    measured["frozen_stop_rows"] = frozen_stop_rows
    if data.rows:
        measured["rows"] = data.rows
    if not data.unreadable and not data.without_template:
        measured["splits"] = _splits(data)
    longest = max((row.tokens for row in data.rows), default=0)
    context = {
        "max_length": data.encoding.max_length or longest,
        "longest_row_tokens": longest,
        "model_positions": data.encoding.model_positions or 0,
        **(situation or Situation())._asdict(),
    }
    return Facts("data", measured, context)

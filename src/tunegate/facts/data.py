"""Measures the rows as the trainer will see them, after the chat template and truncation."""

from tunegate.data.prepare import PreparedData
from tunegate.facts import tables
from tunegate.facts.tables import DataForm, DataSplit, Facts, Table


def measure_data(data: PreparedData, frozen_stop_rows: Table = ()) -> Facts:
    measured = tables.unmeasured("data", "the rows (some cannot be used)")
    measured |= {"unreadable": data.unreadable, "disordered": data.disordered, "doubled_tokens": data.doubled}
    measured["forms"] = [DataForm(form, rows, data.without_template[form]) for form, rows in data.forms.items()]
    measured |= {"tool_calls": data.call_problems, "left_out": data.left_out}
    measured["frozen_stop_rows"] = frozen_stop_rows
    if data.rows:
        measured["rows"] = data.rows
    if not data.unreadable and not data.without_template:
        sides = (("train", data.train, data.held_out), ("held_out", data.held_out, data.train))
        measured["splits"] = [
            DataSplit(name, len(split), split.rows_also_in(other), *split.repeats()) for name, split, other in sides
        ]
    longest = max((row.tokens for row in data.rows), default=0)
    context = {
        "max_length": data.encoding.max_length or longest,
        "longest_row_tokens": longest,
        "model_positions": data.encoding.model_positions or 0,
    }
    return Facts("data", measured, context)

"""The rows as the trainer will see them."""

from tunegate.data.prepare import PreparedData
from tunegate.facts import tables
from tunegate.facts.tables import DataRow, DataSplit, Facts


def measure_data(data: PreparedData, model_positions: int | None) -> Facts:
    measured = tables.unmeasured("data", "the rows (some cannot be read)")
    measured["unreadable"] = data.unreadable
    rows = [
        DataRow(
            row.row.place,
            row.full_tokens,
            max(0, min(row.full_tokens, data.max_length or row.full_tokens) - model_positions)
            if model_positions
            else 0,
            row.row.shortest_answer_characters,
            row.answer_tokens,
            row.cut_answer_tokens,
            row.count_trained(data.stop_token_ids),
        )
        for row in (*data.train, *data.held_out)
    ]
    if rows:
        measured["rows"] = rows
    if not data.unreadable:
        shared = {row.row.prompt_key for row in data.train} & {row.row.prompt_key for row in data.held_out}
        measured["splits"] = [
            DataSplit(name, len(split), sum(row.row.prompt_key in shared for row in split))
            for name, split in (("train", data.train), ("held_out", data.held_out))
        ]
    longest = max((row.tokens for row in rows), default=0)
    context = {
        "max_length": data.max_length or longest,
        "longest_row_tokens": longest,
        "model_positions": model_positions or 0,
    }
    return Facts("data", measured, context)

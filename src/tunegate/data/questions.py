"""What a model is asked for a row, and the answer that the row holds for it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunegate.data.calls import Call, without_reasoning
from tunegate.data.rows import Message, Row

MOST_FIELD_DEPTH = 4


@dataclass(frozen=True)
class Question:
    messages: Sequence[Message]
    tools: Sequence[Any] | None
    reference: str
    """The text of the right answer, without its reasoning."""
    calls: Sequence[Call] = ()
    """The tool calls of the right answer."""
    is_pair: bool = False

    @property
    def known_tools(self) -> Sequence[Any]:
        """Return the tools whose calls are looked for in an answer. Some rows describe them only in their text."""
        return self.tools or [{"function": {"name": call.name}} for call in self.calls]


def question_of(row: Row) -> Question | None:
    """Ask for the row's first tool call, or else for its last answer. Plain text has no question."""
    if row.is_text:
        return None
    turns = row.trained_turns
    turn = next((number for number in turns if "tool_calls" in row.messages[number]), turns[-1])
    answer = row.messages[turn]
    calls = [Call(call["function"]["name"], call["function"]["arguments"]) for call in answer.get("tool_calls", ())]
    return Question(row.messages[:turn], row.tools, without_reasoning(answer["content"]), calls, bool(row.rejected))


def _refuse(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}")


def read_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the JSON object or list that is the whole of the text, or None."""
    try:
        value = json.loads(text, parse_constant=_refuse) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def json_fields(value: Any, depth: int = MOST_FIELD_DEPTH) -> dict[str, Any]:
    """Return an object's fields, and those of the objects in it under dotted names. A list counts as one value."""
    fields: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, dict) else ():
        inner = json_fields(item, depth - 1) if depth > 1 else {}
        fields |= {f"{key}.{name}": leaf for name, leaf in inner.items()} or {key: item}
    return fields

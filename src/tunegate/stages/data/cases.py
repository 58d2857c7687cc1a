"""Reads the file that `quality.cases` names: rows in any data format, whose columns may say what is expected."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NamedTuple

from tunegate.config.pipeline import Data, SmokeCase
from tunegate.config.problems import validate
from tunegate.core.errors import ConfigError
from tunegate.core.privacy import quote
from tunegate.core.yaml_file import read_yaml
from tunegate.stages.data.read import columns
from tunegate.stages.data.read.data_files import DataFile, Source, find_files, suffix_of
from tunegate.stages.data.read.forms import to_row, with_numbers
from tunegate.stages.data.read.hosted_forms import plain_record
from tunegate.stages.data.read.reader import mark_of, read_records
from tunegate.stages.data.read.records import Record, Records, Unusable
from tunegate.stages.data.rows import Message, main_question

MAX_CASES = 10_000
ANY_ANSWER = "any answer"
TEXTS = ("exact", "contains", "pattern", *columns.COMPLETIONS)
STRUCTURED = ("json_schema", "tool_call", "tools")


class Case(NamedTuple):
    place: str
    messages: list[Message]
    expected: SmokeCase


def listed_case(place: str, case: SmokeCase, usual_system: str | None) -> Case:
    system = [{"role": "system", "content": text} for text in [case.system or usual_system] if text]
    return Case(place, [*system, {"role": "user", "content": case.prompt}], case)


def _records(file: DataFile, mapping: columns.ColumnMapping) -> Records:
    if (suffix := suffix_of(file.label)) not in (".yaml", ".yml"):
        return read_records(file.fetch(), suffix, mapping, held_out=True)
    listed = read_yaml(file.fetch())
    listed = listed.get("cases", [listed]) if isinstance(listed, dict) else listed
    cases = listed if isinstance(listed, list) else [listed]
    return (Record(f"case {number}", _as_typed(case, mapping)) for number, case in enumerate(cases, start=1))


def _as_typed(case: Any, mapping: columns.ColumnMapping) -> Any:
    """Refuse what a YAML file loses silently: a misspelt key, and the zeros of a number."""
    if not isinstance(case, dict):
        return case
    with suppress(ValueError):  # Reading the case reports this.
        for key in columns.unused_keys(tuple(map(str, case)), mapping):
            if near := get_close_matches(key.lower(), (*columns.EXPECTATIONS, *columns.EXTRAS), 1, 0.75):
                return Unusable(f"it has the key {key}, where {near[0]} may be meant")
    if numbers := [key for key, value in case.items() if isinstance(value, int | float) and str(key).lower() in TEXTS]:
        return Unusable(f"YAML reads its {numbers[0]} as a number, which may change it: put it in quotes")
    return case


def _checked(given: Mapping[str, Any]) -> SmokeCase:
    case, problems = validate(SmokeCase, given)
    if case is None:
        raise ValueError(f"{problems[0].key}: {problems[0].message.removesuffix('.')}")
    return case


def _value(part: str, value: Any) -> Any:
    if part in STRUCTURED:
        return json.loads(value) if isinstance(value, str) else with_numbers(value)
    return str(value) if isinstance(value, str | int | float) and not isinstance(value, bool) else value


def _stated_case(place: str, parts: Mapping[str, Any], system: str | None) -> Case:
    """Read a case that says what it expects. Its prompt is put together as that of a row of data is."""
    given = {part: value for part, value in parts.items() if value not in (None, "")}
    if "completion" in given:
        given.setdefault("exact", given.pop("completion"))
    expected = {part: _value(part, given.pop(part)) for part in (*columns.EXPECTATIONS, "tools") if part in given}
    if not expected.keys() & set(columns.EXPECTATIONS):
        raise ValueError("it expects nothing, so it cannot fail")
    if "messages" in given:
        turns = json.loads(given["messages"]) if isinstance(given["messages"], str) else given["messages"]
        given["messages"] = _ending_in_answer(turns)
    else:
        given = {"instruction": _value("prompt", given.pop("prompt", None)), "output": ANY_ANSWER} | given
    messages = list(to_row(place, given, (), system).messages[:-1])
    return Case(place, messages, _checked({"prompt": messages[-1]["content"]} | expected))


def _ending_in_answer(turns: Any) -> Any:
    last = turns[-1] if isinstance(turns, list) and turns and isinstance(turns[-1], dict) else {}
    is_open = str(last.get("role", last.get("from"))).lower() in ("user", "human", "tool")
    return [*turns, {"role": "assistant", "content": ANY_ANSWER}] if is_open else turns


def _case(place: str, values: Any, mapping: columns.ColumnMapping, system: str | None) -> Case | None:
    parts = columns.find_parts(tuple(map(str, values)), mapping) if isinstance(values, dict) else {}
    if parts.keys() & set(columns.EXPECTATIONS):
        return _stated_case(place, {part: values[key] for part, key in parts.items()}, system)
    if not (question := main_question(to_row(place, values, mapping, system))):
        raise ValueError("it is plain text, with no prompt and no answer")
    with suppress(ValueError):  # Other keys about training mean nothing for a case.
        if mark_of(values, mapping):
            return None
    wanted = {"tool_call": question.calls[0]._asdict()} if question.calls else {"exact": question.reference}
    asked = {"prompt": question.messages[-1]["content"], "tools": list(question.known_tools)}
    return Case(place, list(question.messages), _checked(asked | wanted))


def _read(source: str, data: Data | None) -> Iterator[Case]:
    mapping = (*(data.columns.mapping if data else ()), *columns.AS_CASES)
    with find_files(Source(source, held_out=True)) as listing:
        for file in listing.files:
            for record in (record for record in _records(file, mapping) if isinstance(record, Record)):
                place = f"{file.label}, {record.place}" if record.place else file.label
                try:
                    values = plain_record(record.values) if mapping == columns.AS_CASES else record.values
                    yield from filter(None, [_case(place, values, mapping, data.system if data else None)])
                except (ValueError, RecursionError) as error:
                    remedy = f"Give each case a prompt, and an answer or some of {', '.join(columns.EXPECTATIONS)}."
                    message = quote("This is no case: ", error, ".")
                    raise ConfigError.of("config.invalid", place, message, remedy) from None


def read_cases(cases: list[SmokeCase] | str, data: Data | None) -> list[Case]:
    """Return the cases that the setting lists, or those of the file that it names."""
    if isinstance(cases, list):
        system = data.system if data else None
        return [listed_case(f"quality.cases[{number}]", case, system) for number, case in enumerate(cases)]
    found = [case for _, case in zip(range(MAX_CASES + 1), _read(cases, data), strict=False)]
    if not 0 < len(found) <= MAX_CASES:
        message = f"It has more than {MAX_CASES:,} cases." if found else "It has no cases."
        raise ConfigError.of("config.invalid", cases, message, f"Give from 1 to {MAX_CASES:,}.")
    return found

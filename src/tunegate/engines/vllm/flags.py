"""Converts between vLLM's command line and a container's variables, and reads flags as vLLM's recorded parser does.

The entry point of SageMaker's image turns `SM_VLLM_*` variables into flags. A pasted `vllm serve` line goes back.
"""

import argparse
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple, NoReturn

from tunegate.engines.catalog import Engine, load_engine
from tunegate.engines.plan import ServingPlan
from tunegate.engines.recorded import EngineRecord, Flag
from tunegate.engines.settings.variables import END_OF_COMMAND, VariableProblem, json_words, planned_variables
from tunegate.engines.vllm.inside.values import word_kind

# vLLM refuses the first flag of each pair without the second.
NEEDED_FLAGS = {"--enable-auto-tool-choice": "--tool-call-parser", "--enable-log-outputs": "--enable-log-requests"}
MOST_LISTED_CHOICES = 12
# vLLM's own words follow one of these: its command, its server's module, or an image that runs the server.
COMMAND = re.compile(r"vllm\.entrypoints\.[\w.]+|(\S+/)?vllm-openai([:@]\S+)?")
NEGATIVE_NUMBER = re.compile(r"-\d*\.?\d+")
FLAG_PREFIX = "SM_VLLM_"
# These flags take a JSON list as one word. Every other flag gets a word for each item.
ONE_WORD_FLAGS = frozenset({"--allowed-origins", "--allowed-methods", "--allowed-headers", "--middleware"})
# These keep all their values for every image, because dropping one would change what is said of an adapter.
LORA_LISTS = ("--lora-modules", "--lora-target-modules")
# The record lists the values of these flags apart from the parser's.
LISTED_FLAGS = ("--load-format", "--tool-call-parser", "--reasoning-parser")


class Given(NamedTuple):
    """One flag as the parser reads it."""

    variable: str
    flag: str
    """This is the flag's full name, even if it was abbreviated or negated."""
    value: str
    """For a switch, this is `true` or `false`."""
    stray_words: Sequence[str]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


@cache
def _parser(values: int | str) -> _Parser:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--value", nargs=values)
    return parser


def _full_names(record: EngineRecord, word: str) -> list[tuple[str, str]]:
    """List the flags that a word may stand for, each with the name that it matched. argparse takes abbreviations."""
    if word in record["flags"]:
        return [(word, word)]
    names = [(flag, name) for flag, known in record["flags"].items() for name in (flag, *known.get("other_names", ()))]
    return [pair for pair in names if pair[1] == word] or [pair for pair in names if pair[1].startswith(word)]


def unknown_flag(record: EngineRecord, variable: str, word: str) -> VariableProblem:
    """Describe a flag that the parser does not have. `expected` lists the nearest that it has, if any."""
    nearest = [name for _, name in _full_names(record, word)] or get_close_matches(word, record["flags"], 1, 0.75)
    return VariableProblem(variable, "unknown-flag", " or ".join(name for name in nearest[:3] if name != word), word)


def read_flag(record: EngineRecord, variable: str, words: Sequence[str]) -> Given | VariableProblem:
    """Read a flag and the words after it."""
    word, *values = words
    matches = _full_names(record, word)
    if len(matches) != 1:
        return unknown_flag(record, variable, word)
    ((flag, name),) = matches
    known = record["flags"][flag]
    if known["values"] == 0:
        return Given(variable, flag, "false" if name == f"--no-{flag[2:]}" else "true", values)
    try:
        parsed, stray_words = _parser(known["values"]).parse_known_args(["--value", *values])
    except ValueError:
        return VariableProblem(variable, "flag", _wanted(known, ""), repr(" ".join(values)) if values else "no value")
    taken = parsed.value if isinstance(parsed.value, list) else [parsed.value or ""]
    for value in taken:
        if not _accepts(known, value):
            return VariableProblem(variable, "flag", _wanted(known, value), repr(value))
    return Given(variable, flag, " ".join(taken), stray_words)


def _accepts(known: Flag, value: str) -> bool:
    if "choices" in known:
        return value in known["choices"] or (value == "" and "None" in known["choices"])
    return "takes" not in known or word_kind(value or "None") in known["takes"]


def _wanted(known: Flag, value: str) -> str:
    if "choices" in known:
        return _one_of(known["choices"], value)
    kinds = [kind for kind in known.get("takes", ()) if kind != "None"]
    return "JSON" if "a JSON list" in kinds else " or ".join(kinds) or "a value"


def _one_of(names: Iterable[str], value: str) -> str:
    """List the names for a message. Of a long list, only those nearest to the value are given."""
    names = [name for name in names if name != "None"]
    if len(names) <= MOST_LISTED_CHOICES:
        return " or ".join(names)
    return f"one of {len(names)} names, such as {' or '.join(get_close_matches(value, names, cutoff=0))}"


def combination_problems(record: EngineRecord, flags: Mapping[str, Given], prefix: str) -> Iterator[VariableProblem]:
    """Check what the server checks after parsing. `prefix` starts the name of each flag's variable."""
    given = {flag: read for flag, read in flags.items() if read.value != "false"}
    for flag, needed in NEEDED_FLAGS.items():
        if flag in given and needed not in given:
            name = variable_of(needed, prefix)
            yield VariableProblem(given[flag].variable, "flag", f"{name} too", f"{flag} alone")
    listed = {"--load-format": record["load_formats"]}
    # A plugin adds names of its own.
    if "--enable-auto-tool-choice" in given and "--tool-parser-plugin" not in given:
        listed["--tool-call-parser"] = record["tool_parsers"]
    if "--reasoning-parser-plugin" not in given:
        listed["--reasoning-parser"] = record["reasoning_parsers"]
    for flag, names in listed.items():
        if flag in given and (value := given[flag].value) not in names:
            yield VariableProblem(given[flag].variable, "flag", _one_of(names, value), repr(value))


def is_only_unlisted(record: EngineRecord, problem: VariableProblem, prefix: str) -> bool:
    """Return whether the problem is only that the record lists no such flag, or no such value for it."""
    flag = flag_of(problem.variable, prefix)
    has_choices = flag in LISTED_FLAGS or "choices" in record["flags"].get(flag, {})
    is_value = problem.kind in ("flag", "value") and has_choices and problem.found.startswith(("'", '"'))
    return problem.kind == "unknown-flag" or is_value


def command_span(words: Sequence[str]) -> slice | None:
    """Find vLLM's own arguments among the words of a shell line, such as a `docker run`."""
    starts = [
        number + 1
        for number, word in enumerate(words)
        if COMMAND.fullmatch(word) or (word == "serve" and number and words[number - 1].endswith("vllm"))
    ]
    if not starts:
        return None
    ends = (number for number in range(starts[-1], len(words)) if words[number] in (END_OF_COMMAND, "&&", ";"))
    return slice(starts[-1], next(ends, len(words)))


def _grouped_by_flag(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Pair each flag with the words after it. Words before the first flag are paired with an empty name."""
    grouped: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        if re.fullmatch(r"-O=?\d", word):
            grouped.append(("--optimization-level", [word[-1]]))
        elif word.startswith("-") and not NEGATIVE_NUMBER.fullmatch(word):
            flag, equals, value = word.partition("=")
            grouped.append((flag, [value] if equals else []))
        else:
            grouped[-1][1].append(word)
    return grouped


def pasted_variables(record: EngineRecord, words: Sequence[str], *, takes_lists: bool) -> Iterator[tuple[str, str]]:
    """Yield a variable for each flag, known or not. Words that no flag takes raise ValueError.

    Without `takes_lists` a variable can hold only one value, so a flag with several keeps its first.
    """
    (_, stray_words), *flags = _grouped_by_flag(words)
    objects: dict[str, dict[str, Any]] = {}
    for written, values in flags:
        flag, *keys = written.split(".")
        matches = _full_names(record, flag := flag.replace("_", "-"))
        if len(matches) == 1:
            ((full, matched),) = matches
            flag = matched if matched.startswith("--") else full
            if isinstance(count := record["flags"][full]["values"], int):
                stray_words += values[count:]
                values = values[:count]
        name = variable_of(flag)
        if keys and values:
            _set_nested(objects.setdefault(name, {}), keys, values[0])
            yield name, json.dumps(objects[name])
        else:
            is_list = len(values) > 1 and (takes_lists or flag in LORA_LISTS)
            yield name, json.dumps(values) if is_list else values[0] if values else "true"
    if len(stray_words) > 1:  # One of them is the model.
        raise ValueError("vLLM refuses this line, because a word follows a switch or a flag that has its value already")


def _set_nested(document: dict[str, Any], keys: Sequence[str], text: str) -> None:
    """Set a value that was written as `--flag.key.inner value`."""
    for key in keys[:-1]:
        document[key] = document[key] if isinstance(document.get(key), dict) else {}
        document = document[key]
    document[keys[-1]] = text
    with suppress(ValueError):
        document[keys[-1]] = json.loads(text)


def variable_of(flag: str, prefix: str = FLAG_PREFIX) -> str:
    return prefix + flag.removeprefix("--").upper().replace("-", "_")


def flag_of(variable: str, prefix: str = FLAG_PREFIX) -> str:
    return "--" + variable.removeprefix(prefix).lower().replace("_", "-")


def container_words(engine: Engine, env: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the words that each variable adds to the command line, in the order in which they are added."""
    return {name: _flag_words(engine, flag_of(name), env[name]) for name in sorted(env) if name.startswith(FLAG_PREFIX)}


def arguments(plan: ServingPlan, model_folder: str) -> list[str]:
    """Return the server's arguments for a plan, without the port that the container adds."""
    lines = container_words(load_engine(plan.engine), planned_variables(plan, model_folder))
    return [word for words in lines.values() for word in words]


def _flag_words(engine: Engine, flag: str, value: str) -> list[str]:
    if value.strip().lower() == "false":
        return []
    if value.strip().lower() == "true" or not value:
        return [flag]
    is_split = (engine.splits_json_lists and flag not in ONE_WORD_FLAGS) or flag in LORA_LISTS
    words = json_words(value.strip()) if is_split else None
    if words is None:
        return [flag, value]
    return [flag, *("" if word == "null" else word for word in words)] if words else []

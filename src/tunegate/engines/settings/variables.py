"""Reads and writes a container's variables as one engine version understands them, with the token limits they set."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from typing import Any, Literal, NamedTuple

from tunegate.core.privacy import SECRET_NAME, URL_PASSWORD, find_secrets
from tunegate.engines.catalog import FAMILIES, Engine, Variable, load_engine, recommended_engines
from tunegate.engines.plan import Hardware, ServingPlan
from tunegate.model.architecture.config_values import meant_rope_scaling, scaling_type
from tunegate.model.architecture.layout import text_part
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.documents import parse_object

EXPECTED_VALUES = {
    "count": "a whole number from 1",
    "whole": "a whole number",
    "length": "a number of tokens, such as 8192 or 8K",
    "fraction": "a number above 0 and up to 1",
    "flag": "true or false, in lower case",
    "text": "some text",
}
LENGTH = re.compile(r"([0-9]{1,12}(?:\.[0-9]+(?=[kKmM]))?)([kKmM]?)")
LENGTH_UNITS = {"": 1, "k": 1000, "K": 1024, "m": 10**6, "M": 1 << 20}
FIT_TO_MEMORY = -1
END_OF_COMMAND = "\0"
"""Among the words of pasted shell text, this one stands for a line break or an operator such as `&`."""
PLACEHOLDER = re.compile(
    r"|\W*|\W?[$<{].*|.*\$[({].*|.*(your|xxx|replace|\.\.\.|\*\*\*).*|none|null|false|true|\d{1,6}", re.IGNORECASE
)


ProblemKind = Literal[
    "changes-model", "conflict", "flag", "ignored", "other-model", "overridden",
    "random-weights", "refused-option", "rescales", "switched-on", "unknown-flag", "unset",
    "value",
]  # fmt: skip


class VariableProblem(NamedTuple):
    variable: str
    kind: ProblemKind
    """The kinds that stop an engine are listed by the rule shards.variable, and the others by the rules after it."""
    expected: str
    found: str


class Secret(NamedTuple):
    variable: str
    evidence: str
    """It is `value` for a known form of token, and `name` if only the variable's name suggests a secret."""
    masked: str


class ParsedVariables(NamedTuple):
    settings: Mapping[str, Any]
    problems: tuple[VariableProblem, ...]
    deciding: Mapping[str, str]
    """This maps each setting to the variable that decides it, under the name that the user gave it."""


def json_words(text: str) -> list[str] | None:
    """Return a word for each item of a JSON list, or of several JSON objects in a row. Any other text gives None."""
    is_row = text.startswith("{")
    with suppress(ValueError, RecursionError):
        items = json.loads("[" + re.sub(r"\}\s*\{", "},{", text) + "]" if is_row else text)
        if isinstance(items, list) and not (is_row and len(items) == 1):
            return [item if isinstance(item, str) else json.dumps(item, separators=(",", ":")) for item in items]
    return None


def json_object(text: str) -> dict[str, Any]:
    """Read a flag's JSON object. It is empty if the text is none, which the rule on variables reports."""
    with suppress(ValueError):
        return parse_object(text)
    return {}


class GivenFlag(NamedTuple):
    variable: str
    text: str


@dataclass(frozen=True)
class Setup:
    """An engine as a serving plan sets it up. Nothing in it depends on the model."""

    engine: Engine
    plan: ServingPlan
    hardware: Hardware
    settings: Mapping[str, Any]
    problems: Sequence[VariableProblem]
    deciding: Mapping[str, str]
    flags: Mapping[str, GivenFlag] = field(default_factory=dict)
    """These flags of vLLM reach it, under their full names. A switch that is off is left out."""

    def text(self, flag: str) -> str:
        return self.flags[flag].text if flag in self.flags else ""

    def number(self, flag: str, default: int) -> int:
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text := self.text(flag)) else default

    def words(self, flag: str) -> list[str]:
        """Return the values of a flag that takes several, which a variable holds as JSON."""
        text = self.text(flag).strip()
        words = json_words(text) if text else []
        return [text] if words is None else words

    @property
    def trusts_remote_code(self) -> bool:
        return bool(self.settings.get("trust_remote_code"))

    def usable_bytes(self, capacity_bytes: int) -> int:
        """Return how much of a device of this size the engine may use."""
        return max(1, int(capacity_bytes * self.settings.get("memory_share", self.engine.memory_share)))

    def setting_name(self, setting: str) -> str:
        """Name a setting for a message, by the variable that the user set or else as the engine's default."""
        is_set = setting in self.settings
        return self.deciding[setting] if is_set else f"the default {self.engine.variable_for(setting)}"


class PassedVariables(NamedTuple):
    """Says what a container hands on to its engine. It may drop, rename or refuse some of the user's variables."""

    values: Mapping[str, tuple[str, str]]
    """This maps each variable's usual name to the name that the user gave it and to its text."""
    problems: Sequence[VariableProblem] = ()
    judged: Collection[str] = ()
    """Whether these variables exist has been settled, so they are not searched for misspellings."""

    @classmethod
    def unchanged(cls, env: Mapping[str, str]) -> "PassedVariables":
        return cls({name: (name, text) for name, text in env.items()})


def parse_value(text: str, variable: Variable) -> Any:
    """Return the variable's value, or None if the engine would refuse it."""
    match variable.kind:
        case "count" | "whole" if re.fullmatch(r"\+?[0-9]{1,12}", text):
            return int(text) if int(text) or variable.kind == "whole" else None
        case "length" if text in ("-1", "auto"):
            return FIT_TO_MEMORY
        case "length" if length := LENGTH.fullmatch(text):
            return int(float(length[1]) * LENGTH_UNITS[length[2]]) or None
        case "fraction" if re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?", text):
            return float(text) if 0 < float(text) <= 1 else None
        case "flag":
            return {"true": True, "false": False}.get(text)
        case "switch":
            return text.lower() not in ("0", "false", "no", "off", "n", "f")
        case "text":
            return text or None
    return text if isinstance(variable.kind, tuple) and text in variable.kind else None


def parse_variables(engine: Engine, env: Mapping[str, str], passed: PassedVariables) -> ParsedVariables:
    settings = {}
    deciding = {}
    problems = [*_ignored(engine, [name for name in env if name not in passed.judged]), *passed.problems]
    for usual_name, variable in engine.variables.items():
        name, text = passed.values.get(usual_name, ("", ""))
        if name and variable.setting:
            deciding[variable.setting] = name
        if not name or (variable.may_be_blank and not text):
            continue
        value = parse_value(text, variable)
        if value is None:
            wanted = " or ".join(variable.kind) if isinstance(variable.kind, tuple) else EXPECTED_VALUES[variable.kind]
            problems.append(VariableProblem(name, "value", wanted, repr(text)))
        elif variable.setting:
            settings[variable.setting] = value
        if variable.excludes in env:
            problems.append(VariableProblem(name, "conflict", "one of them", f"both {name} and {variable.excludes}"))
    return ParsedVariables(settings, tuple(problems), deciding)


@cache
def settings_by_variable() -> dict[str, str | None]:
    """Map each variable of any family's default version to the setting that it controls."""
    engines = (load_engine(recommended_engines(family)[0]) for family in reversed(FAMILIES))
    return {name: variable.setting for engine in engines for name, variable in engine.variables.items()}


def _ignored(engine: Engine, names: Sequence[str]) -> Iterator[VariableProblem]:
    """Report variables that this engine ignores but that look meant for it: another engine's, or misspelt ones."""
    for name in names:
        if name in engine.variables or name == "CUDA_VISIBLE_DEVICES":
            continue
        if setting := settings_by_variable().get(name):
            yield VariableProblem(name, "ignored", engine.variable_for(setting) or "no such setting", "nothing")
        elif close := get_close_matches(name.upper().replace("-", "_"), engine.variables, n=1, cutoff=0.9):
            yield VariableProblem(name, "ignored", close[0], "nothing")


def visible_gpus(settings: Mapping[str, Any]) -> int | None:
    """Count the GPUs in CUDA_VISIBLE_DEVICES, or return None if it does not limit them."""
    named = settings.get("visible_gpus", "all")
    return None if named == "all" else len(named.split(","))


def gpus_per_shard(settings: Mapping[str, Any]) -> int:
    """Each shard needs a GPU in every pipeline stage of every replica."""
    return int(settings.get("stages", 1) * settings.get("replicas", 1))


def names_hub_model(settings: Mapping[str, Any]) -> bool:
    """Return whether the model variable holds a Hub name, and not a path or a placeholder."""
    return settings.get("model", "/")[0] not in "/$."


def with_setting(env: Mapping[str, str], engine: Engine, setting: str, value: object) -> dict[str, str]:
    """Return `env` with a setting changed, under the variable that the user already chose for it if there is one."""
    chosen = [name for name in env if name in engine.variables and engine.variables[name].setting == setting]
    return {**env, **dict.fromkeys(chosen or filter(None, [engine.variable_for(setting)]), str(value))}


def with_settings(env: Mapping[str, str], engine: Engine, settings: Mapping[str, object]) -> dict[str, str]:
    for setting, value in settings.items():
        env = with_setting(env, engine, setting, value)
    return dict(env)


def planned_variables(plan: ServingPlan, model_folder: str) -> dict[str, str]:
    """Return the plan's variables together with those that state its shards, its quantization and the model's path."""
    engine = load_engine(plan.engine)
    env = with_setting(plan.env, engine, "shards", plan.shards) | {str(engine.variable_for("model")): model_folder}
    return with_setting(env, engine, "quantize", plan.quantize) if plan.quantize else env


def _has_secret_name(name: str) -> bool:
    return bool(SECRET_NAME.search(name) or re.search(r"API_?KEY", name))


def with_hidden_secrets(plan: ServingPlan) -> ServingPlan:
    """Hide the values that `split_secrets` took for placeholders, in case one of them is a real secret."""
    return plan.model_copy(update={"env": plan.env | dict.fromkeys(filter(_has_secret_name, plan.env), "****")})


def split_secrets(env: Mapping[str, str]) -> tuple[dict[str, str], list[Secret]]:
    """Separate the variables that are safe to store and show from those that hold secrets."""
    clean = {}
    secrets = []
    for name, value in env.items():
        if found := find_secrets(f"{name}={value}"):
            secrets.append(Secret(name, "value", found[0]))
        elif URL_PASSWORD.search(value) or (_has_secret_name(name) and not PLACEHOLDER.fullmatch(value)):
            secrets.append(Secret(name, "name", "****"))
        else:
            clean[name] = value
    return clean, secrets


LimitKind = Literal["context", "default", "launcher", "tokenizer"]


class TokenLimit(NamedTuple):
    """Says that the setting named `limit` must not exceed the one named `ceiling`."""

    limit: str
    kind: LimitKind
    """It is `launcher` if the engine would refuse to start, and `context` if it would let the model read too far.

    With `default` the ceiling is only a guess, and with `tokenizer` it shortens the model's context.
    """
    tokens: int
    ceiling: str
    most_tokens: int


@dataclass(frozen=True)
class Limits:
    input_tokens: int | None
    """It is None if the engine works out the longest input when it starts."""
    prefill_tokens: int
    cached_tokens: int
    """The key/value cache must hold this many tokens for the engine to start."""
    sequences: int = 0
    """The engine answers this many requests at once."""
    prefill_shrinks: bool = False
    """Whether the engine lowers the prefill to what fits in memory."""
    bounds: tuple[TokenLimit, ...] = ()
    total_tokens: int | None = None


def context_tokens(model: Checkpoint, positions: int, *, yarn_extends: bool) -> int:
    """Return the context length after RoPE scaling. For some kinds of scaling, `positions` is that length already."""
    text = text_part(model.config)
    scaling = meant_rope_scaling(text)
    kind = scaling_type(scaling)
    factor = scaling.get("factor")
    if kind in ("default", "llama3", "longrope", "su") or "gemma3" in str(text.get("model_type") or model.model_type):
        return positions
    if kind == "yarn":
        if not yarn_extends:
            return positions
        original = scaling.get("original_max_position_embeddings")
        positions = original if type(original) is int and 0 < original <= positions else positions
    return int(positions * factor) if isinstance(factor, int | float) and 0 < factor < 1e6 else positions

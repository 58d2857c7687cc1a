"""Turns `SM_VLLM_*` variables into the server's command line, as the entry point of SageMaker's image does."""

import json
from collections.abc import Mapping

FLAG_PREFIX = "SM_VLLM_"
# These flags take a JSON list as one word. Every other flag gets a word for each item.
ONE_WORD_FLAGS = frozenset({"--allowed-origins", "--allowed-methods", "--allowed-headers", "--middleware"})


def container_arguments(env: Mapping[str, str]) -> list[str]:
    """Return the words that the container passes to vLLM's server, without its own `--port`."""
    return [word for name in sorted(env) if name.startswith(FLAG_PREFIX) for word in _words(name, env[name])]


def _words(variable: str, value: str) -> list[str]:
    flag = "--" + variable.removeprefix(FLAG_PREFIX).lower().replace("_", "-")
    if value.strip().lower() == "false":
        return []
    if value.strip().lower() == "true" or not value:
        return [flag]
    try:
        items = None if flag in ONE_WORD_FLAGS else json.loads(value)
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list):
        return [flag, value]
    words = [item if isinstance(item, str) else json.dumps(item, separators=(",", ":")) for item in items]
    return [flag, *words] if words else []

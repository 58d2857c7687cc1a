"""Reads YAML 1.2, in which `2e-4` is a number and `no` is a string. A repeated key is an error."""

from functools import cache
from pathlib import Path
from typing import Any

from tunegate.core.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 50


@cache
def _constructor() -> Any:
    """Return a constructor class that keeps values that look like dates as text, because no setting is a date."""
    from ruamel.yaml.constructor import SafeConstructor

    class Constructor(SafeConstructor):
        pass

    Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
    return Constructor


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError.of("config.file", path, f"Cannot read it: {error.strerror}.", "Check the path.") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError.of("config.file", path, "It is larger than 1 MiB.", "Name a YAML settings file.")
    return parse_yaml(content, str(path))


def parse_yaml(content: bytes | str, source: str) -> Any:
    # A check seldom reads a YAML file of the user's, so it does not pay for this import.
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    parser = YAML(typ="safe", pure=True)
    parser.Constructor = _constructor()
    try:
        document = parser.load(content)
    except MarkedYAMLError as error:
        place = f"{source}, line {error.problem_mark.line + 1}" if error.problem_mark else source
        # The parser quotes both values of a repeated key, and a value may be a secret.
        cause = str(error.problem).split(" with value")[0]
        remedy = "Indent with spaces, write each key once, and quote text that holds a colon or starts with a bracket."
        raise ConfigError.of("config.syntax", place, f"Not valid YAML: {cause}.", remedy) from None
    except (YAMLError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise ConfigError.of("config.syntax", source, f"Not YAML text: {cause}.", "Save it as UTF-8.") from None
    except RecursionError:
        raise _too_large(source) from None
    # Aliases can make a small file stand for a huge or endless document.
    pending = [(document, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return document
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            break
        if isinstance(value, dict | list):
            pending += [(child, depth + 1) for child in (value.values() if isinstance(value, dict) else value)]
    raise _too_large(source)


def _too_large(source: str) -> ConfigError:
    message = f"It holds more than {MAX_VALUES:,} values or nests deeper than {MAX_DEPTH} levels."
    return ConfigError.of("config.size", source, message, "Flatten it, or use fewer aliases.")

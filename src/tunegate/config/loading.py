"""From a pipeline file and `--set` overrides to a `Pipeline`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunegate.config import values
from tunegate.config.conflicts import conflicts
from tunegate.config.options import check_options, option_keys
from tunegate.config.pipeline import Pipeline
from tunegate.config.problems import Problem, raise_problems, validate
from tunegate.core.errors import ConfigError
from tunegate.core.extras import require_train_extra
from tunegate.core.shipped import DEMO_PIPELINE, PIPELINE_FILE_NAME
from tunegate.core.yaml_file import parse_yaml, read_yaml


def find_pipeline_file(given: Path | None) -> Path:
    """The given file or folder's, else this folder's, else the demo's."""
    if given is not None and not given.is_dir():
        return given.absolute()
    path = (given or Path()).absolute() / PIPELINE_FILE_NAME
    for candidate in (path, path.with_suffix(".yml")):
        if candidate.exists():
            return candidate
    return path if given else DEMO_PIPELINE


def _read_mapping(path: Path) -> dict[str, Any]:
    raw = read_yaml(path)
    if not isinstance(raw, dict):
        remedy = "Write at least `name:` and `model:`. `tunegate init` writes an example."
        raise ConfigError.of("config.invalid", path, "It does not hold key: value pairs.", remedy)
    return raw


def read_pipeline_name(path: Path) -> str:
    """Only the name, so that an endpoint can be stopped whatever else is wrong with its file."""
    name = str(_read_mapping(path).get("name") or "")
    if not values.NAME.fullmatch(name):
        raise ConfigError.of("config.invalid", f"{path}: name", "It is missing or not valid.", "Pass the NAME.")
    return name


def read_aws(path: Path) -> tuple[bool, dict[str, Any]]:
    """Whether the file uses AWS, and its region and bucket, whatever else is wrong with it."""
    raw = _read_mapping(path)
    sections = {key: value for key, value in raw.items() if isinstance(value, dict)}
    has_back_end = any(values.folded(section.get("backend")) == "sagemaker" for section in sections.values())
    named = {key: value for key in ("region", "bucket") if isinstance(value := sections.get("aws", {}).get(key), str)}
    return has_back_end or values.folded(raw.get("state")) == "s3", named


def read_notified(path: Path) -> list[str]:
    """The notification blocks, whatever else is wrong with the file."""
    named = _read_mapping(path).get("notify") or []
    return [str(name) for name in (named if isinstance(named, list) else [named])]


def load_pipeline(path: Path, overrides: Sequence[str] = ()) -> Pipeline:
    raw = _read_mapping(path)
    require_train_extra()
    folder = path.absolute().parent
    if path == DEMO_PIPELINE:
        # Nobody means the package's folder by a path in --set.
        raw["data"]["train"] = str(folder / raw["data"]["train"])
        folder = Path.cwd()

    problems = [problem for override in overrides if (problem := _apply_override(raw, override))]
    train = raw.get("train")
    for section in ("sft", "lora"):
        if isinstance(train, dict) and isinstance(train.get(section), dict):
            train[section], found = check_options(section, train[section])
            problems += found
    pipeline, found = validate(Pipeline, raw, {"folder": folder}, option_keys())
    raise_problems(path, found + problems + (list(conflicts(pipeline)) if pipeline else []))
    assert pipeline is not None
    return pipeline


def _apply_override(raw: dict[str, Any], override: str) -> Problem | None:
    key, equals, text = override.partition("=")
    *parents, name = parts = key.strip().split(".")
    if not equals or not all(parts):
        return Problem(
            "--set", "An override has the form KEY=VALUE.", "Write train.sft.learning_rate=2e-4, for example."
        )
    section = raw
    for parent in parents:
        inner = section.get(parent)
        if inner is not None and not isinstance(inner, dict):
            return Problem(key, f"{parent} has no keys to set.", f"Set {parent} as a whole.")
        # A copy, as YAML aliases may share one mapping between sections.
        section[parent] = dict(inner or {})
        section = section[parent]
    section[name] = parse_yaml(text, f"--set {key}")
    return None

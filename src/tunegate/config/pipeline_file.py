"""Reads a pipeline file and its `--set` overrides, and finds the settings that contradict one another."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunegate.config import validators
from tunegate.config.pipeline import Pipeline, Train
from tunegate.config.problems import Problem, raise_problems, validate
from tunegate.config.sweep import LORA, check_sweep
from tunegate.config.trainer_options import check_options_once, option_keys
from tunegate.config.validators import HUB_DATASETS
from tunegate.core.errors import ConfigError
from tunegate.core.shipped import DEMO_PIPELINE, PIPELINE_FILE_NAME
from tunegate.core.system.libraries import require_train_extra
from tunegate.core.yaml_file import parse_yaml, read_yaml


def conflicts(pipeline: Pipeline) -> Iterator[Problem]:
    yield from _training_conflicts(pipeline.train)
    yield from _quality_conflicts(pipeline)
    if pipeline.publish.hub and pipeline.publish.hub.lower() == pipeline.model.lower():
        yield Problem("publish.hub", "It would replace the model that this pipeline starts from.", "Name another.")
    if not (data := pipeline.data):
        return
    if data.revision and not str(data.train or data.held_out).startswith(HUB_DATASETS):
        yield Problem("data.revision", "Only a dataset on the Hub has revisions.", "Remove it.")
    if data.chat_template and not data.train:
        remedy = "Save it in the model's folder, as chat_template.jinja."
        yield Problem("data.chat_template", "Only training gives a model another template.", remedy)


def _training_conflicts(train: Train) -> Iterator[Problem]:
    for key in ("lora", "continue_from"):
        if train.method == "full" and getattr(train, key):
            yield Problem(f"train.{key}", "Full training has no adapter.", "Remove it, or set train.method to lora.")
    for name in train.sweep if train.method == "full" else ():
        if name.startswith(LORA):
            yield Problem(f"train.sweep.{name}", "Full training has no adapter.", "Remove it.")
    if getattr(train, other := "sft" if train.objective == "dpo" else "dpo"):
        remedy = f"Move them to train.{train.objective}, or set train.objective to {other}."
        yield Problem(
            f"train.{other}", f"The objective is {train.objective}, so these options would be unused.", remedy
        )


def _quality_conflicts(pipeline: Pipeline) -> Iterator[Problem]:
    quality = pipeline.quality
    for key in ("metrics", "min", "judge") if not pipeline.data else ():
        if getattr(quality, key):
            yield Problem(f"quality.{key}", "There are no rows to score.", "Add data.held_out.")
    if "judge" in (*quality.metrics, *quality.min) and not quality.judge:
        yield Problem("quality.judge", "The metric judge needs a model to ask.", "Add quality.judge.url.")
    for number, case in enumerate(quality.cases if isinstance(quality.cases, list) else ()):
        if not case.model_dump(exclude={"prompt", "system", "tools"}, exclude_none=True):
            remedy = "Add exact, contains, pattern, json_schema or tool_call."
            yield Problem(f"quality.cases[{number}]", "It expects nothing, so it cannot fail.", remedy)


def pipeline_file_in(folder: Path) -> Path | None:
    path = folder.absolute() / PIPELINE_FILE_NAME
    return next((candidate for candidate in (path, path.with_suffix(".yml")) if candidate.exists()), None)


def find_pipeline_file(given: Path | None) -> Path:
    """Return the given file, or the one in the given folder or else in this one."""
    if given is not None and not given.is_dir():
        return given.absolute()
    folder = (given or Path()).absolute()
    if path := pipeline_file_in(folder):
        return path
    names = sorted(path.name for path in folder.iterdir() if path.suffix.lower() in (".yaml", ".yml"))
    others = [name for name in names if name != "prefect.yaml"]
    message = f"It has no {PIPELINE_FILE_NAME}." + f" Its YAML files are {', '.join(others)}." * bool(others)
    remedy = (
        "Name the file, or give `down` and `rollback` the pipeline's name. "
        "`tunegate init` writes a file, and `tunegate demo` runs the demo."
    )
    raise ConfigError.of("config.missing", folder, message, remedy)


def read_settings(path: Path) -> dict[str, Any]:
    """Return the file's keys and values without validating them."""
    raw = read_yaml(path)
    if not isinstance(raw, dict):
        remedy = "Write at least `name:` and `model:`. `tunegate init` writes an example."
        raise ConfigError.of("config.invalid", path, "It does not hold key: value pairs.", remedy)
    return raw


def read_pipeline_name(path: Path) -> str:
    """Read only the name, so that an endpoint can be stopped whatever else is wrong with its file."""
    name = str(read_settings(path).get("name") or "")
    if not validators.NAME.fullmatch(name):
        raise ConfigError.of("config.invalid", f"{path}: name", "It is missing or not valid.", "Pass the NAME.")
    return name


def named_aws_place(settings: Mapping[str, Any]) -> dict[str, str]:
    """Pick the region and the bucket from unvalidated settings, whatever else is wrong with them."""
    section = settings["aws"] if isinstance(settings.get("aws"), dict) else {}
    return {key: section[key] for key in ("region", "bucket") if isinstance(section.get(key), str)}


def read_notified(path: Path) -> list[str]:
    """Read the names of the notification blocks, whatever else is wrong with the file."""
    named = read_settings(path).get("notify") or []
    return [str(name) for name in (named if isinstance(named, list) else [named])]


def read_pipeline(
    path: Path,
    overrides: Sequence[str],
    backend_conflicts: Callable[[Pipeline], Iterable[Problem]],
    *,
    checks_options: bool = True,
) -> Pipeline:
    """Validate a pipeline file, and report all of its problems together.

    Checking the training options can import torch, which takes seconds. Without `checks_options` they stay as they
    were written, so the result is good for a first look and not for a run.
    """
    raw = read_settings(path)
    require_train_extra()
    folder = path.absolute().parent
    if path == DEMO_PIPELINE:
        # A relative path in --set starts from the current folder, and not from the demo's folder in the package.
        raw["data"]["train"] = str(folder / raw["data"]["train"])
        folder = Path.cwd()

    problems = [problem for override in overrides if (problem := _apply_override(raw, override))]
    train = raw.get("train")
    for section in ("sft", "dpo", "lora") if checks_options else ():
        if isinstance(train, dict) and isinstance(train.get(section), dict):
            train[section], found = check_options_once(section, train[section])
            problems += found
    if checks_options and not problems and isinstance(train, dict) and isinstance(train.get("sweep"), dict):
        train["sweep"], problems = check_sweep(train)
    pipeline, found = validate(Pipeline, raw, {"folder": folder})
    if found and checks_options:
        # A misplaced key may be one of the trainer's options, so their names are looked up for the suggestions.
        _, found = validate(Pipeline, raw, {"folder": folder}, option_keys())
    clashes = [*conflicts(pipeline), *backend_conflicts(pipeline)] if pipeline else []
    raise_problems(path, found + problems + clashes)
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
        # The section is copied, as YAML aliases may share one mapping between sections.
        section[parent] = dict(inner or {})
        section = section[parent]
    section[name] = parse_yaml(text, f"--set {key}")
    return None

"""Checks of single values in the pipeline file."""

import re
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationInfo

from tunegate.config.problems import refusal, suggest
from tunegate.engines import catalog

# SageMaker's names take 63 such characters, and an endpoint's name adds a suffix to the pipeline's.
NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?")
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
URI = re.compile(r"[A-Za-z][A-Za-z0-9]+:/")


def valid_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[:40].strip("-") or "support-bot"


def pipeline_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise refusal(
            "A name is up to 40 letters, digits and inner hyphens.", f"Use {valid_name(name)!r}, for example."
        )
    return name


def _local_path(value: str, info: ValidationInfo) -> Path:
    if URI.match(value):
        raise refusal("This release reads no URL or S3 address.", "Download it, and give its path.")
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    try:
        path = (folder / Path(value).expanduser()).absolute()
        path.exists()
    except (OSError, RuntimeError, ValueError) as error:
        raise refusal(f"Not a usable path: {error}.", "Correct the path.") from None
    return path


def existing_file(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path):
        raise refusal("It must be the path of one file.", "Give a path relative to the pipeline file.")
    path = _local_path(str(value), info)
    if not path.is_file():
        raise refusal(f"There is no file {path}.", "Give the path of a file, relative to the pipeline file.")
    return path


def model_source(value: str, info: ValidationInfo) -> str:
    path = _local_path(value, info)
    if value.strip() and path.is_dir():
        return str(path.resolve())
    if path.exists() or not HUB_NAME.fullmatch(value):
        remedy = "Give a model's folder, relative to the pipeline file, or a Hub name such as Qwen/Qwen2.5-7B-Instruct."
        raise refusal(f"{path} is not a folder.", remedy)
    return value


def count_or_auto(value: object) -> object:
    if value == "auto":
        return value
    if not re.fullmatch(r"[1-9][0-9]{0,5}", str(value)):
        raise refusal("It must be auto or a whole number from 1.", "Use auto, or a number such as 2.")
    return int(str(value))


def not_in_this_release(*planned: str, use: str) -> Callable[[object], object]:
    def check(value: object) -> object:
        if value in planned:
            raise refusal(f"This release does not have {value}.", f"Use {use}.")
        return value

    return check


def known_engine(engine: str) -> str:
    if engine not in catalog.engine_names():
        raise refusal(f"Nothing is known of {engine}.", f"Use one of: {', '.join(catalog.engine_names())}.")
    return engine


def known_instance(instance: str) -> str:
    if instance not in catalog.instance_gpus():
        raise refusal(
            f"{instance} is not a known GPU instance for hosting.", suggest(instance, catalog.instance_gpus())
        )
    return instance

"""Validates single values of the pipeline file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from packaging.version import InvalidVersion, Version
from pydantic import ValidationInfo

from tunegate.config.problems import refusal, suggest
from tunegate.engines import catalog
from tunegate.engines.catalog import FAMILIES
from tunegate.engines.families import family_of
from tunegate.engines.pasted import as_text
from tunegate.engines.plan import instances
from tunegate.engines.settings.variables import split_secrets
from tunegate.model.storage.sources import HUB_NAME, URI

# SageMaker allows 63 such characters in a name, and an endpoint's name is the pipeline's with a suffix.
NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?")
BUCKET = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
LIVE = "live"
AUTO = "auto"
MOST_INSTANCE_TYPES = 5
HUB_DATASETS = "hf://datasets/"
HUB_DATASET = re.compile(r"(hf://datasets/|https://huggingface.co/datasets/)?(\w[\w.-]*/\w[\w.-]*)(/[^\0]*)?", re.ASCII)


def valid_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[:40].strip("-") or "support-bot"


def pipeline_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise refusal(
            "A name is up to 40 letters, digits and inner hyphens.", f"Use {valid_name(name)!r}, for example."
        )
    return name


def s3_uri(value: str) -> str:
    match = re.fullmatch(r"(s3)(:/*)(.*)", value.strip(), re.IGNORECASE | re.DOTALL)
    if not match:
        raise refusal("Of addresses, only those on S3 are read.", "Write s3://BUCKET/KEY, or download it.")
    if match[1] + match[2] != "s3://":
        slashes = {":": "no slash", ":/": "one slash", "://": "a capital"}.get(match[2], "too many slashes")
        raise refusal(f"This S3 address starts with {slashes}.", f"Write s3://{match[3]}.")
    if not BUCKET.fullmatch(bucket := match[3].partition("/")[0]):
        remedy = "A bucket's name is 3 to 63 lower-case letters, digits, dots and hyphens."
        raise refusal(f"{bucket[:80]!r} is no bucket's name.", remedy)
    return value.strip()


def _is_address(value: str) -> bool:
    return bool(URI.match(value.strip())) or value.strip().lower().startswith("s3:")


def _local_path(value: str, info: ValidationInfo) -> Path:
    if _is_address(value):
        raise refusal("This file is not read from a URL or from S3.", "Download it, and give its path.")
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


def data_source(value: object, info: ValidationInfo) -> str:
    if not isinstance(value, str | Path) or not str(value).strip():
        raise refusal("It must name one file, folder or dataset.", "For several files, name their folder.")
    text = str(value)
    named = HUB_DATASET.fullmatch(text.strip().rstrip("/"))
    if not (named and named[1]):
        if _is_address(text):
            return s3_uri(text)
        if (path := _local_path(text, info)).is_file() or path.is_dir():
            return str(path)
        if path.exists():
            raise refusal(f"{path} is a pipe or a device, and data is read more than once.", "Save it in a file.")
        # Otherwise a misspelt path would be looked for on the Hub.
        if not named or named[3] or path.parent.is_dir() or re.fullmatch(r"\.[a-z]{2,7}", path.suffix.lower()):
            remedy = "Give a file or folder relative to the pipeline file, an s3:// address, or a Hub dataset."
            raise refusal(f"There is no file {path}.", remedy)
    return f"{HUB_DATASETS}{named[2]}{named[3] or ''}"


def template_file(path: Path) -> Path:
    try:
        is_template = path.stat().st_size < 1 << 20 and "messages" in path.read_text(encoding="utf-8")
    except (OSError, ValueError):
        is_template = False
    if not is_template:
        raise refusal("It is no chat template: UTF-8 Jinja over `messages`, under 1 MiB.", "Name a .jinja file.")
    return path


def model_source(value: str, info: ValidationInfo) -> str:
    if _is_address(value):
        return s3_uri(value)
    path = _local_path(value, info)
    if value.strip() and path.is_dir():
        return str(path.resolve())
    if path.exists() or not HUB_NAME.fullmatch(value):
        remedy = (
            "Give a folder, relative to the pipeline file, an s3:// address, or a Hub name such as Qwen/Qwen2.5-7B."
        )
        raise refusal(f"{path} is not a folder.", remedy)
    return value


def earlier_adapter(value: str, info: ValidationInfo) -> str:
    return LIVE if value.strip().lower() == LIVE else model_source(value, info)


def block_slugs(value: object) -> list[str]:
    slugs = [str(slug).strip() for slug in (value if isinstance(value, list) else [value] if value else [])]
    if not all(re.fullmatch(r"[a-z0-9-]+/[a-z0-9-]+", slug) for slug in slugs):
        remedy = "Keep the address in a Prefect block, and name that as TYPE/NAME: slack-webhook/ml-team."
        raise refusal("That is no slug of a notification block.", remedy)
    return slugs


def folded(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def comma_list(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def count_or_auto(value: object) -> object:
    if value == "auto":
        return value
    if not re.fullmatch(r"[1-9][0-9]{0,5}", str(value)):
        raise refusal("It must be auto or a whole number from 1.", "Use auto, or a number such as 2.")
    return int(str(value))


def switch_or_auto(value: object) -> bool | str:
    words = {"auto": "auto", "true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    if (word := str(value).strip().lower()) not in words:
        raise refusal(f"{value} is not a choice.", "Use auto, true or false.")
    return cast(bool | str, words[word])


def known_engine(engine: str) -> str:
    """Return an engine's full name. `tgi` means the default version, and `tgi:2.2` the one version that starts so."""
    family, _, version = engine.strip().lower().partition(":")
    if family not in FAMILIES:
        forms = ", ".join(catalog.recommended_engines(family)[0] for family in FAMILIES)
        raise refusal(f"Nothing is known of {engine}.", f"Name an engine and its version, as in {forms}.")
    known = catalog.engine_names(family)
    if not version:
        return catalog.recommended_engines(family)[0]
    version = catalog.version_aliases(family).get(version, version.removeprefix("v").partition("+")[0])
    fitting = [name for name in known if f"{name}.".startswith(f"{family}:{version}.")]
    if not fitting and family_of(family).traits.can_be_asked:
        return f"{family}:{_any_version(family, version)}"
    if len(fitting) != 1:
        cause = f"{engine} could be {len(fitting)} versions." if fitting else f"Nothing is known of {engine}."
        raise refusal(cause, f"Use one of: {', '.join(fitting or known)}.")
    return fitting[0]


def _any_version(family: str, text: str) -> str:
    """Spell a version of which nothing is known as its package would, such as 0.40.0 for 0.40."""
    remedy = f"Write it as in {catalog.engine_names(family)[-1]}."
    try:
        version = Version(text)
    except InvalidVersion:
        raise refusal(f"{text[:80]!r} is no version.", remedy) from None
    if version.major == 0 and catalog.version_aliases(family):
        raise refusal(f"{text} does not say which version of {family} is inside the image.", remedy)
    if len(version.release) >= 3 or version.is_devrelease:
        return version.public
    padding = ".0" * (3 - len(version.release))
    return version.public.replace(version.base_version, version.base_version + padding, 1)


def deployable_engine(engine: str) -> str:
    known = known_engine(engine)
    if not family_of(known).traits.sagemaker_frameworks:
        raise refusal("Only tunegate check knows this container.", f"Use {catalog.DEFAULT_ENGINE}.")
    return known


def known_instance(instance: str) -> str:
    name = "ml." + instance.strip().lower().removeprefix("ml.")
    if name.startswith(("ml.inf", "ml.trn")):
        raise refusal("AWS's own chips need Neuron images, of which nothing is known.", "Name a GPU instance.")
    if name not in instances():
        raise refusal(f"{instance} is not a known instance type.", suggest(name, instances()))
    return name


def instance_list(given: object) -> str | list[str] | None:
    """Read one instance type, or several in the order in which they are to be tried."""
    if given is None:
        return None
    parts = given if isinstance(given, list) else str(given).split(",")
    names = list(dict.fromkeys(known_instance(str(part)) for part in parts))
    if not 0 < len(names) <= MOST_INSTANCE_TYPES:
        raise refusal(f"SageMaker takes 1 to {MOST_INSTANCE_TYPES} instance types.", "Name that many.")
    return names if names[1:] else names[0]


def instances_or_auto(given: object) -> str | list[str] | None:
    return AUTO if folded(given) == AUTO else instance_list(given)


def hub_repository(name: str) -> str:
    name = name.strip().removeprefix("https://huggingface.co/").removeprefix("hf://").rstrip("/")
    if not re.fullmatch(r"\w[\w.-]{0,95}/\w([\w.-]{0,94}\w)?", name, re.ASCII) or re.search(r"--|\.\.", name):
        raise refusal("That is not a model's name on the Hub.", "Write it as OWNER/NAME.")
    return name


def quantization(name: object) -> str | None:
    """Normalize a quantization's name. The gate checks later whether the engine version supports it."""
    folded_name = str(name).strip().lower()
    return None if folded_name in ("", "none") else folded_name


def environment(variables: object) -> object:
    if not isinstance(variables, Mapping):
        return variables
    return {str(name): as_text(value) for name, value in variables.items() if value is not None}


def without_secrets(variables: dict[str, str]) -> dict[str, str]:
    if secrets := split_secrets(variables)[1]:
        names = ", ".join(secret.variable for secret in secrets)
        raise refusal(f"{names} holds a secret, which would be stored with each run.", "Take it out of the file.")
    return variables

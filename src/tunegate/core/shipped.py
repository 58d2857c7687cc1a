"""Where the data files of the package lie."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

PIPELINE_FILE_NAME = "tunegate.yaml"

CONFIGS = Path(str(files("tunegate.configs")))
DEMO_PIPELINE = CONFIGS / "pipelines" / "demo" / PIPELINE_FILE_NAME


def read_shipped(*parts: str) -> Any:
    """One of tunegate's own data files, by libyaml. The strict reader for users' files adds a second to a check."""
    return yaml.load(CONFIGS.joinpath(*parts).read_bytes(), yaml.CSafeLoader)

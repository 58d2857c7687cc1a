"""Where the data files of the package lie."""

from importlib.resources import files
from pathlib import Path

PIPELINE_FILE_NAME = "tunegate.yaml"

CONFIGS = Path(str(files("tunegate.configs")))
DEMO_PIPELINE = CONFIGS / "pipelines" / "demo" / PIPELINE_FILE_NAME

"""The folder in which tunegate keeps its state on this machine."""

import os
from pathlib import Path


def home() -> Path:
    return Path(os.environ.get("TUNEGATE_HOME") or "~/.tunegate").expanduser().absolute()

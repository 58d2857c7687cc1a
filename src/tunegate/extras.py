"""The heavy libraries are optional. This says how to get them."""

import shlex
import sys
from importlib.metadata import version
from importlib.util import find_spec

from tunegate.errors import ConfigError

# transformers' server does not start without openai, which only its `serving` extra installs.
TRAIN_MODULES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "openai")


def require_train_extra() -> None:
    missing = [module for module in TRAIN_MODULES if find_spec(module) is None]
    if missing:
        # With its version pinned, pip keeps the installed tunegate and only adds the extra.
        command = shlex.join([sys.executable, "-m", "pip", "install", f"tunegate[train]=={version('tunegate')}"])
        raise ConfigError.of(
            "install.extra", "train", f"The train extra is not installed (no {', '.join(missing)}).", f"Run: {command}"
        )

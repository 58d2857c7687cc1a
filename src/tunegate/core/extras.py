"""Checks that an optional extra is installed, and says how to install it if it is not."""

import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec

from tunegate.core.errors import ConfigError

# transformers' server does not start without openai, which only its `serving` extra installs.
TRAIN_MODULES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "openai", "sklearn", "sacrebleu")


def require_extra(extra: str, modules: Sequence[str]) -> None:
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        # With its version pinned, pip keeps the installed tunegate and only adds the extra.
        command = shlex.join([sys.executable, "-m", "pip", "install", f"tunegate[{extra}]=={version('tunegate')}"])
        message = f"The {extra} extra is not installed (no {', '.join(missing)})."
        raise ConfigError.of("install.extra", extra, message, f"Run: {command}")


def require_train_extra() -> None:
    require_extra("train", TRAIN_MODULES)

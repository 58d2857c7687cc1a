"""Names a stage's work for its inputs, so that the same work is known again."""

import hashlib
import json
from functools import cache
from importlib.metadata import distributions
from itertools import islice
from typing import Literal

from tunegate.artifact.digest import folder_digest
from tunegate.artifact.files import ModelFiles, file_kind
from tunegate.core.errors import StageFailed

Reuse = Literal["may", "must", "never"]
"""Of an earlier result from the same inputs."""

LIBRARIES = ("tunegate", "torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "datasets", "tokenizers")


def needed_files(files: ModelFiles) -> list[str]:
    """Leaves out what only lies beside a model, such as optimizer state or a .env file."""
    is_whole = any(name.endswith(".safetensors") and "/" not in name for name in files.sizes)
    unused = ("other", "gguf", *(("checkpoint", "pickle") if is_whole else ()))
    return [name for name in files.sizes if file_kind(name) not in unused]


def content_of(files: ModelFiles) -> str:
    return files.commit or files.digest or folder_digest(files.folder, needed_files(files))


@cache
def library_versions() -> dict[str, str]:
    installed = (found for name in LIBRARIES for found in islice(distributions(name=name), 1))
    return {found.name.lower(): found.version.partition("+")[0] for found in installed}


def identity(*inputs: object) -> str:
    return hashlib.sha256(json.dumps([library_versions(), *inputs], sort_keys=True).encode()).hexdigest()[:14]


def nothing_to_reuse(stage: str) -> StageFailed:
    message = "The run is to start after this stage, and no earlier run has a result for these inputs."
    return StageFailed.of("run.start-from", stage, message, f"Start from {stage}, or from auto.")

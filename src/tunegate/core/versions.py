"""The installed versions of tunegate and of the libraries that train and load models."""

from functools import cache
from importlib.metadata import distributions
from itertools import islice

LIBRARIES = ("tunegate", "torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "datasets", "tokenizers")


@cache
def library_versions() -> dict[str, str]:
    """Return the versions without importing anything. A build's suffix, such as +cpu, is left out."""
    installed = (found for name in LIBRARIES for found in islice(distributions(name=name), 1))
    return {found.name.lower(): found.version.partition("+")[0] for found in installed}

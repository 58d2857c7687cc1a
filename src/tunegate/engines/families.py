"""The one place where an engine family is chosen.

To add a family, write a package whose FAMILY is an `EngineFamily`, add configs/engines/NAME.yaml, and list it here.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunegate.engines.protocol import EngineFamily

# The packages are imported on first use, because they build on the modules that import this one.
_PACKAGES = {
    "tgi": "tunegate.engines.tgi",
    "vllm": "tunegate.engines.vllm",
    "lmi": "tunegate.engines.lmi",
    "hf-toolkit": "tunegate.engines.toolkit",
}
FAMILIES = tuple(_PACKAGES)


@cache
def family_of(engine_name: str) -> "EngineFamily":
    """Return the family of an engine name such as `tgi:3.3.6`. The version may be left out."""
    family: EngineFamily = import_module(_PACKAGES[engine_name.partition(":")[0]]).FAMILY
    return family


def all_families() -> list["EngineFamily"]:
    return [family_of(name) for name in FAMILIES]

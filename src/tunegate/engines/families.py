"""The one place where an engine family is chosen.

To add a family, write a package whose `family.FAMILY` is an `EngineFamily`, add configs/engines/NAME.yaml, and list
its name in `catalog.FAMILIES`.
"""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from tunegate.engines.catalog import FAMILIES, Engine, load_engine
from tunegate.engines.plan import ServingPlan
from tunegate.engines.settings.variables import ParsedVariables, parse_variables

if TYPE_CHECKING:
    from tunegate.engines.base_family import EngineFamily


@cache
def family_of(engine_name: str) -> "EngineFamily":
    """Return the family of an engine name such as `tgi:3.3.6`. The version may be left out."""
    # A package is imported on first use, because most commands need one family or none.
    package = engine_name.partition(":")[0].replace("-", "_")
    family: EngineFamily = import_module(f"tunegate.engines.{package}.family").FAMILY
    return family


def all_families() -> list["EngineFamily"]:
    return [family_of(name) for name in FAMILIES]


def read_variables(engine: Engine, env: Mapping[str, str]) -> ParsedVariables:
    """Read a container's variables as it would hand them to its engine."""
    return _read_variables(engine.name, id(engine), tuple(env.items()))


@cache
def _read_variables(engine_name: str, engine_id: int, items: tuple[tuple[str, str], ...]) -> ParsedVariables:
    # A name stands for other facts once its version is recorded, so the engine's identity is part of the key.
    engine = load_engine(engine_name)
    env = dict(items)
    return parse_variables(engine, env, family_of(engine_name).passed_variables(engine, env))


def name_variable(plan: ServingPlan) -> str | None:
    """Return the variable that gives the model its name in requests and answers.

    TGI has none. It takes a request's `model` for an adapter's id, and answers an unknown one with the model itself.
    """
    traits = family_of(plan.engine).traits
    return f"{traits.flag_prefix}SERVED_MODEL_NAME" if traits.can_be_asked else None

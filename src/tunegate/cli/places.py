"""Finds the pipeline that a command means, and where it may be served."""

from collections.abc import Iterator
from contextlib import contextmanager

from tunegate.config import values
from tunegate.config.loading import find_pipeline_file, read_pipeline_name
from tunegate.config.problems import suggest
from tunegate.core.errors import ConfigError, StageFailed, TunegateError
from tunegate.core.findings import Report
from tunegate.core.home import home
from tunegate.run.backends import HostFinder
from tunegate.run.ownership import require_own_name
from tunegate.store.home import pipeline_names


def _name_here() -> str:
    path = find_pipeline_file(None)
    name = read_pipeline_name(path)
    require_own_name(name, path)
    return name


def locate(name: str | None, region: str | None) -> tuple[str, HostFinder]:
    pipeline = name or _name_here()
    if not values.NAME.fullmatch(pipeline):
        raise ConfigError.of("pipeline.unknown", pipeline, "That is no pipeline's name.", "See `tunegate status`.")
    hosts = HostFinder(pipeline, region)
    if name and not hosts.regions and name not in (names := pipeline_names()):
        remedy = suggest(name, names) if names else "Check the name and TUNEGATE_HOME."
        message = f"No pipeline of this name has run under {home()}."
        raise ConfigError.of("pipeline.unknown", name, message, f"{remedy} To look on AWS, pass --region.")
    return pipeline, hosts


@contextmanager
def collecting(failures: list[Report]) -> Iterator[None]:
    """Set a failure aside, so that an expired sign-in does not keep a local endpoint from being shown or stopped."""
    try:
        yield
    except TunegateError as error:
        failures.append(error.report)


def raise_collected(failures: list[Report]) -> None:
    if failures:
        raise StageFailed(sum(failures, Report()))

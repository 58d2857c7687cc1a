"""Finds the pipeline that a command means, and the regions that it may be in."""

from collections.abc import Iterator
from contextlib import contextmanager

from tunegate.backends.sagemaker.client import Aws
from tunegate.config import values
from tunegate.config.aws import AwsSettings
from tunegate.config.loading import find_pipeline_file, read_aws, read_pipeline_name
from tunegate.config.problems import suggest, validate_options
from tunegate.core.errors import ConfigError, StageFailed, TunegateError
from tunegate.core.findings import Report
from tunegate.core.home import home
from tunegate.store.cloud import used_regions
from tunegate.store.home import pipeline_names


def checked_region(region: str | None) -> str | None:
    return validate_options(AwsSettings, "aws", {"region": region}).region


def folder_settings(name: str | None) -> AwsSettings | None:
    """Those of this folder's file, if that is this pipeline's and uses AWS."""
    path = find_pipeline_file(None)
    try:
        uses_aws, named = read_aws(path) if read_pipeline_name(path) == name else (False, {})
        return validate_options(AwsSettings, "aws", named) if uses_aws else None
    except ConfigError:  # a broken file must not keep an endpoint from being stopped by its name
        return None


def find_accounts(name: str | None, region: str | None) -> list[Aws]:
    """AWS is asked only where the command line, this folder's file or an earlier run points to it."""
    if region:
        return [Aws(checked_region(region))]
    regions: list[str | None] = [
        used for known in ([name] if name else pipeline_names()) for used in used_regions(known)
    ]
    settings = folder_settings(name)
    if settings and (settings.region or not regions):
        regions.insert(0, settings.region)
    return [Aws(region) for region in dict.fromkeys(regions)]


def locate(name: str | None, region: str | None) -> tuple[str, list[Aws]]:
    pipeline = name or read_pipeline_name(find_pipeline_file(None))
    if not values.NAME.fullmatch(pipeline):
        raise ConfigError.of("pipeline.unknown", pipeline, "That is no pipeline's name.", "See `tunegate status`.")
    accounts = find_accounts(pipeline, region)
    if name and not accounts and name not in (names := pipeline_names()):
        remedy = suggest(name, names) if names else "Check the name and TUNEGATE_HOME."
        message = f"No pipeline of this name has run under {home()}."
        raise ConfigError.of("pipeline.unknown", name, message, f"{remedy} To look on AWS, pass --region.")
    return pipeline, accounts


@contextmanager
def collecting(failures: list[Report]) -> Iterator[None]:
    """An expired sign-in must not keep a local endpoint from being shown or stopped."""
    try:
        yield
    except TunegateError as error:
        failures.append(error.report)


def raise_collected(failures: list[Report]) -> None:
    if failures:
        raise StageFailed(sum(failures, Report()))

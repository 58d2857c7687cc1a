"""Counts, describes, diagnoses and removes resources. One that lacks the pipeline's tags is never removed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tunegate.backends.host import Status
from tunegate.backends.sagemaker.aws.account import KINDS, ROOT_TAG, Resource, tagged_resources, tags_of
from tunegate.backends.sagemaker.aws.client import Aws
from tunegate.backends.sagemaker.aws.logs import COMPONENT_GROUPS, ENDPOINT_GROUPS, NEWEST_STREAMS, endpoint_log
from tunegate.backends.sagemaker.endpoints import data_capture, transitions
from tunegate.backends.sagemaker.endpoints.endpoint_config import hosts_component
from tunegate.backends.sagemaker.endpoints.transitions import Component, Endpoint
from tunegate.backends.sagemaker.jobs import training_job
from tunegate.backends.sagemaker.state.connection import Connection
from tunegate.backends.sagemaker.state.s3_run_store import recent_runs
from tunegate.backends.sagemaker.state.shared_records import S3History, TakenOver, leased
from tunegate.core import progress
from tunegate.core.errors import ConfigError, Finding, Report, StageFailed, TunegateError
from tunegate.core.privacy import mask
from tunegate.engines.logs.signatures import diagnose


@dataclass(frozen=True)
class Fleet:
    holder: str
    instance: str
    count: int
    spot: bool = False


def fleets(aws: Aws, kind: str, name: str) -> list[Fleet]:
    """List the instances that a job or an endpoint holds."""
    if kind == "job":
        job = training_job.describe(aws, name) or {}
        resources = job.get("ResourceConfig", {})
        spot = job.get("EnableManagedSpotTraining", False)
        if preferred := resources.get("InstancePreferences"):
            resources |= {"InstanceType": resources.get("SelectedInstanceType") or preferred[0]["InstanceType"]}
        groups = [group for group in resources.get("InstanceGroups") or [resources] if "InstanceType" in group]
        return [Fleet(name, group["InstanceType"], group.get("InstanceCount", 1), spot) for group in groups]
    if not (found := transitions.describe(aws, name)) or found["EndpointStatus"] == "Failed":
        return []
    running = {variant["VariantName"]: variant for variant in found.get("ProductionVariants", [])}
    described = aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=found["EndpointConfigName"])
    if described is None:  # An endpoint goes on billing after its config is deleted.
        count = sum(variant.get("CurrentInstanceCount") or 0 for variant in running.values())
        return [Fleet(name, "an unknown type", count or 1)]
    in_use = []
    for variant in described["ProductionVariants"]:
        now = running.get(variant["VariantName"], {})
        first = next(iter(variant.get("InstancePools", [])), variant)
        for pool in now.get("InstancePools") or [first | now]:
            count = pool.get("CurrentInstanceCount", variant.get("InitialInstanceCount", 1))
            if count and "InstanceType" in pool:
                in_use.append(Fleet(name, pool["InstanceType"], count))
    return in_use


def find_history(aws: Aws, pipeline: str) -> tuple[S3History, list[dict[str, str]]]:
    """Return the history and the endpoint's tags, which lead to it. Another machine needs only the name and region."""
    endpoints = sorted(tagged_resources(aws, pipeline, "endpoint"), key=lambda endpoint: endpoint.name != pipeline)
    if not endpoints or not (found := transitions.describe(aws, endpoints[0].name)):
        message = f"There is no endpoint of this name with tunegate's tags in {aws.region}."
        raise StageFailed.of("rollback.none", pipeline, message, "Check the name and the region.")
    tags = tags_of(aws, found["EndpointArn"])
    own = [{"Key": key, "Value": value} for key, value in tags.items() if not key.startswith("aws:")]
    return S3History(aws, tags[ROOT_TAG]), own


@contextmanager
def held(aws: Aws, pipeline: str) -> Iterator[None]:
    """Take the lease of each prefix that the pipeline's resources name. A lease that cannot be read is skipped."""
    with ExitStack() as leases:
        for root in {resource.root for resource in tagged_resources(aws, pipeline, *KINDS)}:
            try:
                leases.enter_context(leased(aws, root, S3History(aws, root).record.kms_key))
            except TakenOver:
                raise
            except StageFailed as error:
                progress.note(f"going on without the lease: {error}")
        yield


def remove(aws: Aws, resources: list[Resource]) -> Iterator[Resource]:
    """Remove the resources, and yield each once it is gone. Billed ones go first, whatever the history says."""
    failures = Report()
    for resource in sorted(resources, key=lambda resource: list(KINDS).index(resource.kind)):
        if failures.findings and resource.kind in ("config", "model"):
            break  # An endpoint that could not be deleted still needs its config and model.
        try:
            _remove(aws, resource)
            yield resource
        except TunegateError as error:
            failures += error.report
    if failures.findings:
        raise StageFailed(failures)
    for root in {resource.root for resource in resources}:
        history = S3History(aws, root)
        if stopped := history.in_state("candidate", "promoting", "live", "replaced", "rolled-back"):
            for release in stopped:
                release.state = "stopped"
            history.save()


def _remove(aws: Aws, resource: Resource) -> None:
    if resource.kind == "job":
        training_job.stop(aws, resource.name)
    elif resource.kind == "endpoint":
        transitions.delete_endpoint(aws, resource.name)  # This ends its autoscaling too.
    elif resource.kind == "config":
        transitions.delete_config(aws, resource.name)
    else:
        transitions.delete_model(aws, resource.name)


def read_status(connection: Connection) -> Status:
    """Collect the status. Billed resources are always included, even if the records on S3 cannot be read."""
    aws = connection.aws
    status = Status()
    resources = list(tagged_resources(aws, connection.name, "endpoint", "job"))
    roots = {resource.root for resource in resources}
    if connection.settings:
        roots.add(connection.account.root)
    for root in roots:
        with suppress(TunegateError):
            status.runs += recent_runs(aws, root)
    for resource in resources:
        in_use = fleets(aws, resource.kind, resource.name)
        where = {"pipeline": resource.pipeline, "region": aws.region, "kind": resource.kind, "name": resource.name}
        for fleet in in_use:
            status.billing.append(where | {"status": resource.status, "instance": fleet.instance, "count": fleet.count})
        if resource.kind == "endpoint":
            is_asleep = resource.status == "InService" and not in_use
            place = f"on SageMaker in {aws.region} ({'asleep' if is_asleep else resource.status})"
            status.endpoints.append((place, _endpoint_details(aws, resource) | {"asleep": is_asleep}))
    return status


def _endpoint_details(aws: Aws, resource: Resource) -> dict[str, Any]:
    history = None
    with suppress(TunegateError):
        history = S3History(aws, resource.root)
    is_live = resource.name == resource.pipeline
    found = (transitions.component_of(aws, resource.name) or Endpoint(aws, resource.name)).describe()
    config = found["EndpointConfigName"] if found and is_live and resource.status != "Failed" else resource.name
    served = history.named(config) if history else None
    kept = history.in_state("live", "replaced") if history and is_live else []
    return {
        "name": resource.name,
        "state": "exited" if resource.status == "Failed" else "live" if is_live else "candidate",
        "url": None,
        "region": aws.region,
        "status": resource.status,
        "run_id": served and served.run_id,
        "artifact": served and served.model_data,
        "capture": data_capture.place(resource.root) if is_live and served and served.captures else None,
        "scores": served.scores if served else {},
        "releases": [{"run_id": old.run_id, "state": old.state, "artifact": old.model_data} for old in kept],
    }


def diagnose_endpoint(aws: Aws, name: str) -> list[Finding]:
    """Find the cause of an endpoint's failure in its description and its CloudWatch log."""
    # A deleted endpoint, such as a removed candidate, still has a log.
    found = transitions.describe(aws, name)
    has_component = bool(found) and hosts_component(found["EndpointConfigName"])
    if has_component and found["EndpointStatus"] == "InService":
        found |= Component(aws, name).describe() or {}
    # If the endpoint is healthy, the logs of the instances that it has replaced are irrelevant.
    is_healthy = found and found["EndpointStatus"] == "InService" and not found.get("FailureReason")
    serving = sum(v.get("CurrentInstanceCount", 1) for v in found.get("ProductionVariants", [])) if is_healthy else 0
    groups = COMPONENT_GROUPS if has_component else ENDPOINT_GROUPS
    log = endpoint_log(aws, name, instances=serving or NEWEST_STREAMS, groups=groups)
    if found is None and not log:
        groups = COMPONENT_GROUPS  # A deleted endpoint no longer says which kind it was.
        log = endpoint_log(aws, name, groups=groups)
    if found is None and not log:
        message = f"There is no such endpoint in {aws.region}, and no log of one."
        raise ConfigError.of("config.invalid", name, message, "Check the name and --region.")
    status = (found or {}).get("EndpointStatus", "deleted")
    reason = (found or {}).get("FailureReason", "")
    remedy = f"The log is in CloudWatch, in the group {groups}/{name}."
    if not log:
        remedy = "It has no log, so its container has not started. Check InferenceAmiVersion, the image and the role."
    state = Finding(
        rule="diagnose.endpoint",
        severity="error" if status == "Failed" else "info",
        subject=name,
        message=mask(f"The endpoint is {status}. {reason}".strip()),
        remedy=remedy,
    )
    return [*(diagnose(f"{log}\n{reason}", name) if log or reason else []), state]

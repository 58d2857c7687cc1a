"""The model and the endpoint config that launch a serving plan."""

import math
from typing import Any

from tunegate.backends.sagemaker.account import Account
from tunegate.config.pipeline import Serve
from tunegate.engines.families import family_of
from tunegate.store.cloud import CloudRelease

VARIANT = "AllTraffic"
LEAST_SECONDS, MOST_SECONDS = 600, 3600
# These assume a slow start on purpose, because a long time limit costs nothing when the start goes well.
DOWNLOAD_SECONDS_PER_GB = 20
LOAD_SECONDS_PER_GB = 15
MOST_VOLUME_GB = 512


def start_seconds(size_bytes: int, *, quantizes: bool) -> tuple[int, int]:
    """Return the time limits for the model's download and for the container's health check."""
    rates = (DOWNLOAD_SECONDS_PER_GB, LOAD_SECONDS_PER_GB * (1 + quantizes))
    download, load = (min(MOST_SECONDS, LEAST_SECONDS + math.ceil(rate * size_bytes / 1e9)) for rate in rates)
    return download, load


def model_request(account: Account, release: CloudRelease) -> dict[str, Any]:
    plan = release.receipt.plan
    env = dict(family_of(plan.engine).traits.sagemaker_defaults) | plan.env
    source = {"S3Uri": release.model_data, "S3DataType": "S3Prefix", "CompressionType": "None"}
    return {
        "ModelName": release.name,
        "ExecutionRoleArn": account.role,
        "PrimaryContainer": {"Image": plan.image, "Environment": env, "ModelDataSource": {"S3DataSource": source}},
        "Tags": account.tags,
        **account.vpc,
    }


def config_request(account: Account, release: CloudRelease, size_bytes: int) -> dict[str, Any]:
    plan, kms_key = release.receipt.plan, account.settings.kms_key
    download, load = start_seconds(size_bytes, quantizes=bool(plan.quantize))
    variant = {
        "VariantName": VARIANT,
        "ModelName": release.name,
        "InstanceType": plan.instance,
        "InitialInstanceCount": release.count,
        "InferenceAmiVersion": plan.host_image,
        "ModelDataDownloadTimeoutInSeconds": download,
        "ContainerStartupHealthCheckTimeoutInSeconds": load,
    }
    request = {"EndpointConfigName": release.name, "ProductionVariants": [variant], "Tags": account.tags}
    if plan.hardware.disk_gb:
        return request
    variant["VolumeSizeInGB"] = min(MOST_VOLUME_GB, 30 + math.ceil(size_bytes / 1e9))
    return request | ({"KmsKeyId": kms_key} if kms_key else {})


def watch_seconds(serve: Serve) -> tuple[int, int]:
    """Return how long the canary is watched, and how long the old instances then stay in case an alarm goes off."""
    return serve.bake_seconds if serve.canary_percent else 0, serve.bake_seconds if serve.alarms else 0


def deployment_config(serve: Serve) -> dict[str, Any]:
    canary_seconds, final_seconds = watch_seconds(serve)
    routing: dict[str, Any] = {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": canary_seconds}
    if serve.canary_percent:
        size = {"Type": "INSTANCE_COUNT", "Value": max(1, serve.count * serve.canary_percent // 100)}
        routing |= {"Type": "CANARY", "CanarySize": size}
    policy = {
        "TrafficRoutingConfiguration": routing,
        "TerminationWaitInSeconds": final_seconds,
        "MaximumExecutionTimeoutInSeconds": 3 * MOST_SECONDS + canary_seconds + final_seconds,
    }
    alarms = {"AutoRollbackConfiguration": {"Alarms": [{"AlarmName": name} for name in serve.alarms]}}
    return {"BlueGreenUpdatePolicy": policy, **(alarms if serve.alarms else {})}

"""The `aws` suite's facts: all that can be known about a run on SageMaker before anything is spent."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TypeVar, cast

from tunegate.backends.compute import Demand, Price, Workload
from tunegate.backends.sagemaker.aws.account import (
    KINDS,
    PIPELINE_TAG,
    ROOT_TAG,
    Account,
    list_resources,
    tagged_resources,
    tags_of,
)
from tunegate.backends.sagemaker.aws.client import Denied
from tunegate.backends.sagemaker.aws.images import require_job_type, training_image
from tunegate.backends.sagemaker.aws.prices import hourly_prices
from tunegate.backends.sagemaker.endpoints import endpoint_config, inventory
from tunegate.backends.sagemaker.endpoints.transitions import describe
from tunegate.backends.sagemaker.preflight.own_image import check_own_image
from tunegate.backends.tables import AwsResource, Cost, JobRoom, JobTime, Quota, ResourceKind, Room
from tunegate.config.pipeline import Pipeline, Serve
from tunegate.core.errors import TransientFailure
from tunegate.engines.plan import GIB, instances
from tunegate.gate.facts import Facts, NotChecked, Table
from tunegate.model.storage.files import ModelFiles
from tunegate.model.storage.hub import needs_token
from tunegate.stages.serve import served_scores
from tunegate.stages.serve.load_test import MOST_SECONDS as LOAD_SECONDS

Value = TypeVar("Value")
Uses = dict[str, tuple[int, int]]
"""For each quota's name, how much of it is in use and how much more a run needs."""
SERVICE = "sagemaker.amazonaws.com"


def _quota_name(demand: Demand) -> str:
    use = "endpoint" if demand.kind == "endpoint" else "spot training job" if demand.spot else "training job"
    return f"{demand.instance} for {use} usage"


def _job_uses(job: Demand, fleets: Sequence[inventory.Fleet]) -> Uses:
    kind = "spot training" if job.spot else "training"
    alike = [fleet for fleet in fleets if fleet.spot == job.spot]
    return {
        "Longest run time for a training job": (0, math.ceil(job.hours * 3600)),
        f"Maximum number of instances per {kind} job": (0, job.count),
        f"Number of instances across all {kind} jobs": (sum(fleet.count for fleet in alike), job.count),
        _quota_name(job): (sum(fleet.count for fleet in alike if fleet.instance == job.instance), job.count),
    }


@dataclass
class _Lookups:
    """Looks up the account. What the caller may not read is listed as not checked."""

    account: Account
    not_checked: list[str] = field(default_factory=list)

    def attempt(self, what: str, look: Callable[[], Value]) -> Value | None:
        try:
            return look()
        except Denied as error:
            self.not_checked.append(f"{what} (the caller may not call {error.report.errors[0].subject})")
        except TransientFailure as error:
            self.not_checked.append(f"{what} ({error.report.errors[0].subject} did not answer)")
        return None

    def resources(self, alarms: list[str], *, serves: bool, has_instances: bool) -> Iterator[AwsResource]:
        account = self.account
        settings = self.account.settings
        looks: list[tuple[ResourceKind, str, str, Callable[[], str]]] = [
            ("bucket", account.bucket, account.aws.region, self._bucket),
        ]
        if has_instances:
            looks.append(("role", account.role, "assumable by SageMaker", self._role))
        if serves:
            looks.append(("endpoint", account.name, "free", self._endpoint))
        if settings.kms_key:
            looks.append(("key", settings.kms_key, "Enabled", self._key))
        looks += [("secret", name, "there", partial(self._secret, name)) for name in settings.job_secrets.values()]
        if settings.vpc:
            looks += [("subnet", subnet, "there", partial(self._subnet, subnet)) for subnet in settings.vpc.subnets]
            if serves:
                looks.append(("subnet list", ", ".join(settings.vpc.subnets), "spread", self._zones))
        looks += [("alarm", alarm, "quiet", partial(self._alarm, alarm)) for alarm in alarms]
        for kind, name, expected, look in looks:
            if found := self.attempt(f"the {kind} {name}", look):
                yield AwsResource(name, kind, expected, found)

    def _bucket(self) -> str:
        account = self.account
        # Anyone could have made a bucket of the default name.
        owner = {} if account.settings.bucket else {"ExpectedBucketOwner": account.number}
        try:
            found = account.aws.find("s3", "head_bucket", Bucket=account.bucket, **owner)
        except Denied:
            return "closed to the caller"
        if found is None:
            return "missing"
        return str(found.get("BucketRegion") or account.aws.region)

    def _role(self) -> str:
        account = self.account
        if account.role.split(":")[4] != account.number:
            return "in another account"
        found = account.aws.find("iam", "get_role", RoleName=account.role.rpartition("/")[2])
        if found is None:
            return "missing"
        statements = found["Role"]["AssumeRolePolicyDocument"].get("Statement", [])
        statements = statements if isinstance(statements, list) else [statements]
        principals = json.dumps([entry.get("Principal") for entry in statements if entry.get("Effect") == "Allow"])
        return "assumable by SageMaker" if SERVICE in principals or '"*"' in principals else "closed to SageMaker"

    def _endpoint(self) -> str:
        aws = self.account.aws
        name = self.account.name
        if (found := describe(aws, name)) is None:
            return "free"
        tags = tags_of(aws, found["EndpointArn"])
        if tags.get(PIPELINE_TAG) != name:
            return "another's"
        return "free" if tags.get(ROOT_TAG) == self.account.root else f"recorded under {tags.get(ROOT_TAG)}"

    def _key(self) -> str:
        found = self.account.aws.find("kms", "describe_key", KeyId=self.account.settings.kms_key)
        return str(found["KeyMetadata"]["KeyState"]) if found else "missing"

    def _secret(self, name: str) -> str:
        found = self.account.aws.find("secretsmanager", "describe_secret", SecretId=name)
        return "there" if found and not found.get("DeletedDate") else "missing"

    def _subnet(self, subnet: str) -> str:
        return "there" if self.account.aws.find("ec2", "describe_subnets", SubnetIds=[subnet]) else "missing"

    def _zones(self) -> str:
        assert self.account.settings.vpc is not None
        found = self.account.aws.find("ec2", "describe_subnets", SubnetIds=self.account.settings.vpc.subnets)
        zones = {subnet["AvailabilityZone"] for subnet in found["Subnets"]} if found else set()
        return "in one availability zone" if len(zones) == 1 else "spread"  # A missing subnet has a finding of its own.

    def _alarm(self, name: str) -> str:
        kinds = ["MetricAlarm", "CompositeAlarm"]
        found = self.account.aws.call("cloudwatch", "describe_alarms", AlarmNames=[name], AlarmTypes=kinds)
        states = [alarm["StateValue"] for kind in kinds for alarm in found.get(f"{kind}s", [])]
        return "missing" if not states else "ringing" if "ALARM" in states else "quiet"

    def quotas(self, demands: list[Demand], serve: Serve | None) -> Iterator[Quota]:
        query = {"ServiceCode": "sagemaker", "PaginationConfig": {"PageSize": 100}}
        aws = self.account.aws
        listed = self.attempt("quotas", lambda: aws.listed("service-quotas", "list_service_quotas", "Quotas", **query))
        limits = {quota["QuotaName"]: int(quota["Value"]) for quota in listed or []}
        holders = cache(lambda kind: self.attempt(f"what other {kind}s use of the quota", lambda: self._holders(kind)))
        for demand in demands if listed is not None else []:
            if (name := _quota_name(demand)) not in limits:
                self.not_checked.append(f"the quota {name!r} (AWS lists none)")
            fleets = holders(demand.kind) or []
            is_endpoint = demand.kind == "endpoint"
            uses = self._endpoint_uses(demand, serve, fleets) if serve and is_endpoint else _job_uses(demand, fleets)
            for name, (in_use, needed) in uses.items():
                if name in limits:
                    yield Quota(name, limits[name], in_use, needed, limits[name] - in_use - needed)

    def _endpoint_uses(self, demand: Demand, serve: Serve, fleets: Sequence[inventory.Fleet]) -> Uses:
        name = self.account.name
        live = sum(fleet.count for fleet in fleets if fleet.holder == name)
        # With autoscaling, the new fleet is as large as the live one has grown.
        size = beside = max(demand.count, live) if demand.scales else demand.count
        ceiling = 0
        if serve.autoscaling and serve.scales_to_zero:
            most = endpoint_config.most_instances(serve.autoscaling)
            if most == self.attempt("the live endpoint's size", self._live_ceiling):
                # The endpoint stays, and its copies are replaced in batches once the candidate has gone.
                beside = max(demand.count * serve.candidate, size + endpoint_config.batch_copies(size) - live)
            else:
                ceiling = most  # AWS counts this against the quota when it is given the config.

        def use(held: Sequence[inventory.Fleet]) -> tuple[int, int]:
            own = sum(fleet.count for fleet in held if fleet.holder == name)
            return sum(fleet.count for fleet in held), max(beside, ceiling - own)

        return {
            _quota_name(demand): use([fleet for fleet in fleets if fleet.instance == demand.instance]),
            "Number of instances across active endpoints": use(fleets),
            "Maximum number of instances per endpoint": (0, max(size, ceiling)),
        }

    def _live_ceiling(self) -> int | None:
        """Return the most instances that the live endpoint may have, if it scales to zero."""
        aws = self.account.aws
        if not (found := describe(aws, self.account.name)) or found["EndpointStatus"] == "Failed":
            return None
        config = aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=found["EndpointConfigName"])
        variant = config["ProductionVariants"][0] if config else {}
        return cast(int | None, variant.get("ManagedInstanceScaling", {}).get("MaxInstanceCount"))

    def _holders(self, kind: str) -> list[inventory.Fleet]:
        """List the instances in use, without this pipeline's jobs and candidates, which a run reuses or removes."""
        aws = self.account.aws
        name = self.account.name
        passing = {resource.name for resource in tagged_resources(aws, name, kind)} - {name}
        names = [item[f"{KINDS[kind][2]}Name"] for item in list_resources(aws, kind)]
        return [fleet for other in names if other not in passing for fleet in inventory.fleets(aws, kind, other)]

    def hourly_price(self, demand: Demand) -> float | None:
        """Return the on-demand price, which a spot price never exceeds."""
        aws = self.account.aws
        component = "Training" if demand.kind == "job" else "Hosting"
        terms = {"instanceName": demand.instance, "component": component}
        prices = self.attempt("prices", lambda: hourly_prices(aws, terms))
        if prices == {}:
            self.not_checked.append(f"the price of {demand.instance} (AWS lists none for {aws.region})")
        return max(prices.values()) if prices else None


def _most_hours(demand: Demand, pipeline: Pipeline, model_bytes: int) -> float:
    if demand.kind == "job" or pipeline.serve is None:
        return demand.hours * demand.trials
    serve = pipeline.serve
    start = sum(endpoint_config.start_seconds(model_bytes, quantizes=bool(serve.quantize)))
    smoke = 60 * max(3, len(serve.smoke.cases)) + (LOAD_SECONDS if serve.load else 0)
    served = served_scores.MOST_SECONDS * (bool(pipeline.data) + serve.capture)
    # Instances start up to three times: for the candidate, for the update, and for a rollback.
    return ((2 + serve.candidate) * (start + smoke) + served + sum(endpoint_config.watch_seconds(serve))) / 3600


def _price(lookups: _Lookups, pipeline: Pipeline, demands: Sequence[Demand], work: Workload) -> Price | None:
    most = live = computing = 0.0
    for demand in demands:
        prices = list(filter(None, map(lookups.hourly_price, demand.choices)))
        if len(prices) < len(demand.choices):
            return None
        hourly = max(prices)
        most += hourly * demand.count * _most_hours(demand, pipeline, work.model_bytes)
        live += hourly * demand.count * (demand.kind == "endpoint")
        computing += hourly * demand.count * sum(d.seconds for d in work.durations if d.stage == demand.stage) / 3600
    return Price(round(most, 2), round(live, 2), round(computing, 2) or None)


def _times(demands: Sequence[Demand], work: Workload) -> Iterator[JobTime]:
    for demand in demands:
        for duration in work.durations:
            if duration.stage == demand.stage and duration.least_seconds:
                least, estimated = duration.least_seconds / 3600, duration.seconds / 3600
                hours = (round(least, 1), round(estimated, 1), demand.hours)
                yield JobTime(demand.stage, demand.instance, *hours, least / demand.hours)


def _room(pipeline: Pipeline, demands: Sequence[Demand], work: Workload) -> Iterator[JobRoom]:
    def row(demand: Demand, resource: Room, required: float, available: float, parts: str = "") -> JobRoom:
        sizes = (round(required / GIB, 1), round(available / GIB, 1))
        return JobRoom(demand.stage, demand.instance, resource, *sizes, required / available, parts)

    for demand in (demand for demand in demands if demand.kind == "job"):
        hardware = instances()[demand.instance]
        gpu_bytes = hardware.gpu_memory_bytes or 0
        ram_bytes = hardware.ram_bytes or 1
        if hardware.disk_gb:
            disk_bytes = work.training_disk_bytes if demand.stage == "train" else work.export_disk_bytes
            yield row(demand, "disk", disk_bytes, hardware.disk_gb * 1e9)
        if demand.stage == "export" and work.is_evaluated:
            # RAM is no room beside a GPU, as what lies there is copied to the GPU again for every token.
            if gpu_bytes:
                yield row(demand, "GPU memory", work.evaluated_bytes * 1.1, hardware.total_gpu_bytes)
            else:  # A CPU evaluates in float32.
                yield row(demand, "memory", work.evaluated_bytes * 2.2, ram_bytes)
        if demand.stage == "train" and (memory := work.training_memory):
            sizes = {
                "weights": memory.weights_bytes,
                "optimizer": memory.optimizer_bytes,
                "activations": memory.activations_bytes,
            }
            parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in sizes.items())
            if gpu_bytes and pipeline.train.device != "cpu":
                yield row(demand, "GPU memory", memory.required_bytes, gpu_bytes, parts)
                if memory.host_bytes:
                    copies = work.ranks / demand.count
                    yield row(demand, "memory", memory.host_bytes * copies, ram_bytes, "a whole model for each rank")
            else:
                required = max(memory.required_bytes, memory.host_bytes) * work.ranks / demand.count
                yield row(demand, "memory", required, ram_bytes, parts)


def _sources(lookups: _Lookups, models: Sequence[ModelFiles]) -> Iterator[AwsResource]:
    """Measure whether a job could fetch each model from the Hub without a token."""
    for files in models:
        if files.source == "hub" and not lookups.account.settings.hub_token_secret:
            if (is_closed := needs_token(files)) is None:
                lookups.not_checked.append(f"whether {files.label} needs a token (the Hub did not answer)")
            else:
                yield AwsResource(files.label, "hub-model", "open", "gated or private" if is_closed else "open")


def measure_aws(
    account: Account | None, pipeline: Pipeline, demands: Sequence[Demand], work: Workload
) -> tuple[Facts, Price | None]:
    """Measure the run against the account. Without an account, measure only what follows from the instance types."""
    unknown = NotChecked("the account's resources, quotas and prices")
    tables: dict[str, Table] = {"resources": unknown, "quotas": unknown, "cost": unknown}
    choices = [choice for demand in demands for choice in demand.choices]
    tables["room"] = list(_room(pipeline, choices, work))
    tables["time"] = list(_times(demands, work))
    if account is None:
        return Facts("aws", tables, {"region": ""}), None
    jobs = [demand for demand in choices if demand.kind == "job"]
    for job in jobs:
        require_job_type(job, pipeline.train.image)
    for job in [] if pipeline.train.image else jobs:
        training_image(account.aws.region, job.instance)  # This raises if the region has no image for the job.
    lookups = _Lookups(account)
    if image := pipeline.train.image:
        lookups.not_checked += filter(None, (check_own_image(image, job) for job in jobs))
    serve = pipeline.serve if any(demand.kind == "endpoint" for demand in demands) else None
    tables["resources"] = [
        *lookups.resources(serve.alarms if serve else [], serves=bool(serve), has_instances=bool(demands)),
        *_sources(lookups, work.models if jobs else []),
    ]
    tables["quotas"] = list(dict.fromkeys(lookups.quotas(choices, serve))) if demands else []
    price = _price(lookups, pipeline, demands, work)
    limit = pipeline.aws.max_cost_usd
    # A limit that cannot be checked is not taken as met.
    most = price.most_usd if price else float("nan")
    tables["cost"] = [Cost("aws.max_cost_usd", most, limit, most / limit)] if limit else []
    return Facts("aws", tables, {"region": account.aws.region}, tuple(dict.fromkeys(lookups.not_checked))), price


def cost_summary(demands: Sequence[Demand], price: Price | None) -> list[str]:
    lines = []
    for demand in demands:
        types = " or ".join(choice.instance for choice in demand.choices)
        limit = f", for at most {demand.hours:g} hours" if demand.hours else ""
        limit += f" for each of {demand.trials} trials, side by side within the quota" * (demand.trials > 1)
        lines.append(f"{demand.stage} on SageMaker: {demand.count} x {types}{limit}")
    if price and demands:
        hourly = price.live_usd_per_hour
        live = f", and the live endpoint {hourly:,.2f} USD an hour" if hourly else ""
        lines.append(f"the run's instances cost at most {price.most_usd:,.2f} USD{live}")
        if price.computing_usd:
            lines.append(f"by those estimates, the jobs' computing costs about {price.computing_usd:,.2f} USD")
    return lines

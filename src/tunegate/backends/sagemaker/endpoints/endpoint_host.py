"""Endpoints on SageMaker."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tunegate.backends.host import Body, HostTraits, NewRelease, Removal, Status
from tunegate.backends.release import require_unchanged
from tunegate.backends.sagemaker.aws.account import KINDS, ROOT_TAG, Resource, tagged_resources, tags_of
from tunegate.backends.sagemaker.aws.client import Aws, with_retries
from tunegate.backends.sagemaker.endpoints import data_capture, endpoint_config, inventory, invoke, transitions
from tunegate.backends.sagemaker.endpoints.transitions import Component, Endpoint
from tunegate.backends.sagemaker.state.connection import Connection
from tunegate.backends.sagemaker.state.shared_records import S3History, TakenOver
from tunegate.config.pipeline import Serve
from tunegate.core.errors import ConfigError, Finding, GateBlocked, Report, StageFailed, TunegateError
from tunegate.core.privacy import quote
from tunegate.core.progress import note
from tunegate.core.s3 import encryption
from tunegate.engines.families import name_variable
from tunegate.engines.plan import ServingPlan
from tunegate.model.storage.digest import folder_digest, listing_digest
from tunegate.stages.data.read.captured import Captured
from tunegate.store import runs
from tunegate.store.cloud_releases import CloudRelease
from tunegate.store.evidence import EVIDENCE_FILE


class SageMakerHost:
    """Implements `Host`. Each release has a model, an endpoint config and, while it is tested, its own endpoint."""

    traits = HostTraits(is_rented=True, answer_seconds=60)

    def __init__(self, connection: Connection, settings: Serve | None = None) -> None:
        self.name = connection.name
        self._connection = connection
        self._settings = settings or Serve()
        self.engine = invoke.ContainerEngine(connection, self._settings.image, self._has_component)
        self.warnings = Report()
        """What is wrong with the live endpoint, though it serves."""

    @cached_property
    def _history_and_tags(self) -> tuple[S3History, list[dict[str, str]]]:
        if self._connection.is_leased:
            return self._connection.history, self._connection.account.tags
        return inventory.find_history(self._aws, self.name)

    @property
    def history(self) -> S3History:
        return self._history_and_tags[0]

    @property
    def _aws(self) -> Aws:
        return self._connection.aws

    def _endpoint_named(self, name: str) -> Endpoint:
        return Endpoint(self._aws, name, tags=self._history_and_tags[1])

    @property
    def _live_endpoint(self) -> Endpoint:
        return self._endpoint_named(self.name)

    @property
    def _component(self) -> Component:
        return Component(self._aws, self.name, tags=self._history_and_tags[1])

    def _holder(self, release: CloudRelease) -> Endpoint:
        """Return what holds this release's model while it is live, and so is what scales."""
        return self._component if release.component else self._live_endpoint

    def _serves(self, release: CloudRelease) -> bool:
        return transitions.serves(self._holder(release).settled(), release.name)

    def check(self) -> None:
        """Do nothing, as the `aws` suite judges the account for all of a run's stages together."""

    def check_change(self, live: CloudRelease | None, plans: Sequence[ServingPlan]) -> None:
        if not live:
            return
        is_moved = [plan.instance for plan in live.plans.values()] != [plan.instance for plan in plans]
        if bool(live.component) != self._settings.scales_to_zero:
            key = "serve.autoscaling.min_count"
            change = "whether an endpoint scales to zero"
        elif live.component and is_moved:
            key = "serve.instance"
            change = "the instance types of an endpoint that scales to zero"
        else:
            return
        if transitions.describe(self._aws, self.name):
            remedy = "Run `tunegate down` first, or give the pipeline another name and move the clients to that."
            raise ConfigError.of("config.invalid", key, f"SageMaker cannot change {change}.", remedy)

    def notes(self, plan: ServingPlan) -> list[str]:
        if not self._settings.capture:
            return []
        return ["SageMaker captures no streamed answer, and only requests with `messages` or `prompt` become rows"]

    def other_models(self, release: CloudRelease) -> dict[str, str]:
        return {}

    def captured(self, system: str | None) -> Iterator[Captured] | None:
        live = self.history.live
        if not live or not self._settings.capture:
            return None
        return data_capture.read(self._aws, self.history.root, live.run_id, system)

    def gains_by_adapters(self, plan: ServingPlan) -> bool:
        return False

    def _has_component(self, address: str) -> bool:
        """Say whether the model at this address is in a component. A candidate's endpoint holds its model itself."""
        serving = self.history.in_state("promoting") or self.history.in_state("live")
        return address == self.name and any(release.component for release in serving)

    def endpoint(self, release: CloudRelease, example: Body) -> runs.Endpoint:
        # vLLM refuses the name if the release was made before containers were given it.
        if release.plan.env.get(name_variable(release.plan) or "") == self.name:
            example = {"model": self.name, **example}
        command = invoke.example_command(self._aws.region, self.name, example, component=bool(release.component))
        return runs.Endpoint(name=self.name, example_request=command)

    def answers(self, release: CloudRelease) -> bool:
        if not self._serves(release):
            return False
        # A scheduled run with nothing to do must not wake the endpoint.
        is_asleep = bool(release.component) and self._component.is_asleep()
        return is_asleep or self.engine.ask(self.name, release.example_request).status == 200

    def require_answer(self, release: CloudRelease) -> None:
        reply = self.engine.ask(self.name, release.example_request)
        if reply.status != 200 or not reply.text.strip():
            message = quote(f"The earlier release gave no answer (status {reply.status}). ", reply.detail)
            raise GateBlocked.of("smoke.responds", release.run_id, message, "Run `tunegate diagnose --endpoint`.")

    def rollback_targets(self) -> Sequence[CloudRelease]:
        return self.history.in_state("replaced")

    def serves_unknown_model(self) -> bool:
        found = with_retries(lambda: transitions.describe(self._aws, self.name))
        return bool(found) and not self.history.live

    def digest(self, model: str) -> str:
        if _is_on_s3(model):
            return listing_digest(self._aws.s3.objects(model))
        return folder_digest(Path(model))

    def register(self, new: NewRelease) -> CloudRelease:
        release = CloudRelease(
            run_id=new.run_id,
            name=f"{self.name}-{new.run_id}",
            # An export job's output is served where it lies, and a folder is uploaded.
            model_data=new.model if _is_on_s3(new.model) else f"{self.history.root}/models/{new.run_id}/",
            receipt=new.receipt,
            release_key=new.release_key,
            weights=new.weights,
            training_key=new.training_key,
            scores=new.scores,
            count=new.count or self._settings.count,
            autoscaling=self._settings.autoscaling,
            example_request=new.example_request,
            captures=self._settings.capture,
        )
        return self.history.add(release)

    def start_candidate(self, release: CloudRelease, new: NewRelease) -> str | None:
        account = self._connection.account
        aws = account.aws
        if new.evidence:
            uri = self.history.evidence_prefix(release) + EVIDENCE_FILE
            request = {"Body": new.evidence.model_dump_json(), **encryption(account.settings.kms_key)}
            with_retries(lambda: aws.s3.call("put_object", uri, **request))
        if not _is_on_s3(new.model):
            note(f"uploading to {release.model_data}")
            names = sorted(path.name for path in Path(new.model).iterdir())
            aws.s3.upload_missing(Path(new.model), names, release.model_data, account.settings.kms_key)
            # The files could have changed during the upload.
            require_unchanged(new.model, self.digest(new.model), new.receipt.artifact_digest)
        stored = aws.s3.objects(release.model_data)
        release.model_data_digest = listing_digest(stored)
        size_bytes = sum(item["Size"] for item in stored.values())
        for request in endpoint_config.model_requests(account, release):
            transitions.send(aws, "create_model", request)
        if self._settings.scales_to_zero:
            config = endpoint_config.component_config_request(account, release, size_bytes)
            transitions.send(aws, "create_endpoint_config", config)
            release.component_config = config["EndpointConfigName"]
            release.component = endpoint_config.component_specification(release, size_bytes)
        config = endpoint_config.config_request(account, release, size_bytes)
        capture = {"DataCaptureConfig": data_capture.config(account, release)} if release.captures else {}
        transitions.send(aws, "create_endpoint_config", config | capture)
        if not self._settings.candidate:
            return None
        if release.captures:
            transitions.send(aws, "create_endpoint_config", config | {"EndpointConfigName": release.candidate_config})
        self._endpoint_named(release.name).switch_to(release.candidate_config)
        return release.name

    def end_candidate(self, release: CloudRelease) -> None:
        self._endpoint_named(release.name).delete()  # The update of the live endpoint needs the same quota.
        if release.captures:
            transitions.delete_config(self._aws, release.candidate_config)

    def promote(self, release: CloudRelease) -> str:
        watched = None if release.was_live else self._settings  # A rollback has no canary and no alarms.
        found = self._description()
        is_up = found and found["EndpointStatus"] != "Failed"
        release.previous_config = found["EndpointConfigName"] if is_up else None
        release.state = "promoting"
        self.history.save()
        self._switch(self.history.named(release.previous_config), release.name, watched)
        return self.name

    def _description(self) -> Any:
        """Describe the endpoint or its component once settled, and refuse an endpoint that is not this pipeline's."""
        found = self._live_endpoint.settled()
        if found and with_retries(lambda: tags_of(self._aws, found["EndpointArn"])).get(ROOT_TAG) != self.history.root:
            message = "An endpoint of this name is there, and lacks this pipeline's tags."
            raise StageFailed.of("aws.not-ours", self.name, message, "Give the pipeline another name.")
        has_component = found and endpoint_config.hosts_component(found["EndpointConfigName"])
        return self._component.settled() if has_component else found

    def commit(self, release: CloudRelease) -> None:
        if not self._serves(release):
            message = "The endpoint changed to another config during the smoke test."
            raise StageFailed.of("release.rolled-back", self.name, message, "Find what else updates it.")
        self._scale(release)
        replaced = self.history.live
        is_rollback = release.was_live
        release.was_live = True
        try:
            self.history.make_live(release, is_rollback=is_rollback)
        except BaseException:
            # The release is about to be undone, which needs the states as they were.
            if replaced:
                replaced.state = "live"
                replaced.rolled_back = False
            release.state = "promoting"
            release.was_live = is_rollback
            raise

    def _switch(self, old: CloudRelease | None, config: str, watched: Serve | None = None) -> None:
        """Put this config in service. `watched` has the canary and the alarms of the update."""
        new = self.history.named(config)
        if old and old.component:
            self._component.wake()  # If this run is killed with the scaling off, nothing else would wake it.
        if old and old.autoscaling:
            self._holder(old).stop_scaling()
        if new and new.component_config:
            if old and new.autoscaling:  # Above a lowered maximum, the update would have no room.
                self._component.shrink(new.autoscaling.max_count)
            self._live_endpoint.switch_to(new.component_config)
            self._component.serve(new, watched)
            return
        # A fleet that has grown keeps its size, unless the settings for it have changed.
        keeps_size = bool(old and new and old.count == new.count and (new.autoscaling or not old.autoscaling))
        options: dict[str, Any] = {"RetainAllVariantProperties": keeps_size}
        if new and watched:
            # A canary may be at most half of the instances, so it is sized for the smaller of the two fleets.
            fleet = min(each.count for each in (new, *self.history.in_state("live")))
            options["DeploymentConfig"] = endpoint_config.deployment_config(watched, fleet)
        self._live_endpoint.switch_to(config, **options)

    def _scale(self, release: CloudRelease | None) -> None:
        """Turn autoscaling on. The release serves without it, so a failure is only a warning."""
        self.warnings = Report()
        if release and (settings := release.autoscaling):
            with self._warning_if_unscaled():
                with_retries(lambda: self._holder(release).scale(release.count, settings))

    @contextmanager
    def _warning_if_unscaled(self) -> Iterator[None]:
        try:
            yield
        except TunegateError as error:
            cause = error.report.errors[0]
            finding = Finding(
                rule="release.autoscaling",
                severity="warning",
                subject=self.name,
                message=f"The release is live, but its instances may stay and bill whatever the load, as autoscaling "
                f"could not be turned on. {cause.subject} failed: {cause.message}",
                remedy="If a permission is missing, update tunegate's CloudFormation stack. "
                "The next run turns autoscaling on, and releases nothing for it.",
            )
            self.warnings = Report(findings=[finding])
            note(str(finding))

    def undo(self, release: CloudRelease, cause: BaseException | None = None) -> None:
        is_taken_over = isinstance(cause, TakenOver)
        if cause and not is_taken_over:
            note("undoing the release, which can take minutes. If this is cut short, the next run finishes it")
        self.end_candidate(release)
        if is_taken_over:  # The other machine undoes the rest, but it may have looked before the candidate was made.
            return
        if release.state == "promoting":
            self._go_back(release)
        if not release.was_live:
            self._delete(release)
        release.state = "replaced" if release.was_live else "rejected"
        self.history.save()

    def _go_back(self, release: CloudRelease) -> None:
        found = self._description()
        previous = release.previous_config
        if previous is None:
            if release.autoscaling:
                self._holder(release).stop_scaling()
            transitions.delete_endpoint(self._aws, self.name)
        elif not found:
            note(f"{self.name} was deleted by someone else, and is not created again")
            for old in self.history.in_state("live"):
                old.state = "stopped"
        elif found["EndpointConfigName"] in (release.name, previous):
            self._switch(release, previous)
            self._scale(self.history.named(previous))
            note(f"{self.name} serves {previous}, as before")

    def _delete(self, release: CloudRelease) -> None:
        transitions.delete_config(self._aws, release.name)
        for model in release.plans:
            transitions.delete_model(self._aws, model)
        self._aws.s3.delete_prefix(self.history.evidence_prefix(release))
        if release.model_data.startswith(f"{self.history.root}/models/") and not release.is_registered:
            self._aws.s3.delete_prefix(release.model_data)

    def recover(self) -> None:
        """Turn on the autoscaling that the live release lacks. SageMaker itself keeps its endpoint running."""
        if (live := self.history.live) and live.autoscaling:
            with self._warning_if_unscaled():
                if not self._holder(live).is_scaled() and self._serves(live):
                    self._scale(live)

    def prune(self) -> None:
        kept = [*self.history.in_state("live"), *self.history.in_state("replaced")[::-1]][: self._settings.keep]
        for release in self.history.in_state("live", "replaced", "rolled-back"):
            if release not in kept:
                self._delete(release)
                registered = [other for other in self.history.releases if other.is_registered]
                is_shared = release.model_data in [other.model_data for other in kept + registered]
                if release.model_data.startswith(f"{self.history.root}/jobs/") and not is_shared:
                    # The job's result goes too, so that the job no longer counts as done.
                    self._aws.s3.delete_prefix(release.model_data.removesuffix("/").rpartition("/")[0] + "/")
                release.state = "removed"
                self.history.save()
        if any(release.captures for release in self.history.releases):
            data_capture.prune(self._aws, self.history.root)

    @contextmanager
    def held(self) -> Iterator[None]:
        with inventory.held(self._aws, self.name):
            vars(self).pop("_history_and_tags", None)
            yield

    def status(self) -> Status:
        return inventory.read_status(self._connection)

    def _resources(self) -> list[Resource]:
        return list(tagged_resources(self._aws, self.name, *KINDS))

    def removal(self) -> Removal | None:
        region = self._aws.region
        listed = [f"{resource.kind} {resource.name} in {region}" for resource in self._resources()]
        return Removal("remove these from SageMaker", listed) if listed else None

    def remove(self) -> Iterator[str]:
        resources = self._resources()
        for resource in inventory.remove(self._aws, resources):
            yield f"{'Stopped' if resource.kind == 'job' else 'Deleted'} {resource.kind} {resource.name}."
        if resources:
            yield f"Models and records stay in {resources[0].root}/, where S3 bills for them."


def _is_on_s3(model: str) -> bool:
    return model.startswith("s3://")

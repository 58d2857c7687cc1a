"""Candidate, promotion and rollback on SageMaker. Each step is recorded before it is taken, so any can be undone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tunegate.artifact.digest import listing_digest
from tunegate.backends.sagemaker import invoke, waiting
from tunegate.backends.sagemaker.account import ROOT_TAG, tags_of
from tunegate.backends.sagemaker.endpoints import Endpoint, delete_config, delete_model, serves
from tunegate.backends.sagemaker.history import History
from tunegate.backends.sagemaker.shared_record import Overtaken
from tunegate.core import progress
from tunegate.core.errors import GateBlocked, StageFailed, TunegateError
from tunegate.core.findings import Finding, Report
from tunegate.smoke.probes import SmokeTest
from tunegate.store.cloud import CloudRelease


class Releaser:
    """The caller holds the pipeline's lock and lease."""

    def __init__(self, history: History, tags: Sequence[dict[str, str]]) -> None:
        self.history, self.record, self.aws, self._tags = history, history.record, history.aws, tags
        self.live = self._endpoint(self.record.name)

    def _endpoint(self, name: str) -> Endpoint:
        return Endpoint(self.aws, name, self._tags)

    def _own_live(self) -> Any:
        found = self.live.settled()
        if (
            found
            and waiting.with_retries(lambda: tags_of(self.aws, found["EndpointArn"])).get(ROOT_TAG) != self.history.root
        ):
            message = "An endpoint of this name is there, and lacks this pipeline's tags."
            raise StageFailed.of("aws.not-ours", self.live.name, message, "Give the pipeline another name.")
        return found

    def reconcile(self) -> None:
        """Undoes what a killed run left half made."""
        for release in self.record.in_state("candidate", "promoting"):
            progress.note(f"undoing the unfinished release {release.run_id}")
            self._undo(release)

    @contextmanager
    def undone_on_failure(self, release: CloudRelease) -> Iterator[None]:
        try:
            yield
        except Overtaken:
            self._endpoint(release.name).delete()  # it may have been made after the other machine looked
            raise
        except BaseException as error:
            progress.note("undoing the release, which can take minutes. If this is cut short, the next run goes on")
            try:
                self._undo(release)
            except TunegateError as second:
                left = Finding(
                    rule="release.left-over",
                    subject=release.name,
                    message=f"The release could not be undone, and may be serving or billing. {second}",
                    remedy="See `tunegate status`. The next run or `tunegate rollback` tries again.",
                )
                progress.note(str(left))
                if isinstance(error, TunegateError):
                    error.report += Report(findings=[left])
            raise

    def try_candidate(self, release: CloudRelease, smoke_test: SmokeTest) -> None:
        candidate = self._endpoint(release.name)
        candidate.switch_to(release.name)
        smoke_test("smoke", candidate.name)
        candidate.delete()  # before the update, which needs the same quota

    def promote(self, release: CloudRelease, smoke_test: SmokeTest, deployment: dict[str, Any] | None = None) -> None:
        found = self._own_live()
        is_up = found and found["EndpointStatus"] != "Failed"
        release.previous_config, release.state = found["EndpointConfigName"] if is_up else None, "promoting"
        self.history.save()
        self._switch(self.record.named(release.previous_config), release.name, deployment)
        smoke_test("smoke-promoted", self.live.name)
        if not serves(self.live.settled(), release.name):
            message = "The endpoint changed to another config during the smoke test."
            raise StageFailed.of("release.rolled-back", self.live.name, message, "Find what else updates it.")
        self._scale(release)
        states = [(old, old.state) for old in (*self.record.in_state("live"), release)]
        for old, _ in states[:-1]:
            old.state = "rolled-back" if release.was_live else "replaced"
            old.rolled_back = release.was_live
        release.state, release.was_live, was_live = "live", True, release.was_live
        try:
            self.history.save()
        except BaseException:
            for changed, state in states:
                changed.state = state
            release.was_live = was_live
            raise

    def _switch(self, old: CloudRelease | None, config: str, deployment: dict[str, Any] | None = None) -> None:
        new = self.record.named(config)
        if old and old.autoscaling:
            self.live.stop_scaling()
        # A fleet that has grown keeps its size, unless the settings for it have changed.
        keeps_size = bool(old and new and old.count == new.count and (new.autoscaling or not old.autoscaling))
        options = {"RetainAllVariantProperties": keeps_size} | ({"DeploymentConfig": deployment} if deployment else {})
        self.live.switch_to(config, **options)

    def _scale(self, release: CloudRelease | None) -> None:
        if release and (settings := release.autoscaling):
            waiting.with_retries(lambda: self.live.scale(release.count, settings))

    def _undo(self, release: CloudRelease) -> None:
        self._endpoint(release.name).delete()
        if release.state == "promoting":
            found, previous = self._own_live(), release.previous_config
            if previous is None:
                self._stop_scaling(release)
                self.live.delete()
            elif not found:
                progress.note(f"{self.live.name} was deleted from outside, and stays so")
                for old in self.record.in_state("live"):
                    old.state = "stopped"
            elif found["EndpointConfigName"] in (release.name, previous):
                self._switch(release, previous)
                self._scale(self.record.named(previous))
                progress.note(f"{self.live.name} serves {previous}, as before")
        if not release.was_live:
            self._remove(release)
        release.state = "replaced" if release.was_live else "rejected"
        self.history.save()

    def _stop_scaling(self, release: CloudRelease) -> None:
        if release.autoscaling:
            self.live.stop_scaling()

    def _remove(self, release: CloudRelease) -> None:
        delete_config(self.aws, release.name)
        delete_model(self.aws, release.name)
        if release.model_data.startswith(f"{self.history.root}/models/"):
            self.aws.s3.delete_prefix(release.model_data)

    def prune(self, keep: int) -> None:
        usable = self.record.in_state("live", "replaced")
        kept = [*self.record.in_state("live"), *self.record.in_state("replaced")[::-1]][:keep]
        for release in [*usable, *self.record.in_state("rolled-back")]:
            if release not in kept:
                self._remove(release)
                is_shared = release.model_data in [other.model_data for other in kept]
                if release.model_data.startswith(f"{self.history.root}/jobs/") and not is_shared:
                    # With the job's result, so that it no longer counts as done.
                    self.aws.s3.delete_prefix(release.model_data.removesuffix("/").rpartition("/")[0] + "/")
                release.state = "removed"
                self.history.save()

    def roll_back(self) -> CloudRelease:
        """Of a half-made release, going back is undoing it."""
        was_unfinished = self.record.in_state("candidate", "promoting")
        self.reconcile()
        earlier = self.record.in_state("live" if was_unfinished else "replaced")
        if not earlier:
            remedy = "Run the pipeline with the earlier model. serve.keep sets how many releases are kept."
            message = "The unfinished release is undone. " * bool(was_unfinished) + "No earlier release is kept."
            raise StageFailed.of("rollback.none", self.record.name, message, remedy)
        release = earlier[-1]
        if was_unfinished:
            return release
        if listing_digest(self.aws.s3.objects(release.model_data)) != release.model_data_digest:
            message = "The model's files changed after they were validated."
            raise GateBlocked.of("receipt.artifact", release.model_data, message, "Run the pipeline with that model.")

        def answers(_gate: str, endpoint: str) -> None:
            reply = invoke.ask(self.aws, endpoint, release.example_request)
            if reply.status != 200 or not reply.text.strip():
                message = f"The earlier release gave no answer (status {reply.status}). {reply.detail}"
                raise GateBlocked.of("smoke.responds", release.run_id, message, "Run `tunegate diagnose --endpoint`.")

        with self.undone_on_failure(release):
            self.promote(release, answers)
        return release

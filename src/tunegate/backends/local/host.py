"""Endpoints on this machine's loopback address."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path

from tunegate.artifact.checkpoint import Checkpoint
from tunegate.artifact.digest import folder_digest
from tunegate.backends.base.host import RECENT_RUNS, Body, NewRelease, Removal, Status, live_release, named_target
from tunegate.backends.base.release import require_unchanged
from tunegate.backends.base.spending import Demand
from tunegate.backends.local import engine, gpus, vllm_server
from tunegate.backends.local.results import evidence_in_run
from tunegate.config.pipeline import Serve
from tunegate.core import loopback
from tunegate.core.errors import GateBlocked, TunegateError
from tunegate.core.progress import note
from tunegate.core.records import read_record, write_record
from tunegate.engines.instances import Hardware
from tunegate.engines.launch import Launch
from tunegate.engines.limits import token_limits
from tunegate.engines.plan import ServingPlan
from tunegate.engines.vllm.interpreter import serving_python
from tunegate.evaluate.evidence import EVIDENCE_FILE, Evidence
from tunegate.smoke import client
from tunegate.smoke.client import Reply
from tunegate.smoke.probes import Probe, SmokePlan
from tunegate.store.releases import Release, Releases
from tunegate.store.runs import Endpoint, stored_runs


class LocalHost:
    """Implements `Host` with one server for each release: `transformers serve`, or vLLM."""

    loads_from_disk = True
    answer_seconds: int | None = None

    def __init__(self, name: str, settings: Serve | None = None, *, restarts: bool = True) -> None:
        """With `restarts`, a live release whose process has died is started again."""
        self.name = name
        self._settings = settings
        self._port = settings.port if settings else None
        self._restarts = restarts
        self.serves_with_transformers = not settings or settings.backend != "vllm"

    @cached_property
    def _stored(self) -> Releases:
        return Releases.load(self.name)

    def check(self) -> None:
        ours = self._stored.in_state("live", "candidate")
        if self._port and not any(release.port == self._port and engine.is_running(release) for release in ours):
            engine.claim_port(self._port)

    def demands(self) -> list[Demand]:
        return []

    def target(self, serve: Serve) -> tuple[str, Hardware]:
        return named_target(serve) if self.serves_with_transformers else vllm_server.target(serve)

    def notes(self, plan: ServingPlan) -> list[str]:
        if live := self._in_the_way(plan):
            return [
                f"The new model does not fit the GPUs beside release {live.run_id}, so it gets no test as a candidate. "
                "The endpoint is down while it starts in that one's place. If it fails, the old one is started again."
            ]
        return []

    def _in_the_way(self, plan: ServingPlan) -> Release | None:
        """Return the live release if it must stop before a server with this plan can start."""
        live = live_release(self)
        return live if live and engine.is_running(live) and not gpus.fit_together(live.plan, plan) else None

    def launch_plan(self, plan: ServingPlan, *, chat: bool) -> ServingPlan:
        return plan if self.serves_with_transformers else vllm_server.launch_plan(plan, self.name)

    def token_limit(self, plan: ServingPlan, model: Checkpoint) -> int | None:
        own = None if self.serves_with_transformers else token_limits(Launch(model, plan)).total_tokens
        return own or model.geometry.positions

    def request_body(self, plan: ServingPlan, smoke: SmokePlan, probe: Probe) -> Body:
        return client.request_body(smoke, probe)

    def ask(self, address: str, body: Body) -> Reply:
        return client.ask(address, body)

    def address(self, release: Release) -> str:
        return engine.url(release)

    def endpoint(self, release: Release, example: Body) -> Endpoint:
        url = engine.url(release)
        return Endpoint(name=self.name, url=url, example_request=client.curl_command(url, example))

    def answers(self, release: Release) -> bool:
        return engine.is_running(release) and client.ask(engine.url(release), engine.ONE_TOKEN).status == 200

    def require_answer(self, release: Release) -> None:
        if not self.answers(release):
            remedy = f"Its output is in {engine.log_file(release)}."
            raise GateBlocked.of("smoke.responds", release.run_id, "The earlier release gave no answer.", remedy)

    def releases(self) -> Sequence[Release]:
        return self._stored.history

    def rollback_targets(self) -> Sequence[Release]:
        newest_first = [release for release in self._stored.in_state("replaced")[::-1] if release.artifact.is_dir()]
        return newest_first[: self._settings.keep - 1 if self._settings else None][::-1]

    def evidence(self, release: Release) -> Evidence | None:
        path = release.artifact.with_name(EVIDENCE_FILE)
        return read_record(path, Evidence) if path.exists() else evidence_in_run(release.artifact.parent)

    def digest(self, model: str) -> str:
        return folder_digest(Path(model))

    def _live_port(self) -> int | None:
        """Return the port that clients use. They keep it from one release to the next, unless it is taken."""
        live = live_release(self)
        can_keep = live and (engine.is_running(live) or loopback.available_port(live.port))
        return self._port or (live.port if live and can_keep else None)

    def _serving_at(self, port: int | None) -> Release | None:
        live = live_release(self)
        return live if live and live.port == port and engine.is_running(live) else None

    def register(self, new: NewRelease) -> Release:
        port = self._live_port()
        # A candidate starts at the live address only if that is free and nobody has to approve it first.
        must_wait = self._serving_at(port) or (self._settings and self._settings.approval)
        release = Release(
            run_id=new.run_id,
            artifact=Path(new.model),
            artifact_digest=new.receipt.artifact_digest,
            plan=new.receipt.plan,
            port=engine.claim_port(None if must_wait else port),
            python=None if self.serves_with_transformers else serving_python(),
            weights=new.weights,
            release_key=new.release_key,
            scores=new.scores,
        )
        if new.evidence:
            write_record(release.artifact.with_name(EVIDENCE_FILE), new.evidence)
        self._stored.history.append(release)
        self._stored.save()
        return release

    def start_candidate(self, release: Release, new: NewRelease) -> str | None:
        if self._in_the_way(release.plan):
            return None
        engine.start_engine(release, self._stored)
        return engine.url(release)

    def end_candidate(self, release: Release) -> None:
        """Leave the process running, as it may already be at the live address."""

    def promote(self, release: Release) -> str | None:
        port = self._live_port() or release.port
        if port == release.port and engine.is_running(release):
            return None
        if release.state == "candidate":
            note(f"moving the candidate to port {port}" if release.pid else "starting it in place of the live release")
        for running in filter(None, (release, self._serving_at(port), self._in_the_way(release.plan))):
            engine.stop_engine(running)
        release.port = port
        engine.start_engine(release, self._stored)
        return engine.url(release)

    def commit(self, release: Release) -> None:
        live, is_rollback = live_release(self), release.state == "replaced"
        if live:
            engine.stop_engine(live)
            live.state = "rejected" if is_rollback else "replaced"
            live.rolled_back = is_rollback
        release.state = "live"
        self._stored.save()

    def undo(self, release: Release, cause: BaseException | None = None) -> None:
        if release.state != "live":
            engine.retire(release, self._stored, "rejected" if release.state == "candidate" else release.state)
        if cause:  # After a crash, `recover` does this once every unfinished release has stopped.
            self._restart_live()

    def recover(self) -> None:
        for release in self._stored.history:
            if release.state != "live" and release.pid:  # A rollback was killed after it had started this one.
                engine.retire(release, self._stored, release.state)
        self._restart_live()

    def _restart_live(self) -> None:
        live = live_release(self)
        if not self._restarts or not live or engine.is_running(live):
            return
        try:
            require_unchanged(live.model, self.digest(live.model), live.model_digest)
            engine.start_engine(live, self._stored)
            note(f"release {live.run_id} is back at {engine.url(live)}")
        except TunegateError as error:
            note(f"release {live.run_id} could not be restored: {error}")

    def prune(self) -> None:
        """Remove nothing. A model is in its run's folder, and `keep_runs` decides when that is removed."""

    @contextmanager
    def held(self) -> Iterator[None]:
        self._stored = Releases.load(self.name)
        yield

    def status(self) -> Status:
        status = Status()
        for release in self._stored.in_state("live", "candidate"):
            url = engine.url(release)
            state: str = release.state if engine.is_running(release) else "exited"
            seconds = engine.answer_seconds(release) if state == "live" else None
            state = "unresponsive" if state == "live" and seconds is None else state
            details = {
                "name": self.name,
                "state": state,
                "url": url,
                "scores": release.scores,
                "answer_seconds": seconds,
            }
            status.endpoints.append((f"at {url}", details | {"run_id": release.run_id, "artifact": release.model}))
        for run in islice(stored_runs(self.name), RECENT_RUNS):
            record = run.record.model_copy(update={"state": "interrupted"}) if run.was_killed else run.record
            status.runs.append((record, str(run.report) if run.report.exists() else None))
        return status

    def removal(self) -> Removal | None:
        serving = self._stored.in_state("live", "candidate")
        return Removal(f"stop {self.name} at {engine.url(serving[0])}") if serving else None

    def remove(self) -> Iterator[str]:
        for release in self._stored.in_state("live", "candidate"):
            engine.retire(release, self._stored, "stopped")
            yield f"Stopped {self.name} at {engine.url(release)}. Its model stays in {release.artifact}."

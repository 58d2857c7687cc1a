"""Endpoints on this machine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from tunegate.backends.host import Body, HostTraits, NewRelease, Removal, Status
from tunegate.backends.local import front_capture, servers
from tunegate.backends.local.access import access_of, key_digests, key_variable
from tunegate.backends.local.front import Front, fronts, url_of
from tunegate.backends.local.serving_engines import fills_the_gpus, fit_together, local_engine
from tunegate.backends.local.status import read_status
from tunegate.backends.release import reconcile, require_unchanged
from tunegate.config.pipeline import Serve
from tunegate.core.errors import GateBlocked, StageFailed, TunegateError
from tunegate.core.progress import note
from tunegate.core.records import write_record, write_text
from tunegate.core.system import loopback
from tunegate.engines.client import completions
from tunegate.engines.plan import ServingPlan
from tunegate.model.lora.adapter import ADAPTER_FILE
from tunegate.model.storage.digest import folder_digest
from tunegate.stages.data.read.captured import Captured, read_captured
from tunegate.store.evidence import EVIDENCE_FILE
from tunegate.store.local_releases import LocalRelease, Releases, ReleaseState, RunningServer, load_or_rebuild
from tunegate.store.routes import Access, Route, ServedAdapter, capture_folder
from tunegate.store.runs import Endpoint, pipeline_names


class LocalHost:
    """Implements `Host` with a server for each release, or for each base of adapters, behind a front."""

    traits = HostTraits(is_rented=False)

    def __init__(
        self, name: str, settings: Serve | None = None, *, restarts: bool = True, on_cpu: bool = False
    ) -> None:
        """With `restarts`, a live release whose process has died is started again."""
        self.name = name
        self.engine = local_engine(settings.backend if settings else "local")
        self._settings = settings
        self._port = settings.port if settings else None
        self._restarts = restarts
        self._on_cpu = on_cpu
        self._deaths_at_start = 0

    @cached_property
    def history(self) -> Releases:
        routes = {route.run_id: front.port for front in fronts(self.name) if (route := front.route)}
        return load_or_rebuild(self.name, routes, servers.running_servers(self.name))

    @property
    def _access(self) -> Access:
        """Return who may reach the endpoint. A rollback has no settings, and must not bring an old key back."""
        present = live.access if (live := self.history.live) else Access()
        return access_of(self._settings).after(present) if self._settings else present

    def check(self) -> None:
        Front(self.name, self._live_port()).require_place(self._access)

    def check_change(self, live: LocalRelease | None, plans: Sequence[ServingPlan]) -> None:
        """Raise if another pipeline's vLLM leaves no room. This pipeline's own server would make way."""
        plan = plans[0]
        for name in pipeline_names() if plan.backend == "vllm" else ():
            other = None
            with suppress(StageFailed):
                other = Releases.load(name).live if name != self.name else None
            if not other or other.plan.backend != "vllm" or (other.unmerged and other.plan == plan):
                continue
            if not fit_together(other.plan, plan) and servers.is_running(other):
                message = f"The server of the pipeline {name} leaves no room for this one on the GPUs."
                remedy = (
                    "Adapters of one base share a server, if both pipelines have serve.adapter and the same serve.env. "
                    "Otherwise give each its own CUDA_VISIBLE_DEVICES or a share in SM_VLLM_GPU_MEMORY_UTILIZATION "
                    f"there, or run `tunegate down {name}`."
                )
                raise StageFailed.of("serve.gpus", self.name, message, remedy)

    def notes(self, plan: ServingPlan) -> list[str]:
        notes = []
        if live := self._in_the_way(plan):
            notes.append(
                f"The new model does not fit the GPUs beside release {live.run_id}. "
                "Requests wait while it starts in that one's place. If it fails, the old one is started again."
            )
        if self._settings and not self._settings.tls and not self._settings.is_on_loopback:
            notes.append("without serve.tls, the key and the requests cross the network in the clear")
        return notes

    def _in_the_way(self, plan: ServingPlan, release: LocalRelease | None = None) -> LocalRelease | None:
        """Return the live release if it must stop before a server with this plan can start."""
        live = self.history.live
        if not live or not (server := servers.server_of(live)):
            return None
        if live.unmerged and (live.server_folder == release.server_folder if release else live.plan == plan):
            return None
        return live if not fit_together(live.plan, plan) or fills_the_gpus(live, server) else None

    def endpoint(self, release: LocalRelease, example: Body) -> Endpoint:
        url = url_of(release.port, release.access)
        command = completions.curl_command(url, {"model": self.name, **example}, release.access.key_variable)
        return Endpoint(name=self.name, url=url, example_request=command)

    def answers(self, release: LocalRelease) -> bool:
        address = Front(self.name, release.port).own_url
        return servers.is_running(release) and self.engine.ask(address, servers.ONE_TOKEN).status == 200

    def require_answer(self, release: LocalRelease) -> None:
        if self.engine.ask(servers.address(release), servers.ONE_TOKEN).status != 200:
            remedy = f"Its output is in {release.log}."
            raise GateBlocked.of("smoke.responds", release.run_id, "The earlier release gave no answer.", remedy)

    def other_models(self, release: LocalRelease) -> dict[str, str]:
        if not release.unmerged:
            return {}
        others = {"base": f"{servers.server_url(release)}#{self.engine.model_name(release)}"}
        live = self.history.live
        if live and live.server_folder == release.server_folder:
            weights = {folder_digest(each.adapter_folder, [ADAPTER_FILE]) for each in (live, release)}
            others |= {"predecessor": servers.address(live)} if len(weights) > 1 else {}
        return others

    def gains_by_adapters(self, plan: ServingPlan) -> bool:
        return plan.backend == "vllm" and not fit_together(plan, plan)

    def rollback_targets(self) -> Sequence[LocalRelease]:
        newest_first = [release for release in self.history.in_state("replaced")[::-1] if release.artifact.is_dir()]
        return newest_first[: self._settings.keep - 1 if self._settings else None][::-1]

    def serves_unknown_model(self) -> bool:
        return bool(self._unaccounted())

    def digest(self, model: str) -> str:
        return folder_digest(Path(model))

    def _live_port(self) -> int:
        """Return the port that clients use. They keep it from one release to the next, unless it is taken."""
        live = self.history.live
        known = [live.port] if live else [front.port for front in fronts(self.name)]
        usable = (port for port in known if Front(self.name, port).proxy or loopback.available_port(port))
        return self._port or next(usable, None) or loopback.available_port() or 0

    def register(self, new: NewRelease) -> LocalRelease:
        release = LocalRelease(
            run_id=new.run_id,
            artifact=Path(new.model),
            artifact_digest=new.receipt.artifact_digest,
            plan=new.receipt.plan,
            port=self._live_port(),
            python=self.engine.python(),
            on_cpu=self._on_cpu,
            access=self._access,
            unmerged=new.receipt.unmerged,
            weights=new.weights,
            release_key=new.release_key,
            scores=new.scores,
        )
        if release.python:
            write_text(release.python_mark, str(release.python))
        if new.evidence:
            write_record(release.artifact.with_name(EVIDENCE_FILE), new.evidence)
        return self.history.add(release)

    def start_candidate(self, release: LocalRelease, new: NewRelease) -> str | None:
        if self._in_the_way(release.plan, release):
            return None
        return self._start(release)

    def _start(self, release: LocalRelease) -> str:
        servers.start_engine(release, self.history)
        self._deaths_at_start = servers.restarts(release.server_folder)[0]
        return servers.address(release)

    def _require_no_death(self, release: LocalRelease) -> None:
        """Its supervisor would hide that the tests have brought the server down."""
        deaths, cause = servers.restarts(release.server_folder)
        if deaths > self._deaths_at_start:
            remedy = f"Its output is in {release.server_folder}. If memory ran out, lower its share or its batches."
            raise GateBlocked.of("smoke.responds", release.run_id, f"The server died under its tests: {cause}.", remedy)

    def end_candidate(self, release: LocalRelease) -> None:
        """Leave the process running, as it is the one that will serve."""
        self._require_no_death(release)

    def promote(self, release: LocalRelease) -> str | None:
        """Route the address to a tested candidate. A server that has to start first gets it only in `commit`."""
        release.port = self._live_port()
        release.access = self._access
        if release.state == "candidate" and servers.is_running(release):
            self._route_to(release)
            return Front(self.name, release.port).own_url if self.history.live else None
        self.check_change(self.history.live, [release.plan])
        if live := self._in_the_way(release.plan, release):
            note("starting it in place of the live release")
            self._hold_requests(live)
            self._retire(live, "live")
        return self._start(release)

    def _route_to(self, release: LocalRelease, *, renews: bool = False) -> None:
        self.history.save()
        Front(self.name, release.port).send_to(_route(release, release.server_port), renews=renews)

    def _hold_requests(self, live: LocalRelease) -> None:
        Front(self.name, live.port).send_to(_route(live, None))

    def _retire(self, release: LocalRelease, state: ReleaseState) -> None:
        """Stop a server that no front routes to any more, once it has answered what it was asked."""
        if servers.is_running(release):
            for port in {release.port, *(front.port for front in fronts(self.name))}:
                Front(self.name, port).drain(release.run_id, release.server_port)
        servers.stop_engine(self.name, release.run_id)
        release.pid = None
        release.state = state
        self.history.save()

    def commit(self, release: LocalRelease) -> None:
        live = self.history.live
        is_rollback = release.state == "replaced"
        self._require_no_death(release)
        self._route_to(release)
        self.history.make_live(release, is_rollback=is_rollback)
        if live and is_rollback:
            with suppress(FileNotFoundError):  # Its run may have been deleted.
                live.rollback_mark.touch()
        self._stop_the_rest()
        if live and live.port != release.port:
            Front(self.name, live.port).close()

    def undo(self, release: LocalRelease, cause: BaseException | None = None) -> None:
        if release.state != "live":
            self._take_address_from(release)
            self._retire(release, "rejected" if release.state == "candidate" else release.state)
        if cause:  # After a crash, `recover` is called once every unfinished release has stopped.
            self.recover()

    def _take_address_from(self, release: LocalRelease) -> None:
        live = self.history.live
        for front in fronts(self.name):
            if (route := front.route) and route.run_id == release.run_id:
                if live and live.port == front.port:
                    front.send_to(_route(live, live.server_port if servers.is_running(live) else None))
                else:
                    self._close(front, release)

    @staticmethod
    def _close(front: Front, release: LocalRelease) -> None:
        if front.proxy:
            front.send_to(_route(release, None))
            front.drain(release.run_id, release.server_port)
        front.close()

    def recover(self) -> None:
        if live := self.history.live:
            self._renew_keys(live)
            if self._settings:  # This too changes without a release.
                live.access = live.access.model_copy(update={"captures": self._settings.capture})
            self.history.save()  # The history may have been rebuilt.
        if live and (server := servers.server_of(live)):
            servers.adopt(live, server)
            with _restoring(live):
                self._route_to(live)
        self._stop_the_rest()
        if live and not servers.is_running(live):
            with _restoring(live):
                self._restart(live)
        for run_id, server in self._unaccounted().items():
            note(f"process {server.pid} serves run {run_id}, of which no release is known. `tunegate down` stops it")

    def _renew_keys(self, live: LocalRelease) -> None:
        """Take the keys that the pipeline's variable holds now, so that a change of keys needs no release."""
        if self._settings and (variable := key_variable(self._settings)):
            with suppress(TunegateError):  # The keys then stay as they are, and a plan says what is wrong.
                keys = {"key_variable": variable, "key_digests": key_digests(variable)}
                access = live.access.model_copy(update=keys).after(live.access)
                if access.key_digests != keys["key_digests"]:
                    note(f"{variable} holds keys that were replaced, so the present ones stay. Restart the worker")
                elif access != live.access:
                    live.access = access
                    note(f"the endpoint now takes only the keys in {variable}")

    def start(self) -> str | None:
        """Serve the live release again, and return its address. Raise if it cannot be brought back."""
        if not (live := self.history.live):
            return None
        if not servers.is_running(live):
            for unfinished in self.history.in_state("candidate"):
                self.undo(unfinished)
            self._restart(live)
        reconcile(self)
        self._route_to(live, renews=True)
        if not self.answers(live):
            message = f"Release {live.run_id} does not answer: {servers.restarts(live.server_folder)[1] or 'it hangs'}."
            raise StageFailed.of("serve.start", self.name, message, f"Its output is in {live.server_folder}.")
        return url_of(live.port, live.access)

    def _stop_the_rest(self) -> None:
        """Stop the servers of the releases that are not live, and the fronts that lead to them."""
        running = servers.running_servers(self.name)
        for release in self.history.releases:
            if release.state != "live" and (release.pid or release.run_id in running):
                self._take_address_from(release)
                self._retire(release, release.state)

    def _unaccounted(self) -> dict[str, RunningServer]:
        known = {release.run_id for release in self.history.releases}
        return {run_id: server for run_id, server in servers.running_servers(self.name).items() if run_id not in known}

    def _restart(self, live: LocalRelease) -> None:
        """If the server fails to start, it keeps its route, as its supervisor goes on trying."""
        try:
            if self._restarts:
                require_unchanged(live.model, self.digest(live.model), live.model_digest)
                self._hold_requests(live)
                servers.start_engine(live, self.history)
                note(f"release {live.run_id} is back at {url_of(live.port, live.access)}")
        finally:
            if servers.is_running(live):
                self._route_to(live)
            else:
                servers.stop_engine(self.name, live.run_id)
                Front(self.name, live.port).close()  # Otherwise its clients would wait for nothing.

    def prune(self) -> None:
        """Remove old traffic. A model is in its run's folder, and `keep_runs` decides when that is removed."""
        front_capture.prune(capture_folder(self.name))

    def captured(self, system: str | None) -> Iterator[Captured] | None:
        live = self.history.live
        return read_captured(capture_folder(self.name), live.run_id, system) if live and self._access.captures else None

    @contextmanager
    def held(self) -> Iterator[None]:
        vars(self).pop("history", None)
        yield

    def status(self) -> Status:
        return read_status(self.name, self.history, self._unaccounted())

    def removal(self) -> Removal | None:
        serving = self.history.in_state("live", "candidate")
        ports = [release.port for release in serving] + [front.port for front in fronts(self.name)]
        ports += [server.port for server in self._unaccounted().values()]
        return Removal(f"stop {self.name} at http://{loopback.ADDRESS}:{ports[0]}") if ports else None

    def remove(self) -> Iterator[str]:
        for front in fronts(self.name):
            front.close()
        for release in self.history.in_state("live", "candidate"):
            self._retire(release, "stopped" if release.state == "live" else "rejected")
            url = url_of(release.port, release.access)
            yield f"Stopped {self.name} at {url}. Its model stays in {release.artifact}."
        for run_id in self._unaccounted():
            servers.stop_engine(self.name, run_id)
            yield f"Stopped the server of run {run_id}."


def _route(release: LocalRelease, server_port: int | None) -> Route:
    adapter = None
    if form := release.unmerged:
        adapter = ServedAdapter(folder=release.adapter_folder, digest=form.adapter_digest, system=form.system)
    model = servers.model_name(release)
    return Route(run_id=release.run_id, server_port=server_port, model=model, adapter=adapter, access=release.access)


@contextmanager
def _restoring(live: LocalRelease) -> Iterator[None]:
    """Turn a failure into a note, as a new release may still take the live one's place."""
    try:
        yield
    except TunegateError as error:
        note(f"release {live.run_id} could not be restored: {error}")

"""The address that clients use. A proxy holds each port, and passes each request on to one release's server."""

import sys
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import httpx
from filelock import BaseFileLock, FileLock

from tunegate.backends.local import supervised
from tunegate.core.errors import StageFailed
from tunegate.core.progress import note
from tunegate.core.records import write_record
from tunegate.core.system import loopback, processes
from tunegate.core.system.home import home, private_folder
from tunegate.store.routes import (
    IN_FLIGHT_PATH,
    OWN_PORT_FILE,
    Access,
    Route,
    read_route,
    route_file,
    route_files,
    routes_at,
)

DRAIN_SECONDS = 600
START_SECONDS = 120
PROGRAM = "tunegate.backends.local.front_server"


def url_of(port: int, access: Access) -> str:
    """Return the address at which a client on this machine reaches the port."""
    address = ip_address(access.host)
    host = ("::1" if address.version == 6 else loopback.ADDRESS) if address.is_unspecified else access.host
    return f"http{'s' * bool(access.certificate)}://{f'[{host}]' if address.version == 6 else host}:{port}"


class RunningProxy(NamedTuple):
    pid: int
    folder: Path
    listener: list[str]
    """It is empty for a proxy that serves one pipeline, on loopback and without keys or names, as in version 0.2."""


def _running() -> dict[int, RunningProxy]:
    found: dict[int, RunningProxy] = {}
    for process, folder, words in supervised.running(home()):
        with suppress(ValueError):
            port, *listener = words[words.index(PROGRAM) + 1 :]
            proxy = RunningProxy(process.pid, folder, listener if port.isdecimal() else [])
            found.setdefault(int(Path(port).stem), proxy)
    return found


def _in_flight(own_url: str) -> dict[str, int]:
    with suppress(httpx.HTTPError, ValueError):
        url = own_url.partition("#")[0] + IN_FLIGHT_PATH
        return dict(httpx.get(url, timeout=30, trust_env=False, verify=False).raise_for_status().json())
    return {}


class Front:
    """One pipeline's place at a port, which other pipelines may share."""

    def __init__(self, name: str, port: int) -> None:
        self.name = name
        self.port = port
        self.folder = home() / "ports" / str(port) / processes.SERVING_FOLDER
        self._route_file = route_file(name, port)

    @property
    def route(self) -> Route | None:
        return read_route(self._route_file)

    @property
    def proxy(self) -> RunningProxy | None:
        return _running().get(self.port)

    @property
    def own_url(self) -> str:
        """Return the address at which tunegate itself asks this pipeline through the proxy. It needs no key."""
        with suppress(OSError, ValueError):
            if (proxy := self.proxy) and proxy.listener:
                return f"http://{loopback.ADDRESS}:{int((self.folder / OWN_PORT_FILE).read_bytes())}#{self.name}"
        return f"http://{loopback.ADDRESS}:{self.port}"

    def _others(self) -> dict[str, Route | None]:
        return {name: route for name, route in routes_at(self.port).items() if name != self.name}

    def require_place(self, access: Access) -> None:
        """Raise unless the pipeline could listen at this port."""
        for name, route in self._others().items():
            if route and route.access.listener != access.listener:
                message = f"The pipeline {name} has this port with another serve.host or serve.tls."
                remedy = f"Use the same settings, or another port. To change them, first run `tunegate down {name}`."
                raise StageFailed.of("serve.port", self.port, message, remedy)
        # While the proxy holds the port, any other shows whether the address is this machine's.
        if not loopback.available_port(0 if self.proxy else self.port, access.host):
            message = f"Port {self.port} is in use, or you may not listen on it at {access.host}."
            remedy = "Stop what listens there, or choose another serve.port or host."
            raise StageFailed.of("serve.port", self.port, message, remedy)

    def _locked(self) -> BaseFileLock:
        return FileLock(private_folder("ports") / f"{self.port}.lock")

    def send_to(self, route: Route, *, renews: bool = False) -> None:
        """Route every request from now on. The proxy is started, or replaced if it cannot serve this route.

        With `renews`, a proxy of version 0.2 is replaced in any case.
        """
        with self._locked():
            self.require_place(route.access)
            proxy = self.proxy
            is_plain = not (renews or route.adapter or route.access != Access() or self._others())
            if proxy and proxy.listener not in (route.access.listener, *[[]] * is_plain):
                self._stop(proxy)
                proxy = None
            if route != self.route:
                write_record(self._route_file, route)
            if not proxy:
                self._start(route.access)
            _in_flight(self.own_url)  # The proxy reads the routes before it answers.

    def _start(self, access: Access) -> None:
        processes.stop_orphans(self.folder)
        (self.folder / OWN_PORT_FILE).unlink(missing_ok=True)
        command = [sys.executable, "-m", PROGRAM, str(self.port), *access.listener]
        env = {"TUNEGATE_HOME": str(home())}
        child = supervised.start(command, self.folder, env, secrets=filter(None, [access.key_variable]))
        deadline = time.monotonic() + START_SECONDS
        while not (self.folder / OWN_PORT_FILE).exists():
            if child.poll() is not None or supervised.last_death(self.folder) or time.monotonic() > deadline:
                processes.stop(child.pid)
                log = self.folder / supervised.LOG_FILE
                message = f"The proxy did not start: {processes.last_line(log)}"
                raise StageFailed.of("serve.start", self.port, message, f"Its whole output is in {log}.")
            time.sleep(0.05)

    @staticmethod
    def _stop(proxy: RunningProxy) -> None:
        processes.stop(proxy.pid, grace_seconds=2)

    def drain(self, run_id: str, server_port: int | None) -> None:
        """Wait until a release that gets no more requests has finished those that it has."""
        address = self.own_url  # Finding it scans all processes, which is too slow for each poll.

        def count() -> int:
            counts = _in_flight(address)
            return counts.get(run_id) or counts.get(str(server_port), 0)

        deadline = time.monotonic() + DRAIN_SECONDS
        if waiting := count():
            note(f"letting {waiting} {'request' if waiting == 1 else 'requests'} in flight finish")
            while count() and time.monotonic() < deadline:
                time.sleep(processes.POLL_SECONDS)

    def close(self) -> None:
        """Give up the place. The proxy stops with its last pipeline."""
        with self._locked():
            self._route_file.unlink(missing_ok=True)
            if self._others():
                _in_flight(self.own_url)
            elif proxy := self.proxy:
                self._stop(proxy)


def fronts(name: str) -> list[Front]:
    """List a pipeline's fronts, running or not. It has two only while a release moves to another serve.port."""
    return [Front(name, int(path.stem)) for path in route_files(name) if path.stem.isdecimal()]

"""Starts and stops a release's server on loopback, under a supervisor that outlives the run.

Adapters of one base and one plan share a server, which runs for as long as a release has its mark there.
"""

import re
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
from filelock import BaseFileLock, FileLock

from tunegate.backends.local import supervised
from tunegate.backends.local.serving_engines import TRANSFORMERS_SERVER, VLLM_KEY_VARIABLE, local_engine
from tunegate.backends.release import require_unchanged
from tunegate.core.errors import Finding, Report, StageFailed
from tunegate.core.privacy import mask
from tunegate.core.progress import note
from tunegate.core.records import link_folder, write_text
from tunegate.core.system import loopback, processes
from tunegate.core.system.home import home, private_folder
from tunegate.engines.client.completions import with_model
from tunegate.engines.logs.signatures import diagnose
from tunegate.model.storage.digest import folder_digest
from tunegate.store.local_releases import SHARED_SERVERS, LocalRelease, Releases, RunningServer
from tunegate.store.runs import pipeline_folder

START_TIMEOUT_SECONDS = 1800  # vLLM compiles a large model for many minutes.
LOAD_TIMEOUT_SECONDS = 600
PATIENCE_SECONDS = 15
USERS_FOLDER = "users"
# Every model takes this request, with a chat template or without, and one token costs no time.
ONE_TOKEN = {"prompt": "Hello", "max_tokens": 1, "temperature": 0}


def model_name(release: LocalRelease) -> str:
    """Return the name by which the release's own server knows it. No two adapters ever get the same."""
    if release.unmerged:
        return f"{release.pipeline}@{release.run_id}"
    return local_engine(release.plan.backend).model_name(release)


def server_url(release: LocalRelease) -> str:
    """Return the address of the release's own server, which clients do not use, or theirs until it has started."""
    return f"http://{loopback.ADDRESS}:{release.server_port or release.port}"


def address(release: LocalRelease) -> str:
    return f"{server_url(release)}#{model_name(release)}"


def _servers_under(folder: Path) -> dict[Path, RunningServer]:
    found: dict[Path, RunningServer] = {}
    for process, place, words in supervised.running(folder):
        ports = re.findall(r" --port[= ](\d+)", " ".join(words))
        if ports and place.name == processes.SERVING_FOLDER:
            python = None if TRANSFORMERS_SERVER in words else Path(words[0])
            found.setdefault(place.resolve(), RunningServer(process.pid, int(ports[-1]), python, words))
    return found


def server_of(release: LocalRelease) -> RunningServer | None:
    """Return the server that runs, or that its supervisor is starting again."""
    if release.unmerged and not _mark(release).exists():
        return None
    return next(iter(_servers_under(release.server_folder).values()), None)


def is_running(release: LocalRelease) -> bool:
    return server_of(release) is not None


def running_servers(name: str) -> dict[str, RunningServer]:
    """Find a pipeline's running servers without any record of them, by the id of the run that each serves."""
    found = {place.parent.name: server for place, server in _servers_under(pipeline_folder(name) / "runs").items()}
    if marks := _marks_of(name):
        shared = _servers_under(home() / SHARED_SERVERS)
        places = {mark.name.partition("@")[2]: mark.parents[1].resolve() for mark in marks}
        found |= {run_id: shared[place] for run_id, place in places.items() if place in shared}
    return found


def _mark(release: LocalRelease) -> Path:
    return release.server_folder / USERS_FOLDER / model_name(release)


def _marks_of(name: str, run_id: str = "*") -> list[Path]:
    return list((home() / SHARED_SERVERS).glob(f"*/{processes.SERVING_FOLDER}/{USERS_FOLDER}/{name}@{run_id}"))


def _locked(server_folder: Path) -> BaseFileLock:
    return FileLock(private_folder(SHARED_SERVERS) / f"{server_folder.parent.name}.lock")


def adopt(release: LocalRelease, server: RunningServer) -> None:
    release.pid = server.pid
    release.server_port = server.port


def start_engine(release: LocalRelease, releases: Releases) -> None:
    """Start the server and wait for it. An adapter is loaded into its base's server, which may be running already."""
    if not release.unmerged:
        _start_server(release, releases, release.artifact_digest)
        return
    adapter = release.adapter_folder
    require_unchanged(str(adapter), folder_digest(adapter), release.unmerged.adapter_digest)
    write_text(release.log, f"The server of this adapter writes to {release.server_folder / supervised.LOG_FILE}.\n")
    with _locked(release.server_folder):
        write_text(_mark(release), "")
        if server := server_of(release):
            adopt(release, server)
            releases.save()
            _wait_for(release, None)
        else:
            base = release.base_folder
            require_unchanged(str(base), folder_digest(base), release.unmerged.base_digest)
            shutil.rmtree(release.loaded_folder, ignore_errors=True)
            link_folder(base, release.loaded_folder)  # The server outlives the run that started it.
            _start_server(release, releases, release.unmerged.base_digest)
    _load_adapter(release)


def _start_server(release: LocalRelease, releases: Releases, digest: str) -> None:
    processes.stop_orphans(release.server_folder)  # A server that was killed can leave workers, which hold the GPUs.
    last_port = release.server_folder / "port"  # The routes of other pipelines may still lead there.
    preferred = None
    with suppress(OSError, ValueError):
        preferred = int(last_port.read_bytes())
    with loopback.reserved_port(preferred) as port:
        write_text(last_port, str(port))
        command, env = local_engine(release.plan.backend).command(release, port)
        child = supervised.start(
            command,
            release.server_folder,
            {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", **env},
            model=(release.loaded_folder, digest),
            secrets=[VLLM_KEY_VARIABLE, *filter(None, [release.access.key_variable])],
        )
        release.pid = child.pid
        release.server_port = port
        releases.save()
        _wait_for(release, child)


def _wait_for(release: LocalRelease, supervisor: "subprocess.Popen[bytes] | None") -> None:
    """Wait until the server answers. Raise if it dies first, though its supervisor would try again."""
    folder = release.server_folder
    log = folder / supervised.LOG_FILE
    url = f"{server_url(release)}/health"
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    earlier = death.number if not supervisor and (death := supervised.last_death(folder)) else 0
    while not loopback.is_answering(url):
        causes = []
        if (death := supervised.last_death(folder)) and death.number > earlier:
            message = f"The server ended while starting ({death.ending}): {processes.last_line_in(death.output)}"
            causes = _causes(death, log)
        elif supervisor and supervisor.poll() is not None:
            message = f"The server's supervisor ended: {processes.last_line(log)}"
        elif time.monotonic() > deadline:
            message = f"The server did not answer within {START_TIMEOUT_SECONDS} seconds."
        else:
            time.sleep(processes.POLL_SECONDS)
            continue
        failure = Finding(rule="serve.start", subject=url, message=message, remedy=f"Its whole output is in {log}.")
        raise StageFailed(Report(findings=[*causes, failure]))


def _causes(death: supervised.Death, log: Path) -> list[Finding]:
    return [cause for cause in diagnose(death.output, str(log)) if cause.severity != "info"]


def restarts(folder: Path) -> tuple[int, str | None]:
    """Return how often the process of this folder has died, and why it last did."""
    if not (death := supervised.last_death(folder)):
        return 0, None
    if "SIGKILL" in death.ending:
        return death.number, f"{death.ending}, as for a lack of memory"
    causes = _causes(death, folder / supervised.LOG_FILE)
    cause = causes[0].message if causes else processes.last_line_in(death.output)
    return death.number, mask(f"{death.ending}: {cause}")


def _post(url: str, body: dict[str, object], seconds: float) -> httpx.Response:
    return httpx.post(url, json=body, timeout=seconds, trust_env=False, verify=False)


def _load_adapter(release: LocalRelease) -> None:
    body: dict[str, object] = {"lora_name": model_name(release), "lora_path": str(release.adapter_folder)}
    try:
        reply = _post(f"{server_url(release)}/v1/load_lora_adapter", body, LOAD_TIMEOUT_SECONDS)
        said = "" if reply.is_success or "already been loaded" in reply.text else reply.text
    except httpx.TransportError as error:
        said = repr(error)
    if said:
        remedy = f"Remove serve.adapter to serve it merged. The server's output is in {release.server_folder}."
        raise StageFailed.of("serve.start", release.adapter_folder, f"vLLM did not load it: {mask(said)[:300]}", remedy)


def answer_seconds(address: str) -> float | None:
    """Return how long one token takes, or None if it does not come within PATIENCE_SECONDS."""
    url, body = with_model(address, ONE_TOKEN)
    try:
        reply = _post(f"{url}/v1/completions", body, PATIENCE_SECONDS)
    except httpx.TransportError:
        return None
    return round(reply.elapsed.total_seconds(), 3) if reply.is_success else None


def stop_engine(name: str, run_id: str) -> None:
    """Stop a run's own server, or take its adapter off a shared one, which stops with its last adapter."""
    _stop_server(pipeline_folder(name) / "runs" / run_id / processes.SERVING_FOLDER)
    for mark in _marks_of(name, run_id):
        folder = mark.parents[1]
        with _locked(folder):
            mark.unlink(missing_ok=True)
            if not any(mark.parent.iterdir()):
                _stop_server(folder)
                shutil.rmtree(folder.with_name("model"), ignore_errors=True)  # Its log stays.
                continue
            for server in _servers_under(folder).values():
                try:
                    url = f"http://{loopback.ADDRESS}:{server.port}/v1/unload_lora_adapter"
                    _post(url, {"lora_name": mark.name}, PATIENCE_SECONDS)
                except httpx.TransportError:
                    note("the shared server does not answer, and forgets the adapter when it starts again")


def _stop_server(folder: Path) -> None:
    for server in _servers_under(folder).values():
        processes.stop(server.pid)  # The supervisor goes first, or it would start the server again.
    processes.stop_orphans(folder)

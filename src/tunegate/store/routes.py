"""What a port's proxy knows of each pipeline: the release that gets its requests, and who may send them."""

import hashlib
import hmac
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel

from tunegate.core.errors import StageFailed
from tunegate.core.records import read_record
from tunegate.core.system.home import home
from tunegate.core.system.processes import SERVING_FOLDER

IN_FLIGHT_PATH = "/tunegate/in-flight"
OWN_PORT_FILE = "own-port"
CAPTURE_BYTES = 1 << 30
CAPTURE_DAYS = 30
File = TypeVar("File")


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


class Access(BaseModel, frozen=True):
    host: str = "127.0.0.1"
    certificate: Path | None = None
    private_key: Path | None = None
    key_variable: str | None = None
    """With one, a request needs a key that has one of the digests."""
    key_digests: tuple[str, ...] = ()
    earlier_digests: tuple[tuple[str, ...], ...] = ()
    """Each set of keys that the endpoint has had before."""
    captures: bool = False

    def after(self, earlier: "Access") -> "Access":
        """Take over from earlier settings. Keys that were replaced come from a stale environment, and are ignored."""
        if self.key_digests in earlier.earlier_digests and earlier.key_digests:
            return self.model_copy(update=earlier.model_dump(include={"key_digests", "earlier_digests"}))
        replaced = [earlier.key_digests] if earlier.key_digests not in ((), self.key_digests) else []
        return self.model_copy(update={"earlier_digests": (*earlier.earlier_digests, *replaced)})

    @property
    def listener(self) -> list[str]:
        """Return the settings that the pipelines of one port must agree on."""
        return [self.host, *(map(str, (self.certificate, self.private_key)) if self.certificate else ())]

    def opens_to(self, digest: str) -> bool:
        return sum(hmac.compare_digest(digest, own) for own in self.key_digests) > 0


class ServedAdapter(BaseModel, frozen=True):
    folder: Path
    digest: str
    system: str | None = None
    """Its `data.system`, which the template of a shared base cannot supply."""


class Route(BaseModel, frozen=True):
    format: Literal[1] = 1
    run_id: str
    server_port: int | None
    """Without one, requests wait, because the release's server is starting."""
    model: str | None = None
    """The name by which that server knows the release."""
    adapter: ServedAdapter | None = None
    access: Access = Access()


def route_file(name: str, port: int | str) -> Path:
    return home() / "pipelines" / name / SERVING_FOLDER / f"{port}.json"


def capture_folder(name: str) -> Path:
    return home() / "pipelines" / name / "capture"


def expired_captures(newest_first: Iterable[tuple[File, float, int]]) -> Iterator[File]:
    """Take files with their times and sizes. Yield those that are too old, and the oldest that pass the bound."""
    total = 0
    for file, seconds, size_bytes in newest_first:
        total += size_bytes
        if total > CAPTURE_BYTES or seconds < time.time() - CAPTURE_DAYS * 86400:
            yield file


def read_route(path: Path) -> Route | None:
    with suppress(StageFailed, OSError):
        return read_record(path, Route)
    return None


def route_files(name: str = "*", port: int | str = "[0-9]*") -> list[Path]:
    return sorted(home().glob(str(route_file(name, port).relative_to(home()))))


def routes_at(port: int) -> dict[str, Route | None]:
    """Map each pipeline of a port to its route, or to None if that is damaged."""
    return {path.parents[1].name: read_route(path) for path in route_files(port=port)}

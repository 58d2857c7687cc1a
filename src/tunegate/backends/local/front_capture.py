"""Writes the proxy's captured rows, in a thread of its own, so that no request waits for the disk or fails with it."""

import json
import os
import queue
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunegate.store.routes import capture_folder, expired_captures, route_files

CAPTURED_PATHS = ("/v1/chat/completions", "/v1/completions")
MOST_ANSWER_BYTES = 8 << 20
MOST_WAITING = 1000
FILE_BYTES = 32 << 20
PRUNE_SECONDS = 3600


def prune(folder: Path) -> None:
    files = []
    for path in sorted(folder.glob("*.jsonl"), reverse=True):
        with suppress(OSError):
            found = path.stat()
            files.append((path, found.st_mtime, found.st_size))
    for path in expired_captures(files):
        with suppress(OSError):
            path.unlink()


def append(folder: Path, line: bytes) -> None:
    """Add to the day's last file. A line that does not fit the disk is taken back, so that the file stays readable."""
    folder.mkdir(mode=0o700, exist_ok=True)
    day = time.strftime("%Y-%m-%d", time.gmtime())
    path = max(folder.glob(f"{day}-*.jsonl"), default=None)
    if not path or path.stat().st_size > FILE_BYTES:
        prune(folder)
        path = folder / f"{day}-{time.time_ns()}.jsonl"
    with open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        size = file.tell()
        try:
            is_whole = file.write(line) == len(line)
        except OSError:
            is_whole = False
        if not is_whole:
            file.truncate(size)
    if not is_whole and not size:
        path.unlink()


class CaptureWriter:
    def __init__(self, port: int) -> None:
        self._port = port
        self._waiting: queue.Queue[tuple[str, str, dict[str, Any], bytes]] = queue.Queue(MOST_WAITING)
        threading.Thread(target=self._work, daemon=True).start()

    def add(self, name: str, release: str, request: dict[str, Any], answer: bytes) -> None:
        with suppress(queue.Full):
            if len(answer) <= MOST_ANSWER_BYTES:
                self._waiting.put_nowait((name, release, request, answer))

    def _work(self) -> None:
        while True:
            try:
                self._write(*self._waiting.get(timeout=PRUNE_SECONDS))
            except queue.Empty:
                for route in route_files(port=self._port):
                    prune(capture_folder(route.parents[1].name))
            except OSError:
                continue

    @staticmethod
    def _write(name: str, release: str, request: dict[str, Any], answer: bytes) -> None:
        from tunegate.stages.data.read.captured import captured_record  # Most proxies never need this slow import.

        if record := captured_record(request, answer, release):
            append(capture_folder(name), f"{json.dumps(record)}\n".encode())

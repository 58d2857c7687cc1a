"""Removes the cached models and engines that have not been used for a month."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from tunegate.core.home import home

KEPT_DAYS = 30
# Each of these patterns matches things that are made again when they are needed.
CACHED = ("cache/[0-9a-f]*", "cache/options/*", "cache/grades/*", "engines/vllm-*")


def mark_used(path: Path) -> Path:
    with suppress(OSError):
        os.utime(path)
    return path


def prune_caches() -> int:
    """Remove what is stale, and return how many things that was."""
    oldest, removed = time.time() - KEPT_DAYS * 86400, 0
    for path in [path for pattern in CACHED for path in home().glob(pattern)]:
        with suppress(OSError):  # Another pipeline may be pruning too.
            if path.stat().st_mtime < oldest and path.suffix != ".lock":
                # A folder is renamed first, so that a half removed one is never taken for whole.
                if path.is_dir():
                    shutil.rmtree(path.rename(path.with_name(f"{path.name}.stale")))
                else:
                    path.unlink()
                removed += 1
    return removed

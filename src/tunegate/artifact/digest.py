"""One digest for a model folder. The hash is a fast one: it notices accidents, and is no defence against a forger."""

import hashlib
import json
from pathlib import Path
from typing import Any, cast

import xxhash


def folder_digest(folder: Path) -> str:
    digests = {}
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as stream:
                digest = hashlib.file_digest(stream, cast(Any, xxhash.xxh3_128))
            digests[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return "xxh3-128:" + xxhash.xxh3_128_hexdigest(json.dumps(digests, sort_keys=True).encode())

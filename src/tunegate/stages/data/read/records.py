"""The records that the reader of every file format yields, and helpers for reading text files."""

import gzip
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

MAX_LINE_CHARACTERS = 16 << 20


class NumberText(str):
    """A number kept as the text that was written, because the answer 1.10 is not the answer 1.1."""


@dataclass(frozen=True)
class Unusable:
    """A placeholder for a record or a value that cannot be read. Such a value is an error only if it is used."""

    cause: str


class Record(NamedTuple):
    place: str
    """Where the record is in its file, such as "line 3". An empty string stands for the whole file."""
    values: Any


class Skipped(NamedTuple):
    """A part of a file that is not a row, such as a title or an unused column. It is reported to the user."""

    what: str


Records = Iterator[Record | Skipped]


def open_text(path: Path) -> TextIO:
    """Open a text file that may be gzipped, detecting its encoding.

    Invalid bytes become lone surrogates, so that only the rows that contain them are refused.
    """
    with path.open("rb") as raw:
        is_compressed = raw.read(2) == b"\x1f\x8b"
    stream = io.BufferedReader(gzip.open(path) if is_compressed else io.FileIO(path))  # noqa: SIM115
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "surrogateescape")


def lines_of(stream: TextIO) -> Iterator[str]:
    """Yield each line of the stream, and raise ValueError at a line that is too long."""
    while line := stream.readline(MAX_LINE_CHARACTERS):
        if len(line) == MAX_LINE_CHARACTERS:
            raise ValueError(f"it is longer than {MAX_LINE_CHARACTERS:,} characters")
        yield line.removeprefix("\ufeff")  # Concatenated files keep the byte-order mark of each part.

"""Finds the files that a data setting names, and brings them to this disk."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from huggingface_hub import HfApi, hf_hub_download

from tunegate.config.pipeline import Data
from tunegate.config.validators import HUB_DATASETS
from tunegate.core.errors import StageFailed
from tunegate.core.s3 import bucket_and_key
from tunegate.model.storage import hub
from tunegate.model.storage.digest import file_digest
from tunegate.model.storage.s3_files import connect, explained

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
MAX_FILES = 100_000
TRAIN_NAME = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval|held.?out)(?![a-z])", re.IGNORECASE)
WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")
SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?")
PLAIN_WORDS = ("data", "dataset", "set", "split", "rows", "examples", "samples", "part", "shard", "v", "final")
DOUBT_REMEDY = "Rename it: to test, or to a name without test, val, dev or eval. Or name it as data.held_out"
DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


class Source(NamedTuple):
    """A file, a folder, a place on S3 or a dataset on the Hub, and the split that is wanted of it."""

    address: str
    held_out: bool = False
    other: str | None = None
    """The address of the other split, whose files are left out if they lie inside this one."""
    revision: str | None = None


class DataFile(NamedTuple):
    label: str
    fetch: Callable[[], Path]
    version: Callable[[], str]
    """A function that returns a digest, ETag or commit, which changes whenever the content does."""


class Listing(NamedTuple):
    files: list[DataFile]
    left_out: list[str]
    commit: str | None = None


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _split_part(name: str) -> str:
    """Return the first part of a path that has a split's word, or an empty string."""
    parts = WORD_BREAK.sub(" ", name).split("/")
    return next((part for part in parts if TRAIN_NAME.search(part) or HELD_OUT_NAME.search(part)), "")


def _is_held_out(name: str) -> bool:
    part = _split_part(name)
    return bool(part) and not TRAIN_NAME.search(part)


def _topic(name: str) -> list[str]:
    """Return the words of a name that say more than which split and shard it is."""
    part = _split_part(name) or WORD_BREAK.sub(" ", name.rpartition("/")[2])
    stem = SHARD.sub("", part.lower().removesuffix(".gz").removesuffix(suffix_of(part) * (suffix_of(part) in SUFFIXES)))
    words = re.findall(r"[^\W\d_]+", HELD_OUT_NAME.sub(" ", TRAIN_NAME.sub(" ", stem)))
    return [word for word in words if word not in PLAIN_WORDS]


def of_split(names: Iterable[str], *, held_out: bool) -> list[str]:
    """Return the names that belong to the wanted split, or all of them if none does.

    A name such as blood-test may be a topic's. It is a split's only beside a twin, such as blood-train or blood.
    So is test-small, beside train. Otherwise this raises ValueError.
    """
    names = list(names)
    training = [name for name in names if not _is_held_out(name)]
    testing = list(filter(_is_held_out, names))
    if not training or not testing:
        return names
    topics = {tuple(_topic(name)) for name in training}
    are_splits = all(map(_split_part, training))

    def is_clear(name: str) -> bool:
        is_variant = are_splits and HELD_OUT_NAME.match(_split_part(name))
        return bool(is_variant or not _topic(name) or tuple(_topic(name)) in topics)

    if doubtful := next((name for name in testing if not is_clear(name)), None):
        raise ValueError(f"the name {doubtful} leaves open whether its rows are a test split or a topic")
    return testing if held_out else training


def _chosen(source: Source, names: Iterable[str]) -> tuple[list[str], list[str]]:
    # Excel keeps a ~$ file beside an open workbook.
    shown = sorted(name for name in names if not any(part.startswith((".", "~$", "__")) for part in name.split("/")))
    data = [name for name in shown if suffix_of(name) in SUFFIXES and Path(name).name not in DESCRIPTIONS]
    if not 0 < len(data) <= MAX_FILES:
        message = (
            f"It holds {len(data):,} files of the kinds {', '.join(SUFFIXES)}, and from 1 to {MAX_FILES:,} are read."
        )
        raise StageFailed.of("data.readable", source.address, message, "Name a file, or a folder of such files.")
    try:
        chosen = of_split(data, held_out=source.held_out)
    except ValueError as error:
        raise StageFailed.of("data.readable", source.address, f"In it, {error}.", f"{DOUBT_REMEDY}.") from None
    return chosen, sorted(set(shown) - set(chosen))


def _local(path: str) -> DataFile:
    return DataFile(path, Path(path).absolute, lambda: file_digest(Path(path)))


def _on_disk(source: Source) -> Listing:
    root = Path(source.address)
    if not root.is_dir():
        return Listing([_local(source.address)], [])
    paths = (path for path in root.rglob("*") if path.is_file() and not _is_of_other(str(path), source))
    chosen, left_out = _chosen(source, (path.relative_to(root).as_posix() for path in paths))
    return Listing([_local(str(root / name)) for name in chosen], left_out)


def _is_of_other(label: str, source: Source) -> bool:
    inner = (source.other or "").rstrip("/")
    return inner.startswith(source.address.rstrip("/") + "/") and f"{label}/".startswith(f"{inner}/")


def _on_s3(source: Source, scratch: Path) -> Listing:
    s3 = connect(source.address)
    key = bucket_and_key(source.address)[1]

    def stored(uri: str, etag: str | None = None) -> DataFile:
        storage = replace(s3, explained=lambda _operation: explained(uri))

        def fetch() -> Path:
            storage.call("download_file", uri, Filename=str(scratch / "download"))
            return scratch / "download"

        return DataFile(uri, fetch, lambda: etag or str(storage.call("head_object", uri)["ETag"]))

    prefix = source.address.rstrip("/") + "/"
    # Reading one object needs no permission to list. A folder named like a file, as Spark writes, ends in a slash.
    is_object = suffix_of(key) in SUFFIXES and not key.endswith("/")
    objects = {} if is_object else s3.objects(prefix)
    if key and not objects:
        return Listing([stored(source.address)], [])
    names = (name for name in objects if name and name[-1] != "/" and not _is_of_other(prefix + name, source))
    chosen, left_out = _chosen(source, names)
    return Listing([stored(prefix + name, objects[name]["ETag"]) for name in chosen], left_out)


def _on_hub(source: Source) -> Listing:
    owner, name, *inner = source.address.removeprefix(HUB_DATASETS).split("/")
    repository = f"{owner}/{name}"
    path = "/".join(inner)
    with hub.explained(repository, "dataset"):
        info = HfApi().dataset_info(repository, revision=source.revision)

    def stored(file: str) -> DataFile:
        def fetch() -> Path:
            with hub.explained(repository, "dataset"):
                return Path(hf_hub_download(repository, file, repo_type="dataset", revision=info.sha))

        return DataFile(f"{repository}/{file}", fetch, lambda: str(info.sha))

    listed = (file.rfilename for file in info.siblings or [])
    names = [file for file in listed if not path or f"{file}/".startswith(f"{path}/")]
    chosen, left_out = _chosen(source, names)
    if len(subsets := sorted({file.rpartition("/")[0] for file in chosen})) > 1:
        remedy = f"Name one, as in {HUB_DATASETS}{repository}/{subsets[-1]}."
        message = f"It has several subsets: {', '.join(subsets[:20])}."
        raise StageFailed.of("data.readable", source.address, message, remedy)
    return Listing(list(map(stored, chosen)), [file for file in left_out if suffix_of(file) in SUFFIXES], info.sha)


@contextmanager
def find_files(source: Source) -> Iterator[Listing]:
    """List the source's files. A fetched file lasts until the next one is fetched, or the block ends."""
    if source.address.startswith("s3://"):
        with TemporaryDirectory() as scratch:
            yield _on_s3(source, Path(scratch))
    else:
        yield _on_hub(source) if source.address.startswith(HUB_DATASETS) else _on_disk(source)


def sources_of(data: Data) -> list[Source]:
    """Return `data.train` and then `data.held_out`, as far as they are set."""
    sources = [Source(data.train, other=data.held_out, revision=data.revision)] if data.train else []
    if data.held_out:
        is_same_dataset = data.held_out.split("/")[:5] == (data.train or data.held_out).split("/")[:5]
        sources.append(Source(data.held_out, True, data.train, data.revision if is_same_dataset else None))
    return sources


def file_versions(*sources: Source) -> list[tuple[str, str]]:
    """Return each data file's name and version, without downloading or parsing it."""
    versions = []
    for source in sources:
        with find_files(source) as listing:
            versions += [(file.label, file.version()) for file in listing.files]
    return versions

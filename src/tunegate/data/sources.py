"""Finds the files that a data setting names, and brings them to this disk."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download

from tunegate.artifact import hub, s3
from tunegate.config.values import HUB_DATASETS
from tunegate.core.errors import StageFailed

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
MAX_FILES = 100_000
TRAIN_NAME = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval|held.?out)(?![a-z])", re.IGNORECASE)
DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass(frozen=True)
class DataFile:
    label: str
    fetch: Callable[[], Path]


@dataclass(frozen=True)
class DataSource:
    files: list[DataFile]
    left_out: list[str]
    commit: str | None = None


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _is_held_out(name: str) -> bool:
    """The first part of its path that names a side decides."""
    for part in re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).split("/"):
        if TRAIN_NAME.search(part) or HELD_OUT_NAME.search(part):
            return not TRAIN_NAME.search(part)
    return False


def of_split(names: Iterable[str], *, held_out: bool) -> list[str]:
    """Where only some are named for testing, those of the wanted side."""
    names = list(names)
    return [name for name in names if _is_held_out(name) == held_out] or names


def _chosen(label: str, names: Iterable[str], *, held_out: bool) -> tuple[list[str], list[str]]:
    # Excel keeps a ~$ file beside an open workbook.
    shown = sorted(name for name in names if not any(part.startswith((".", "~$", "__")) for part in name.split("/")))
    data = [name for name in shown if suffix_of(name) in SUFFIXES and Path(name).name not in DESCRIPTIONS]
    if not 0 < len(data) <= MAX_FILES:
        message = (
            f"It holds {len(data):,} files of the kinds {', '.join(SUFFIXES)}, and from 1 to {MAX_FILES:,} are read."
        )
        raise StageFailed.of("data.readable", label, message, "Name a file, or a folder of such files.")
    chosen = of_split(data, held_out=held_out)
    return chosen, sorted(set(shown) - set(chosen))


def _on_disk(source: str, other: str | None, *, held_out: bool) -> DataSource:
    root = Path(source)
    if not root.is_dir():
        return DataSource([DataFile(source, lambda: root)], [])
    paths = (path for path in root.rglob("*") if path.is_file() and not _is_within(str(path), source, other))
    chosen, left_out = _chosen(source, (path.relative_to(root).as_posix() for path in paths), held_out=held_out)
    return DataSource([DataFile(str(root / name), (root / name).absolute) for name in chosen], left_out)


def _is_within(label: str, source: str, other: str | None) -> bool:
    """Whether a file belongs to the other split's source, where that lies inside this one."""
    inner = (other or "").rstrip("/")
    return inner.startswith(source.rstrip("/") + "/") and f"{label}/".startswith(f"{inner}/")


def _on_s3(source: str, other: str | None, scratch: Path, *, held_out: bool) -> DataSource:
    bucket, key = s3.bucket_and_key(source)
    client = s3.connect(source)

    def stored(key: str) -> DataFile:
        def fetch() -> Path:
            with s3.explained(f"s3://{bucket}/{key}"):
                client.download_file(bucket, key, str(scratch / "download"))
            return scratch / "download"

        return DataFile(f"s3://{bucket}/{key}", fetch)

    prefix = key and key.rstrip("/") + "/"
    with s3.explained(source):
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        # One object needs no right to list. Spark names a folder data.parquet, and users end that in a slash.
        is_object = suffix_of(key) in SUFFIXES and not key.endswith("/")
        keys = [] if is_object else [item["Key"] for page in pages for item in page.get("Contents", [])]
    if key and not keys:
        return DataSource([stored(key)], [])
    names = (k[len(prefix) :] for k in keys if k[-1] != "/" and not _is_within(f"s3://{bucket}/{k}", source, other))
    chosen, left_out = _chosen(source, names, held_out=held_out)
    return DataSource([stored(prefix + name) for name in chosen], left_out)


def _on_hub(source: str, revision: str | None, *, held_out: bool) -> DataSource:
    owner, name, *inner = source.removeprefix(HUB_DATASETS).split("/")
    repository, path = f"{owner}/{name}", "/".join(inner)
    with hub.explained(repository, "dataset"):
        info = HfApi().dataset_info(repository, revision=revision)

    def stored(file: str) -> DataFile:
        def fetch() -> Path:
            with hub.explained(repository, "dataset"):
                return Path(hf_hub_download(repository, file, repo_type="dataset", revision=info.sha))

        return DataFile(f"{repository}/{file}", fetch)

    listed = (file.rfilename for file in info.siblings or [])
    names = [file for file in listed if not path or f"{file}/".startswith(f"{path}/")]
    chosen, left_out = _chosen(source, names, held_out=held_out)
    if len(subsets := sorted({file.rpartition("/")[0] for file in chosen})) > 1:
        remedy = f"Name one, as in {HUB_DATASETS}{repository}/{subsets[-1]}."
        raise StageFailed.of("data.readable", source, f"It has several subsets: {', '.join(subsets[:20])}.", remedy)
    return DataSource(list(map(stored, chosen)), [file for file in left_out if suffix_of(file) in SUFFIXES], info.sha)


def find_files(source: str, other: str | None, revision: str | None, scratch: Path, *, held_out: bool) -> DataSource:
    """`other` is the source of the other split. A fetched file lasts until the next is fetched."""
    if source.startswith(HUB_DATASETS):
        return _on_hub(source, revision, held_out=held_out)
    if source.startswith("s3://"):
        return _on_s3(source, other, scratch, held_out=held_out)
    return _on_disk(source, other, held_out=held_out)

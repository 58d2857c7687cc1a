"""Reads, encodes and splits the pipeline's data, a batch at a time."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tunegate.config.pipeline import Data
from tunegate.core.errors import StageFailed, TransientFailure
from tunegate.data.doubling import Doubling
from tunegate.data.encode import EncodedRow, Example, encode_rows, ending_token, special_tokens
from tunegate.data.examples import HELD_OUT_FILE, TRAIN_FILE, writing
from tunegate.data.measurements import DataRow, DoubledToken, Unreadable
from tunegate.data.reading import read_rows
from tunegate.data.records import Skipped
from tunegate.data.rows import Row
from tunegate.data.sources import find_files
from tunegate.data.split import Split, draw

MAX_UNREADABLE_ROWS = 1000
BATCH_ROWS, BATCH_CHARACTERS = 1000, 1 << 20


@dataclass(frozen=True)
class Encoding:
    tokenizer: Any
    max_length: int | None
    stop_token_ids: Sequence[int]
    model_positions: int | None = None


@dataclass
class PreparedData:
    encoding: Encoding
    train: Split
    held_out: Split
    stop_token_ids: list[int]
    """The model's own, and the template's end of turn if answers end in none of them."""
    ending_token_ids: set[int] = field(default_factory=set)
    rows: list[DataRow] = field(default_factory=list)
    unreadable: list[Unreadable] = field(default_factory=list)
    disordered: list[Unreadable] = field(default_factory=list)
    doubled: list[DoubledToken] = field(default_factory=list)
    forms: Counter[str] = field(default_factory=Counter)
    without_template: Counter[str] = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)
    commits: dict[str, str] = field(default_factory=dict)
    """Of each source on the Hub."""
    source_rows: int = 0
    """Read from `data.train`, before any are held out."""
    source_trained_tokens: int = 0

    @property
    def digest(self) -> str:
        """Of the rows and their sides. The files' names, format and other columns are not in it."""
        sides = (hashlib.sha256(split.contents).digest() for split in (self.train, self.held_out))
        return f"sha256:{hashlib.sha256(b''.join(sides)).hexdigest()}"


def prepare_data(data: Data, encoding: Encoding, sampled_rows: int, folder: Path | None = None) -> PreparedData:
    """With a folder, the examples are written there."""
    limit = 0 if data.held_out else data.held_out_fraction * 2**64
    prepared = _Pass(data, encoding, sampled_rows).run(folder, lambda prompt: prompt < limit)
    if not data.held_out and not (prepared.train and prepared.held_out):
        # Data so small that one side would be empty holds out the prompt with the lowest hash.
        prompts = {*prepared.train.prompts, *prepared.held_out.prompts}
        lowest = min(prompts) if len(prompts) > 1 else None
        if prepared.held_out or lowest is not None:
            return _Pass(data, encoding, sampled_rows).run(folder, lambda prompt: prompt == lowest)
    return prepared


class _Pass:
    def __init__(self, data: Data, encoding: Encoding, sampled_rows: int) -> None:
        self._data, self._encoding = data, encoding
        self._found = PreparedData(encoding, Split(), Split(sampled_rows), list(dict.fromkeys(encoding.stop_token_ids)))
        self._doubling, self._special = Doubling(encoding.tokenizer), special_tokens(encoding.tokenizer)

    def run(self, folder: Path | None, is_held_out: Callable[[int], bool]) -> PreparedData:
        found = self._found
        with writing(folder, TRAIN_FILE) as write_train, writing(folder, HELD_OUT_FILE) as write_held_out:
            for is_own_file in (False, True)[: 1 + bool(self._data.held_out)]:
                for batch in self._batches(held_out=is_own_file):
                    sides: tuple[list[Example], list[Example]] = ([], [])
                    for encoded in self._encoded(batch):
                        side = is_own_file | is_held_out(prompt := draw(encoded.row.prompt_key))
                        (found.train, found.held_out)[side].add(encoded, prompt)
                        sides[side].extend(encoded.examples)
                        self._measure(encoded)
                        found.source_trained_tokens += 0 if is_own_file else encoded.answer_tokens
                    found.source_rows += 0 if is_own_file else len(batch)
                    write_train(sides[0])
                    write_held_out(sides[1])
        return found

    def _rows(self, *, held_out: bool) -> Iterator[Row]:
        data, found = self._data, self._found
        source = str(data.held_out) if held_out else data.train
        mapped = tuple(data.columns.model_dump(exclude_none=True).items())
        try:
            with TemporaryDirectory() as scratch:
                listing = find_files(data, Path(scratch), held_out=held_out)
                found.skipped += [f"{source.rstrip('/')}/{name}" for name in listing.left_out]
                found.commits |= {source: listing.commit} if listing.commit else {}
                for file in listing.files:
                    for row in read_rows(file.fetch(), file.label, mapped, held_out=held_out):
                        if isinstance(row, Row):
                            yield row
                        elif isinstance(row, Skipped):
                            found.skipped.append(row.what)
                        else:
                            found.unreadable.append(row)
                        if len(found.unreadable) >= MAX_UNREADABLE_ROWS:
                            return
        except TransientFailure:
            raise
        except StageFailed as error:
            cause = error.report.errors[0]
            found.unreadable.append(Unreadable(cause.subject, f"{cause.message} {cause.remedy.removesuffix('.')}"))

    def _batches(self, *, held_out: bool) -> Iterator[list[Row]]:
        batch: list[Row] = []
        characters = 0
        for row in self._rows(held_out=held_out):
            batch.append(row)
            characters += sum(len(turn["content"]) for turn in row.messages) * len(row.messages)
            if len(batch) == BATCH_ROWS or characters > BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        yield batch

    def _encoded(self, batch: list[Row]) -> Iterator[EncodedRow]:
        found, tokenizer = self._found, self._encoding.tokenizer
        for row, encoded in zip(batch, encode_rows(batch, tokenizer, self._encoding.max_length), strict=True):
            found.forms[row.form] += 1
            if row.disorder:
                found.disordered.append(Unreadable(row.place, row.disorder))
            if isinstance(encoded, EncodedRow):
                yield encoded
            elif row.needs_template and not tokenizer.chat_template:
                found.without_template[row.form] += 1
            else:
                found.unreadable.append(Unreadable(row.place, str(encoded)))

    def _measure(self, encoded: EncodedRow) -> None:
        found, encoding, row = self._found, self._encoding, encoded.row
        if doubled := self._doubling.token_in(encoded):
            found.doubled.append(DoubledToken(row.place, doubled))
        elif (ending := ending_token(encoded, self._special)) is not None:
            found.ending_token_ids.add(ending)
            if not row.is_text and not encoded.count_trained(found.stop_token_ids):
                found.stop_token_ids.append(ending)
        kept_tokens = min(encoded.full_tokens, encoding.max_length or encoded.full_tokens)
        found.rows.append(
            DataRow(
                row.place,
                encoded.full_tokens,
                max(0, kept_tokens - (encoding.model_positions or kept_tokens)),
                row.shortest_answer_characters,
                encoded.answer_tokens,
                encoded.cut_answer_tokens,
                encoded.count_trained(found.stop_token_ids),
            )
        )

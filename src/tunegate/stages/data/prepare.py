"""Reads, encodes and splits the pipeline's data, a batch at a time."""

import hashlib
import heapq
from array import array
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from tunegate.config.pipeline import Data
from tunegate.core.privacy import Quoting
from tunegate.stages.data.corrections import Corrections, Key
from tunegate.stages.data.encode import token_ids
from tunegate.stages.data.encode.chat_texts import LEAVES_OUT_TOOL
from tunegate.stages.data.encode.special_tokens import DoubledTokenFinder
from tunegate.stages.data.encode.token_ids import EncodedRow
from tunegate.stages.data.profile import DataProfile, EarlierSplit, Profiler, Sides, answer_hash, as_marks, marks_of
from tunegate.stages.data.read.data_files import Source, sources_of
from tunegate.stages.data.read.reader import ReadingNotes, read_source
from tunegate.stages.data.rows import Form, Row
from tunegate.stages.data.split import Conversations, Split, stable_hash
from tunegate.stages.data.tables import CallProblem, DataRow, DoubledToken, LeftOut, Unreadable
from tunegate.stages.data.tool_calls import call_problems

VALIDATION_SHARE = 0.1
MOST_VALIDATION_PROMPTS = 200
BATCH_ROWS = 1000
BATCH_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Encoding:
    tokenizer: Any
    max_length: int | None
    stop_token_ids: Sequence[int]
    model_positions: int | None = None
    objective: str = "sft"
    """It is `sft`, `dpo`, or `none` if the rows are only for evaluation."""
    validates: bool = False
    """Whether some of the training rows are set aside to choose among checkpoints."""


@dataclass
class PreparedData(ReadingNotes):
    encoding: Encoding
    train: Split
    held_out: Split
    stop_token_ids: list[int]
    """The model's stop tokens, plus the template's end-of-turn token if an answer contains none of them."""
    fraction: float | None = None
    """The share of `data.train` that is held out, or None if the held-out rows have a source of their own."""
    ending_token_ids: set[int] = field(default_factory=set)
    rows: list[DataRow] = field(default_factory=list)
    disordered: list[Unreadable] = field(default_factory=list)
    doubled: list[DoubledToken] = field(default_factory=list)
    call_problems: list[CallProblem] = field(default_factory=list)
    has_tool_calls: bool = False
    identical_pairs: list[str] = field(default_factory=list)
    """The places of the pairs whose chosen and rejected answers are the same."""
    conversations: Conversations = field(default_factory=Conversations)
    profiler: Profiler = field(default_factory=Profiler)
    """This has seen the rows of `data.train`, before any were held out."""
    forms: Counter[Form] = field(default_factory=Counter)
    unfit_forms: Counter[str] = field(default_factory=Counter)
    """The rows of `data.train` that the objective cannot learn from. Rows of any form can judge a model."""
    without_template: Counter[str] = field(default_factory=Counter)
    without_tools: list[str] = field(default_factory=list)
    """The places of the rows whose tools the template does not write."""
    validation: Split = field(default_factory=Split)
    """The rows of the training side that only choose among checkpoints."""
    corrections: Corrections = field(default_factory=Corrections)
    added_prompts: set[int] = field(default_factory=set)
    """The hashes of the prompts that only `data.corrections` has. These are always trained on."""
    held_out_corrections: int = 0
    answers: "array[int]" = field(default_factory=lambda: array("Q"))
    """For each row that should be its prompt's only answer: the hashes of both, and its position in `rows`."""
    source_rows: int = 0
    """The number of rows read from `data.train`, before any are held out."""
    source_trained_tokens: int = 0

    @cached_property
    def profile(self) -> DataProfile:
        return self.profiler.profile()

    @cached_property
    def sides(self) -> Sides:
        return Sides.of(
            as_marks(self.train.marks + self.validation.marks), as_marks(self.held_out.marks), self.fraction
        )

    @property
    def _training_contents(self) -> "array[int]":
        return self.train.contents + self.validation.contents

    @property
    def train_digest(self) -> str:
        """Return a digest of the rows that are trained on."""
        return f"sha256:{hashlib.sha256(self._training_contents).hexdigest()}"

    @property
    def digest(self) -> str:
        """Return a digest of the rows in each split. File names, file formats and unused columns do not affect it."""
        sides = (hashlib.sha256(contents).digest() for contents in (self._training_contents, self.held_out.contents))
        return f"sha256:{hashlib.sha256(b''.join(sides)).hexdigest()}"


def prepare_data(
    data: Data, encoding: Encoding, sampled_rows: int, folder: Path | None = None, earlier: EarlierSplit | None = None
) -> PreparedData:
    """Read, encode, measure and split the data. If `folder` is given, write the examples there.

    Up to `sampled_rows` held-out rows are kept whole, for evaluation.
    """
    earlier = earlier or EarlierSplit()
    limit = 0 if data.held_out else data.held_out_fraction * 2**64
    new_pass = partial(_DataPass, data, encoding, sampled_rows, earlier)
    prepared = new_pass().run(folder, lambda prompt_hash: prompt_hash < limit)
    first = prepared.conversations.first_stages()
    # Every row of an unrolled conversation goes where its first row goes.
    prompts = [*prepared.train.prompts, *(() if data.held_out else prepared.held_out.prompts)]
    deciding = {prompt: first.get(prompt, prompt) for prompt in prompts}
    openings = set(deciding.values())
    always_trained = {deciding[prompt] for prompt in prepared.added_prompts if prompt in deciding}
    chosen: set[int] = set()
    if not data.held_out:
        kept = _kept_sides(prepared, earlier.sides)
        chosen = {prompt for prompt in openings - always_trained if kept.get(prompt, prompt < limit)}
        if len(chosen) in (0, len(openings)):
            # With so few rows that one split is empty, hold out only the prompt with the lowest hash.
            chosen = {min(openings - always_trained or openings)} if len(openings) > 1 else set()
    corrected_prompts = [_split_hash(row, data, earlier) for row in prepared.corrections.rows]
    corrected = {deciding.get(prompt, 0) for prompt in corrected_prompts}
    set_aside = (
        _validating(openings - chosen - corrected, _inherited(prepared, earlier)) if encoding.validates else set()
    )
    held_out, validation = ({p for p, opening in deciding.items() if opening in side} for side in (chosen, set_aside))
    if validation or (not data.held_out and held_out != set(prepared.held_out.prompts)):
        prepared = new_pass().run(folder, held_out.__contains__, validation)
    if data.held_out:
        prepared.held_out.count_as_seen({p for p in prepared.held_out.prompts if first.get(p, p) in openings})
    only_held_out = set(prepared.held_out.prompts).difference(prepared.train.prompts)
    prepared.held_out_corrections = sum(prompt in only_held_out for prompt in corrected_prompts)
    return prepared


def _inherited(prepared: PreparedData, earlier: EarlierSplit) -> set[int]:
    """Return the prompts that the adapter from which training goes on has learnt already."""
    if not (earlier.sides and earlier.is_continued):
        return set()
    prompts = np.array(prepared.train.prompts, "<u8")
    return set(prompts[earlier.sides.trained_on(as_marks(prepared.train.marks))].tolist())


def _validating(openings: set[int], learnt: set[int]) -> set[int]:
    """Take the highest hashes, as the lowest are held out. A single prompt is needed for training."""
    choices = openings - learnt or openings
    count = min(MOST_VALIDATION_PROMPTS, max(1, round(VALIDATION_SHARE * len(choices))), len(openings) - 1)
    return set(heapq.nlargest(count, choices))


def _split_hash(row: Row, data: Data, earlier: EarlierSplit) -> int:
    return stable_hash(row.with_system(data.system, earlier.system).prompt_key)


def _kept_sides(prepared: PreparedData, earlier: Sides | None) -> dict[int, bool]:
    """Say of each prompt that the earlier split had whether it was held out. Another fraction draws a new split."""
    if earlier is None or earlier.fraction != prepared.fraction:
        return {}
    prompts = np.array(prepared.train.prompts + prepared.held_out.prompts, "<u8")
    marks = as_marks(prepared.train.marks + prepared.held_out.marks)
    # A row may be both, if it was trained into an adapter that the earlier model went on from.
    trained = dict.fromkeys(prompts[earlier.trained_on(marks)].tolist(), False)
    return trained | dict.fromkeys(prompts[earlier.left_out(marks)].tolist(), True)


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += row.characters * len(row.messages)
        if len(batch) == BATCH_ROWS or characters > BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    yield batch


class _DataPass:
    """One pass over the data."""

    def __init__(self, data: Data, encoding: Encoding, sampled_rows: int, earlier: EarlierSplit) -> None:
        self._data = data
        self._encoding = encoding
        self._earlier = earlier
        self._read = partial(read_source, system=data.system, wants_pairs=encoding.objective != "sft")
        self._inherited = earlier.sides.trained if earlier.sides and earlier.is_continued else b""
        stops = list(dict.fromkeys(encoding.stop_token_ids))
        fraction = None if data.held_out else data.held_out_fraction
        self._found = PreparedData(encoding, Split(), Split(sampled_rows), stops, fraction)
        self._doubled_tokens = DoubledTokenFinder(encoding.tokenizer)
        self._special = token_ids.special_tokens(encoding.tokenizer)

    def run(
        self, folder: Path | None, is_held_out: Callable[[int], bool], validation: Container[int] = ()
    ) -> PreparedData:
        """Process every row. The hash of its prompt says whether it is held out, or is among those for validation.

        The trainer evaluates on the validation rows if there are any, and then never gets the held-out ones.
        """
        found = self._found
        if self._data.corrections:
            found.corrections = self._corrections(Source(self._data.corrections))
        pairs = self._encoding.objective == "dpo"
        with (
            token_ids.example_writer(folder, token_ids.TRAIN_FILE, pairs=pairs) as write_train,
            token_ids.example_writer(folder, token_ids.HELD_OUT_FILE, pairs=pairs) as write_held_out,
        ):
            for source in sources_of(self._data):
                # data.train is read first, so its prompts are known when the held-out source is read.
                seen = {
                    *found.train.marks[::2],
                    *found.validation.marks[::2],
                    *np.frombuffer(self._inherited, "<u8").tolist(),
                }
                for batch in _batches(self._rows(source)):
                    train_rows: list[EncodedRow] = []
                    held_out_rows: list[EncodedRow] = []
                    for encoded in self._encoded(batch):
                        marks = marks_of(encoded.row, self._data.system)
                        prompt_hash = (
                            _split_hash(encoded.row, self._data, self._earlier) if self._earlier.system else marks[0]
                        )
                        if source.held_out or is_held_out(prompt_hash):
                            found.held_out.add(encoded, prompt_hash, marks, is_unseen=seen.isdisjoint(marks))
                            held_out_rows += [] if self._encoding.validates else [encoded]
                        elif prompt_hash in validation:
                            found.validation.add(encoded, prompt_hash, marks, is_unseen=False)
                            held_out_rows.append(encoded)
                        else:
                            found.train.add(encoded, prompt_hash, marks, is_unseen=False)
                            train_rows.append(encoded)
                        found.conversations.add(encoded.row, prompt_hash)
                        self._measure(encoded)
                        if not source.held_out:
                            found.source_trained_tokens += encoded.answer_tokens
                            self._profile(encoded.row, marks[0])
                            found.unfit_forms[encoded.row.form] += bool(encoded.row.rejected) != pairs
                    found.source_rows += 0 if source.held_out else len(batch)
                    write_train(train_rows)
                    write_held_out(held_out_rows)
        return found

    def _corrections(self, source: Source) -> Corrections:
        """Read them in the data's columns if they have those, and else in the usual forms, as captured rows are."""
        columns = self._data.columns.mapping
        has_columns = columns and any(self._read(source, columns, ReadingNotes()))
        return Corrections(self._read(source, columns if has_columns else (), self._found))

    def _profile(self, row: Row, prompt_hash: int) -> None:
        found = self._found
        found.profiler.add(row, answer := answer_hash(row))
        if not (row.rejected or row.uses_tools or row.is_text):
            found.answers.extend((prompt_hash, answer, len(found.rows) - 1))

    def _rows(self, source: Source) -> Iterator[Row]:
        """Read a source with its corrections. Those that replace no row of any source join the first source."""
        columns = self._data.columns.mapping
        corrections = self._found.corrections
        used: set[Key] = set()
        yield from corrections.applied_to(self._read(source, columns, self._found), used)
        first, *later = sources_of(self._data)
        if corrections.rows and source == first:
            for other in later:
                deque(corrections.applied_to(self._read(other, columns, ReadingNotes()), used), maxlen=0)
            for row in corrections.others(used):
                self._found.added_prompts.add(_split_hash(row, self._data, self._earlier))
                yield row

    def _encoded(self, batch: list[Row]) -> Iterator[EncodedRow]:
        found = self._found
        tokenizer = self._encoding.tokenizer
        results = token_ids.encode_rows(batch, tokenizer, self._encoding.max_length, are_new=True)
        for row, encoded in zip(batch, results, strict=True):
            found.forms[row.form] += 1
            if row.disorder:
                found.disordered.append(Unreadable(row.place, Quoting(row.disorder, row.disorder)))
            if isinstance(encoded, EncodedRow):
                yield encoded
            elif row.needs_template and not tokenizer.chat_template:
                found.without_template[row.form] += 1
            elif str(encoded).startswith(LEAVES_OUT_TOOL):
                found.without_tools.append(row.place)
            else:
                found.unreadable.append(Unreadable(row.place, str(encoded)))

    def _measure(self, encoded: EncodedRow) -> None:
        found = self._found
        encoding = self._encoding
        row = encoded.row
        if encoded.rejected == encoded.examples[0] and not encoded.cut_answer_tokens:
            found.identical_pairs.append(row.place)
        if encoded.drops_reasoning:
            found.left_out.append(LeftOut(row.place, "reasoning", ""))
        if any("tool_calls" in turn for turn in row.messages):
            found.has_tool_calls = True
            found.call_problems += call_problems(row)
        if doubled := self._doubled_tokens.token_in(encoded):
            found.doubled.append(DoubledToken(row.place, doubled))
        elif (ending := token_ids.ending_token(encoded, self._special)) is not None:
            found.ending_token_ids.add(ending)
            if not row.is_text and not encoded.count_trained(found.stop_token_ids):
                found.stop_token_ids.append(ending)
        kept_tokens = min(encoded.full_tokens, encoding.max_length or encoded.full_tokens)
        found.rows.append(
            DataRow(
                place=row.place,
                tokens=encoded.full_tokens,
                tokens_past_context=max(0, kept_tokens - (encoding.model_positions or kept_tokens)),
                answer_characters=row.shortest_answer_characters,
                answer_tokens=encoded.answer_tokens,
                cut_answer_tokens=encoded.cut_answer_tokens,
                trained_stop_tokens=encoded.count_trained(found.stop_token_ids),
            )
        )

"""The tables that each suite can judge, and their columns.

A column holds a quantity or a name, never a verdict. Users' suites refer to these names, so they are public.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from tunegate.engines.catalog import Loader

Scalar = str | int | float | bool


@dataclass(frozen=True)
class NotChecked:
    """Stands in for a table that could not be measured."""

    reason: str


Table = Sequence[tuple[Any, ...]] | NotChecked


@dataclass(frozen=True)
class Facts:
    suite: str
    tables: Mapping[str, Table]
    context: Mapping[str, Scalar] = field(default_factory=dict)
    """What `applies_when` and messages can refer to."""
    not_checked: Sequence[str] = ()


class Unreadable(NamedTuple):
    place: str
    cause: str


class DataRow(NamedTuple):
    place: str
    tokens: int
    tokens_past_context: int
    answer_characters: int
    answer_tokens: int
    cut_answer_tokens: int
    trained_stop_tokens: int


class DataSplit(NamedTuple):
    split: str
    rows: int
    rows_also_in_other_split: int


class TrainingStep(NamedTuple):
    step: int
    loss: float


class TrainingRank(NamedTuple):
    rank: int
    world_size: int
    requested_ranks: int
    parameters: int
    unsharded_parameters: int
    held_share: float


class AdapterSummary(NamedTuple):
    adapter: str
    saved_tensors: int
    trained_tensors: int
    largest_change: float
    nonfinite_values: int


class WeightFile(NamedTuple):
    file: str
    size_bytes: int
    required_bytes: int


class ExpectedTensor(NamedTuple):
    tensor: str
    copies: int
    files: str
    stored_as: str


class TensorShape(NamedTuple):
    tensor: str
    expected_shape: str
    actual_shape: str
    dtype: str


class ExtraTensor(NamedTuple):
    tensor: str
    file: str
    layers_beyond_config: int


class IndexEntry(NamedTuple):
    tensor: str
    indexed_file: str
    actual_file: str


class TensorValues(NamedTuple):
    tensor: str
    dimensions: int
    nonfinite_values: int
    largest_magnitude: float
    serving_dtype_limit: float


class TiedHead(NamedTuple):
    tensor: str
    head_digest: str
    embedding_digest: str


class Vocabulary(NamedTuple):
    file: str
    tokenizer_size: int
    used_size: int
    embedding_rows: int


class ModelSummary(NamedTuple):
    model_type: str
    quantization: str


class EngineSupport(NamedTuple):
    model_type: str
    loader: str
    shards: int
    most_shards: int


class Split(NamedTuple):
    dimension: str
    size: int
    shards: int
    remainder: int


class Placement(NamedTuple):
    instance: str
    gpus: int
    shards: int


class Setting(NamedTuple):
    setting: str
    kind: str
    intended: str
    engine_reads: str


class EngineNeed(NamedTuple):
    need: str
    kind: str
    required: int
    found: int


class ModelFile(NamedTuple):
    file: str
    kind: str
    size_bytes: int
    secrets: int


class FileCount(NamedTuple):
    kind: str
    files: int


class HeldOutLoss(NamedTuple):
    split: str
    rows: int
    tokens: int
    base_loss: float
    tuned_loss: float
    loss_ratio: float


class Response(NamedTuple):
    prompt: str
    status: int
    detail: str


class Generation(NamedTuple):
    prompt: str
    answer: str
    characters: int
    tokens: int
    finish_reason: str
    looped_share: float
    taught_looped_share: float


class Comparison(NamedTuple):
    prompt: str
    answer: str
    check: str
    mismatches: int
    detail: str


@dataclass(frozen=True)
class Schema:
    tables: Mapping[str, Any]
    context: Mapping[str, type | tuple[str, ...]] = field(default_factory=dict)
    """Each value's type, or its choices."""

    def columns(self, table: str) -> tuple[str, ...]:
        return tuple(self.tables[table]._fields)


LOADERS = get_args(Loader)

SCHEMAS = {
    "data": Schema(
        {"unreadable": Unreadable, "rows": DataRow, "splits": DataSplit},
        {"max_length": int, "longest_row_tokens": int, "model_positions": int},
    ),
    "training": Schema(
        {"steps": TrainingStep, "ranks": TrainingRank, "adapter": AdapterSummary},
        {"ranks": int},
    ),
    "integrity": Schema(
        {
            "unreadable": Unreadable,
            "model": ModelSummary,
            "weight_files": WeightFile,
            "expected_tensors": ExpectedTensor,
            "shapes": TensorShape,
            "extra_tensors": ExtraTensor,
            "index": IndexEntry,
            "values": TensorValues,
            "tied_head": TiedHead,
            "vocabulary": Vocabulary,
        },
        {"model": str, "serving_dtype": ("float16", "bfloat16")},
    ),
    "shards": Schema(
        {"support": EngineSupport, "splits": Split, "placement": Placement, "settings": Setting, "needs": EngineNeed},
        {"engine": str, "model_type": str, "loader": LOADERS, "working_shards": str},
    ),
    "hygiene": Schema(
        {"files": ModelFile, "counts": FileCount, "settings": Setting},
        {"model": str, "engine": str, "loader": LOADERS},
    ),
    "quality": Schema({"losses": HeldOutLoss}),
    "smoke": Schema(
        {"responses": Response, "generations": Generation, "comparisons": Comparison},
        {"max_new_tokens": int, "taught_to_stop": bool},
    ),
}


def unmeasured(suite: str, reason: str) -> dict[str, Table]:
    """Every table of a suite, marked as not checked."""
    return dict.fromkeys(SCHEMAS[suite].tables, NotChecked(reason))

"""Declares the tables that each suite can judge, and their columns.

Users' suites refer to these names, so add to them and never rename or remove one. A new column goes at the end, and
holds a quantity or a name. Its threshold belongs in the suite.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args, get_origin

from tunegate.artifact.files import KINDS, Source, StorageProblem
from tunegate.artifact.values import TokenRow
from tunegate.data.measurements import CallProblem, DataRow, DoubledToken, LeftOut, Unreadable
from tunegate.data.rows import Form
from tunegate.engines.answer import STEPS, LoadedParameter
from tunegate.engines.catalog import Loader
from tunegate.engines.demands import DemandKind
from tunegate.engines.families import FAMILIES
from tunegate.engines.limits import LimitKind
from tunegate.engines.plan import Dtype
from tunegate.engines.readings import Setting
from tunegate.engines.sharding import Split
from tunegate.engines.tensors import ExpectedTensor, ExtraTensor, TensorShape
from tunegate.engines.variables import Secret, VariableProblem

TextKind = Literal["prompt", "answer"]
ResourceKind = Literal["alarm", "bucket", "endpoint", "hub-model", "role", "key", "secret", "subnet", "subnet list"]
Room = Literal["GPU memory", "memory", "disk"]
TensorRole = Literal["weight", "lora", "other"]
Effect = Literal["none", "fatal"]
Bounding = Literal["least", "newest", "newest built"]
Check = Literal["exact", "contains", "pattern", "json_schema", "tool_call"]
Decider = Literal["answers", "loss", "both"]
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
    """A rule's `applies_when` and its messages can refer to these values."""
    not_checked: Sequence[str] = ()


class Situation(NamedTuple):
    """The context values that the data and the quality suite share."""

    objective: str = "sft"
    starts_from: str = "base"
    regression: str = "block"
    """This is `quality.regression`, or `approval` if that is `block` and someone approves each release."""


class DataChange(NamedTuple):
    release: str
    live_rows: int
    rows: int
    gained_rows: int
    lost_rows: int
    shared_prompts: int
    changed_answers: int
    size_ratio: float
    lost_share: float
    changed_share: float


class LabelChange(NamedTuple):
    label: str
    part: str
    live_rows: int
    rows: int
    kept_share: float


class PartShift(NamedTuple):
    part: str
    rows: int
    moved_share: float
    """This share of the rows would need another label for the labels to be mixed as in the live release's data."""
    label: str
    """The label whose share has changed most."""
    live_share: float
    share: float


class LengthChange(NamedTuple):
    kind: TextKind
    live_characters: int
    characters: int
    length_ratio: float


class DataSplit(NamedTuple):
    split: Literal["train", "held_out"]
    rows: int
    rows_also_in_other_split: int
    repeated_rows: int
    first_repeat: str
    unseen_rows: int = 0
    """The model is not trained on this many of the rows, so only they are scored."""


class IdenticalPairs(NamedTuple):
    place: str
    """This is the first pair whose chosen and rejected answers are the same."""
    identical_pairs: int
    pairs: int
    identical_share: float


class DataForm(NamedTuple):
    form: Form
    rows: int
    rows_without_template: int
    rows_unfit_for_objective: int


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
    missing_bytes: int


class IndexEntry(NamedTuple):
    tensor: str
    indexed_file: str
    actual_file: str


class TensorValues(NamedTuple):
    tensor: str
    dimensions: int
    """It equals `stored_dimensions` if the role is `weight`, and is 1 otherwise."""
    nonfinite_values: int
    largest_magnitude: float
    serving_dtype_limit: float
    range_share: float
    """This is the largest magnitude over the largest value that the serving dtype can hold."""
    role: TensorRole
    """It is `weight` for a layer's weights or quantization scales, `lora` for an adapter's matrix, or `other`."""
    stored_dimensions: int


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


class Storage(NamedTuple):
    setting: str
    declared: str
    stored: str
    size_gib: float
    differing_share: float
    """This share of the weights is stored as `differing_format`, and not as config.json declares."""
    differing_format: str


class AdapterTensor(NamedTuple):
    tensor: str
    expected_shape: str
    actual_shape: str
    difference: str


class AdapterContents(NamedTuple):
    adapter: str
    base: str
    tensors: int
    base_vocabulary: int
    adapter_vocabulary: int


class AdapterUpdate(NamedTuple):
    adapter: str
    largest_update: float


class EngineSupport(NamedTuple):
    model_type: str
    loader: Loader
    shards: int
    most_shards: int


class EngineRefusal(NamedTuple):
    subject: str
    step: str
    words: str
    """These are the engine's own."""
    cause: str
    fix: str


class EngineTensor(NamedTuple):
    tensor: str
    read_share: float
    kind: Literal["read", "skipped", "skipped bias"]
    """It is `read`, `skipped`, or `skipped bias` for a bias, other than zeros, of a layer whose weight was read."""


class Compared(NamedTuple):
    model: str
    compared_tensors: int
    command: str
    """This command would compare them."""


class FlatParameter(NamedTuple):
    tensor: str
    effect: Effect
    """It is `none` if the model is whole without this tensor and the engine ignores it, and otherwise `fatal`."""


class PackedRouter(NamedTuple):
    module: str
    quantization: str


class ConfigDemand(NamedTuple):
    key: str
    kind: DemandKind
    needed: str
    found: str
    fix: str


class Placement(NamedTuple):
    instance: str
    gpus: int
    shards: int


class EngineNeed(NamedTuple):
    need: str
    kind: Literal["buffer", "head", "layers", "shared norm"]
    required: int
    found: int


class GpuFeature(NamedTuple):
    feature: str
    kind: Bounding
    gpu: str
    capability: float
    bound: float
    margin: float


class HeadSize(NamedTuple):
    setting: str
    size: int
    nearest_kernel_size: int


class TokenLimit(NamedTuple):
    limit: str
    kind: LimitKind
    tokens: int
    ceiling: str
    most_tokens: int


class MemoryBudget(NamedTuple):
    device: str
    weights_gib: float
    cache_gib: float
    warm_up_gib: float
    overhead_gib: float
    required_gib: float
    available_gib: float
    used_share: float
    fixed_share: float
    cached_tokens: int
    prefill_tokens: int
    spare_gib: float
    """This much is left over. It is negative if the model does not fit."""


class ModelFile(NamedTuple):
    file: str
    kind: str
    size_bytes: int
    secrets: int
    masked: str


class FileCount(NamedTuple):
    kind: Literal["config", "vocabulary", "weight sets", "weights"]
    files: int
    instead: str = "nothing"
    names: str = ""


class Download(NamedTuple):
    model: str
    size_gib: float


class HeldOutLoss(NamedTuple):
    split: str
    rows: int
    tokens: int
    base_loss: float
    tuned_loss: float
    loss_ratio: float


class AgainstLive(NamedTuple):
    release: str
    rows: int
    live_loss: float
    tuned_loss: float
    loss_ratio: float
    p_value: float
    loss_rise: float
    decided_by: Decider


class Uncompared(NamedTuple):
    release: str
    cause: str


class Margin(NamedTuple):
    """The mean by which a model's log-probability of the chosen answer exceeds that of the rejected one."""

    split: str
    rows: int
    base_margin: float
    tuned_margin: float
    margin_gain: float


class Score(NamedTuple):
    score: str
    rows: int
    value: float
    low: float
    high: float


class Floor(NamedTuple):
    score: str
    rows: int
    value: float
    low: float
    high: float
    floor: float


class ScoreChange(NamedTuple):
    score: str
    rows: int
    other_value: float
    value: float
    change: float
    low: float
    high: float
    worse_rows: int
    better_rows: int
    p_value: float
    net_worse_rows: int
    lost_share: float
    """The score has fallen by this share of `other_value`."""
    level: Literal["answer", "field"]


class Power(NamedTuple):
    score: str
    rows: int
    possible_drop: float
    """The interval of the change from the live model reaches down to a drop of this size."""
    p_value: float
    rows_needed: int


class CutAnswers(NamedTuple):
    setting: str
    rows: int
    cut_rows: int
    cut_share: float
    blank_rows: int
    unfinished_rows: int
    """This many answers were cut off or blank."""
    unfinished_share: float
    earlier_share: float
    """This share of the live model's answers was unfinished, or without one, of the answers of DPO's base."""
    added_share: float
    added_rows: float


class CaseResult(NamedTuple):
    prompt: str
    answer: str
    mismatches: int
    detail: str
    place: str = ""


class PassRate(NamedTuple):
    setting: str
    passed: int
    cases: int
    rate: float
    required_rate: float


class Reproduced(NamedTuple):
    model: str
    drift: float
    allowance: float
    separation: float
    excess_share: float
    allowance_share: float
    noise: float
    """The base model's log-probabilities differ by this much between the trainer and the evaluation."""
    weight_bits: int
    drift_beyond_noise: float
    """This is the drift less twice the noise. It lets a rule set its own allowance for rounding."""


class Likeness(NamedTuple):
    model: str
    probes: int
    like_tuned: int
    like_base: int
    answer: str
    tuned_answer: str
    tuned_margin: float
    """This is the share of answers that follow the tuned model, less the share that follow the base."""


class Response(NamedTuple):
    prompt: str
    status: int
    detail: str
    place: str = ""


class Generation(NamedTuple):
    prompt: str
    answer: str
    characters: int
    tokens: int
    finish_reason: str
    looped_share: float
    taught_looped_share: float
    place: str = ""


class Repetition(NamedTuple):
    """Measures an answer's longest loop. There is one row for each number of copies that the answer reaches."""

    prompt: str
    answer: str
    characters: int
    copies: int
    """A stretch of text counts as a loop if it says one thing at least this many times in a row."""
    looped_share: float
    taught_looped_share: float
    place: str = ""


class Comparison(NamedTuple):
    prompt: str
    answer: str
    check: Check
    mismatches: int
    detail: str
    place: str = ""


class ToolRequests(NamedTuple):
    """Counts the replies to the requests that carried tools."""

    model: str
    expected_calls: int
    """The training data answers this many of the requests with a call."""
    parsed_calls: int
    unparsed_calls: int
    """This many replies hold a call as plain text."""
    answer: str


class UnderLoad(NamedTuple):
    """Holds what `serve.load` measured. A share is 0 where there is no limit or no measurement."""

    load: str
    requests: int
    errors: int
    first_error: str
    first_token_ms: float
    slow_first_token_ms: float
    """This is the 95th percentile. The other times are medians."""
    most_first_token_ms: float
    first_token_share: float
    tokens_per_second: float
    least_tokens_per_second: float
    slowness_share: float
    """This is the least speed divided by the measured one."""
    total_tokens_per_second: float
    mean_output_tokens: float
    output_share: float
    """This is the answers' length, as a share of the length that was asked for."""


class AwsResource(NamedTuple):
    name: str
    kind: ResourceKind
    expected: str
    found: str


class Quota(NamedTuple):
    quota: str
    limit: int
    in_use: int
    needed: int
    spare: int


class JobRoom(NamedTuple):
    stage: str
    instance: str
    resource: Room
    required_gib: float
    available_gib: float
    used_share: float
    parts: str


class Cost(NamedTuple):
    setting: str
    most_usd: float
    limit_usd: float
    used_share: float


@dataclass(frozen=True)
class Schema:
    tables: Mapping[str, Any]
    context: Mapping[str, type | tuple[str, ...]] = field(default_factory=dict)
    """This gives the type of each context value, or the tuple of values that it can take."""
    shared_texts: tuple[str, ...] | None = None
    """If the tables may quote rows or answers, these are the only columns whose texts may leave the machine."""

    def columns(self, table: str) -> tuple[str, ...]:
        return tuple(self.tables[table]._fields)

    def kind_of(self, table: str, column: str) -> Any:
        """Return the type of a column's values, or the tuple of those that it can take."""
        if self.tables[table] is ModelFile and column == "kind":
            return FILE_KINDS
        kind = self.tables[table].__annotations__[column]
        return get_args(kind) if get_origin(kind) is Literal else kind


FILE_KINDS = (*KINDS, "skipped-weights", "pickled-weights", "adapter-to-merge", "used-code")
LOADERS = get_args(Loader)
ENGINE_CONTEXT: dict[str, type | tuple[str, ...]] = {
    "engine": str,
    "family": FAMILIES,
    "loader": LOADERS,
    "engine_answered": ("nothing", *STEPS),
}
SITUATION_CONTEXT: dict[str, type | tuple[str, ...]] = {
    "objective": ("sft", "dpo", "none"),
    "starts_from": ("base", "adapter"),
    "regression": ("warn", "block", "approval"),
}

SCHEMAS = {
    "data": Schema(
        {
            "unreadable": Unreadable,
            "rows": DataRow,
            "splits": DataSplit,
            "forms": DataForm,
            "disordered": Unreadable,
            "doubled_tokens": DoubledToken,
            "frozen_stop_rows": TokenRow,
            "tool_calls": CallProblem,
            "left_out": LeftOut,
            "identical_pairs": IdenticalPairs,
            "data_change": DataChange,
            "label_changes": LabelChange,
            "part_shifts": PartShift,
            "length_changes": LengthChange,
        },
        {"max_length": int, "longest_row_tokens": int, "model_positions": int, **SITUATION_CONTEXT},
        shared_texts=("place", "split", "first_repeat", "form", "kind", "token", "tensor", "release", "key"),
    ),
    "aws": Schema({"resources": AwsResource, "quotas": Quota, "room": JobRoom, "cost": Cost}, {"region": str}),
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
            "storage": Storage,
            "token_rows": TokenRow,
            "adapter": AdapterContents,
            "adapter_tensors": AdapterTensor,
            "adapter_update": AdapterUpdate,
            "compared": Compared,
            "flat_parameters": FlatParameter,
            "packed_routers": PackedRouter,
            "engine_refusals": EngineRefusal,
            "engine_parameters": LoadedParameter,
            "engine_tensors": EngineTensor,
        },
        {
            "model": str,
            "serving_dtype": get_args(Dtype),
            "caller": ("pipeline", "check"),
            "sharded_checkpoint": str,
            "adapter_holds": ("only LoRA", "other tensors"),
            **ENGINE_CONTEXT,
        },
    ),
    "shards": Schema(
        {
            "support": EngineSupport,
            "splits": Split,
            "placement": Placement,
            "settings": Setting,
            "needs": EngineNeed,
            "gpu_features": GpuFeature,
            "head_size": HeadSize,
            "token_limits": TokenLimit,
            "variables": VariableProblem,
            "config_demands": ConfigDemand,
            "engine_refusals": EngineRefusal,
        },
        {"model_type": str, "working_shards": str, "quantize": str, "own_code": ("offered", "none"), **ENGINE_CONTEXT},
    ),
    "memory": Schema({"budget": MemoryBudget}, ENGINE_CONTEXT),
    "hygiene": Schema(
        {
            "files": ModelFile,
            "counts": FileCount,
            "settings": Setting,
            "oddities": StorageProblem,
            "secret_variables": Secret,
            "download": Download,
            "engine_refusals": EngineRefusal,
        },
        {"model": str, "source": get_args(Source), "differing_tensor": str, **ENGINE_CONTEXT},
    ),
    "quality": Schema(
        {
            "losses": HeldOutLoss,
            "against_live": AgainstLive,
            "loss_on_live_rows": AgainstLive,
            "cases": CaseResult,
            "pass_rate": PassRate,
            "reproduced": Reproduced,
            "margins": Margin,
            "scores": Score,
            "floors": Floor,
            "scores_against_base": ScoreChange,
            "scores_against_live": ScoreChange,
            "scores_on_live_rows": ScoreChange,
            "overlap_against_live": ScoreChange,
            "overlap_on_live_rows": ScoreChange,
            "uncompared": Uncompared,
            "power": Power,
            "cut_answers": CutAnswers,
        },
        {"decided_by": get_args(Decider), "earlier_unfinished_percent": int, **SITUATION_CONTEXT},
        shared_texts=("place", "split", "release", "setting", "model", "cause", "decided_by", "level"),
    ),
    "smoke": Schema(
        {
            "responses": Response,
            "generations": Generation,
            "repetitions": Repetition,
            "comparisons": Comparison,
            "likeness": Likeness,
            "tool_requests": ToolRequests,
            "load": UnderLoad,
        },
        {"max_new_tokens": int, "taught_to_stop": bool},
        shared_texts=("place", "model", "check", "finish_reason", "load"),
    ),
}


def unmeasured(suite: str, reason: str) -> dict[str, Table]:
    """Return every table of a suite, marked as not checked."""
    return dict.fromkeys(SCHEMAS[suite].tables, NotChecked(reason))

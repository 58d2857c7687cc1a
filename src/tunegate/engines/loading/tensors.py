"""Compares a model's stored tensors with those that its config implies."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple

from tunegate.engines.catalog import Engine, Loader, includes_type
from tunegate.engines.loading import stored_forms
from tunegate.model.architecture.layout import OTHER_TOWER, PREDICTION_HEAD, Layout, Shape, is_expert_stack, text_part
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.packing import CHECKED_FORMATS, FLOAT, Part, mxfp4_parts, packed_parts
from tunegate.model.stored_values import without_zeros
from tunegate.model.weights.headers import DTYPE_BYTES, FLAT_PARAMETER, Tensor, unwrap

LAYER_NUMBER = re.compile(r"\.(\d{1,9})\.")
# The first match wins. Older releases of transformers saved buffers, which every loader computes afresh.
EXTRA_KINDS: dict["ExtraKind", str] = {
    "buffer": r"\.(inv_freq|cos_cached|sin_cached|masked_bias|attn\.bias|attention\.bias|[kv]v?_scale)$"
    r"|EncDecAttention\.relative_attention_bias|\.experts\.\w+_proj_scale(_inv)?$",
    "flat": FLAT_PARAMETER.pattern,
    "lora": r"\.lora_",
    "bias": r"\.bias$",
}
ADAPTER_LEFTOVER = re.compile(r"\.(lora_|original_module|modules_to_save)")
PREFIXES = ("no prefix", "a prefix")
"""A name may lack the prefix that the engine expects, or have one where the engine expects none."""
NESTING = "nesting"


class ExpectedTensor(NamedTuple):
    tensor: str
    copies: int
    files: str
    stored_as: str
    wrapper: str


class TensorShape(NamedTuple):
    tensor: str
    expected_shape: str
    actual_shape: str
    dtype: str
    expected_dtype: str
    difference: str
    formula: str


ExtraKind = Literal["bias", "flat", "layer weight", "lora", "other", "other tower", "skipped", "layer", "buffer"]


class ExtraTensor(NamedTuple):
    tensor: str
    file: str
    layers_beyond_config: int
    kind: ExtraKind


class Match(NamedTuple):
    """Pairs an expected tensor with what is stored for it."""

    wanted_name: str
    """The engine looks for this name."""
    part: Part
    copies: list[Tensor]
    """These are stored under the wanted name or, failing that, under a name that a training wrapper changed."""
    wrapper: str


@dataclass(frozen=True, eq=False)
class TensorComparison:
    """Holds the stored tensors matched with the expected ones, and computes the tables that follow from that."""

    checkpoint: Checkpoint
    layout: Layout
    matches: Mapping[str, Match]
    """The keys are the layout's names. A tied head is included if it is stored anyway."""
    is_studied: bool
    """If true, the model is known to have no tensors but those of its layout."""
    skipped_prefixes: tuple[str, ...] = ()
    """The engine passes over the tensors whose names start with one of these."""

    @cached_property
    def expected(self) -> list[ExpectedTensor]:
        """Build a row for each expected tensor, and for any other that is stored twice, which an engine refuses."""
        rows = {
            name: ExpectedTensor(name, len(copies), _files(copies), name, "none")
            for name, copies in self.checkpoint.tensors.items()
            if len(copies) > 1
        }
        for wanted, _, copies, wrapper in self.matches.values():
            found = copies if wrapper == "none" else []
            stored_as = copies[0].name if copies else "nothing"
            rows[wanted] = ExpectedTensor(wanted, len(found), _files(found), stored_as, wrapper)
        return list(rows.values())

    @cached_property
    def absent(self) -> list[str]:
        """List the expected tensors that are not stored under any name."""
        return [row.tensor for row in self.expected if row.stored_as == "nothing"]

    @cached_property
    def shapes(self) -> list[TensorShape]:
        layout = self.layout
        pairs = [
            (name, match.part, copy, copy.shape if match.part.shape is None else match.part.shape)
            for name, match in self.matches.items()
            for copy in match.copies
        ]
        # One rank's save has empty or flat tensors, or nearly all cut along their first dimension.
        cut = sum(copy.shape[1:] == shape[1:] and copy.shape[:1] < shape[:1] for _, _, copy, shape in pairs)
        ungathered = 2 * cut > len(pairs) or any(is_ungathered(copy.shape, shape) for _, _, copy, shape in pairs)

        def difference(name: str, actual: Shape, expected: Shape) -> str:
            if actual == expected:
                return "none"
            if ungathered:
                return "ungathered"
            if name not in layout.shapes and name not in (layout.head, *layout.embedding_copies):
                return "packing"
            if actual[1:] == expected[1:] and expected[:1] == (layout.geometry.vocabulary,):
                return "vocabulary"
            return "transposed" if actual == expected[::-1] else "size"

        # A model has few distinct shapes, so the rows share their texts.
        as_text = cache(lambda shape: str(list(shape)))
        return [
            TensorShape(
                tensor=copy.name,
                expected_shape=as_text(shape),
                actual_shape=as_text(copy.shape),
                dtype=copy.dtype,
                expected_dtype=copy.dtype if copy.dtype in part.dtypes else " or ".join(part.dtypes[:3]),
                difference=difference(name, copy.shape, shape),
                formula=layout.formulas.get(name, "its sizes"),
            )
            for name, part, copy, shape in pairs
        ]

    @cached_property
    def extras(self) -> list[ExtraTensor]:
        rows = _extra_rows(self.matches, self.checkpoint, self.is_studied)
        return [row._replace(kind="skipped") if row.tensor.startswith(self.skipped_prefixes) else row for row in rows]

    @cached_property
    def unused_biases(self) -> list[str]:
        """List the stored biases, other than zeros, of layers that have none by the config."""
        modules = {tensor.name.rpartition(".")[0] for tensor in self.used_tensors}
        biases = [
            row.tensor for row in self.extras if row.kind == "bias" and row.tensor.removesuffix(".bias") in modules
        ]
        return without_zeros(self.checkpoint, biases)

    @cached_property
    def used_tensors(self) -> list[Tensor]:
        return [copy for match in self.matches.values() for copy in match.copies]


def compare_tensors(checkpoint: Checkpoint, engine: Engine, loader: Loader) -> TensorComparison:
    """Look up each expected tensor as this engine would. Engines that look them up alike share one result."""
    layout = checkpoint.layout
    assert layout is not None
    is_refused = engine.library.refuses_bare_names_with_head and layout.head in checkpoint.tensors
    is_refused = is_refused and not engine.uses_own_code(loader)
    accepts_bare = not is_refused if loader != "native" else checkpoint.model_type in engine.bare_name_types
    is_bare = accepts_bare and not any(name.startswith(layout.prefix) for name in checkpoint.tensors)
    is_bare = is_bare or (loader == "native" and checkpoint.model_type in engine.bare_only_types)
    stand_ins = layout.embedding_copies
    if layout.tied and (checkpoint.model_type in engine.head_as_embedding_types or loader == "auto-model"):
        stand_ins += (layout.head,)
    skipped = tuple(old for old, new in stored_forms.renamed_prefixes(checkpoint, engine).items() if new is None)
    renamed = stored_forms.renaming(checkpoint, layout, engine)
    is_studied = engine.knows_quirks_of(checkpoint.model_type)
    may_be_fused = includes_type(engine.fused_expert_types, checkpoint.model_type) and not is_studied

    def compare() -> TensorComparison:
        expected = stored_forms.with_fused_experts(layout, checkpoint.tensors) if may_be_fused else layout
        expected = expected if expected is not layout else stored_forms.with_split_experts(layout, checkpoint.tensors)
        matches = _match_tensors(checkpoint, expected, is_bare, stand_ins, renamed, is_studied)
        return TensorComparison(checkpoint, expected, matches, is_studied, skipped)

    key = ("comparison", is_bare, stand_ins, _prediction_layers(checkpoint), skipped, renamed, may_be_fused)
    return checkpoint.remember_for_weights(key, compare)


def _match_tensors(
    checkpoint: Checkpoint,
    layout: Layout,
    is_bare: bool,
    stand_ins: Sequence[str],
    renamed: stored_forms.Renaming,
    is_studied: bool,
) -> dict[str, Match]:
    """Match each expected tensor with what is stored for it.

    With `is_bare` the engine looks for names without the prefix. It accepts `stand_ins` for the embedding.
    """
    prefix = layout.prefix
    stored = checkpoint.tensors
    unwrapped = {layout.bare(unwrap(name)[0]): name for name in stored if ".lora_" not in name}
    by_plain_name = {}
    if checkpoint.packing.stored != FLOAT:
        starts = ("", layout.body, layout.head.removesuffix(layout.bare(layout.head)))
        by_plain_name = {start + bare: stored[name] for bare, name in unwrapped.items() for start in set(starts)}
    matches = {}
    for name, part in _expected_parts(checkpoint, layout, by_plain_name, is_studied):
        wanted = name.removeprefix(prefix) if is_bare else name
        wanted = next((other + name.removeprefix(own) for own, other in renamed if name.startswith(own)), wanted)
        if name == layout.embedding and wanted not in stored:
            wanted = next((other for other in stand_ins if other in stored), wanted)
        found = wanted if wanted in stored else unwrapped.get(layout.bare(name))
        if found or not part.optional:
            wrapper = "none" if found is None or found == wanted else _wrapper(found, layout, is_bare)
            matches[name] = Match(wanted, part, stored[found] if found else [], wrapper)
    return matches


def _wrapper(found: str, layout: Layout, is_bare: bool) -> str:
    """Say what gave a stored tensor another name than the engine looks for."""
    is_nested = layout.is_partial or found.removeprefix(layout.prefix) != layout.bare(found)
    return " and ".join(unwrap(found)[1]) or (NESTING if is_nested else PREFIXES[is_bare])


def _expected_parts(
    checkpoint: Checkpoint, layout: Layout, stored: Mapping[str, list[Tensor]], is_studied: bool
) -> Iterator[tuple[str, Part]]:
    packing = checkpoint.packing
    packed_modules = set()
    if packing.stored != FLOAT:
        packed = (name for name, copies in stored.items() if copies[0].dtype not in Part(None).dtypes)
        packed_modules = {name.rpartition(".")[0] for name in packed}
    # Where some experts are in MXFP4, all must be, so a layer that lacks them is not taken for another format.
    has_blocks = any(name.endswith(("_proj_blocks", "_proj_scales")) for name in stored)
    for name, shape in layout.shapes.items():
        module, _, ending = name.rpartition(".")
        is_packable = module in layout.linears or (module in packed_modules and len(shape) == 2)
        parts = None
        if has_blocks and is_expert_stack(name, shape) and (name not in stored or f"{name}_blocks" in stored):
            parts = {ending + key: part for key, part in mxfp4_parts(shape).items()}
        elif (
            packing.stored not in CHECKED_FORMATS
            and module.endswith(".experts")
            and name not in stored
            and not has_blocks
        ):
            continue  # Each quantizer has its own way to take fused experts apart.
        elif ending == "weight" and is_packable and packing.stored in CHECKED_FORMATS[1:]:
            parts = packed_parts(module, *layout.linears.get(module, (shape[0], shape[-1])), packing, stored)
        elif ending == "weight" and module in packed_modules:
            continue  # The tensors of this quantization format are not known.
        if parts is not None:
            has_bias = f"{module}.bias" in layout.shapes
            yield from ((f"{module}.{key}", part) for key, part in parts.items() if key != "bias" or not has_bias)
        else:
            # Scalars and one-element buffers, such as counters, and routing tables may be integers.
            is_buffer = shape in ((), (1,)) or not (is_studied or ending in ("weight", "bias"))
            yield name, Part(shape, tuple(DTYPE_BYTES)) if is_buffer else Part(shape)
    for name in (layout.head, *layout.embedding_copies) if layout.tied else layout.embedding_copies:
        yield name, Part(layout.shapes[layout.embedding], optional=True)


def _files(copies: list[Tensor]) -> str:
    return copies[0].file if len(copies) == 1 else " and ".join(copy.file for copy in copies)


def is_ungathered(actual: Shape, expected: Shape) -> bool:
    return 0 in actual or len(actual) == 1 < len(expected)


def _prediction_layers(checkpoint: Checkpoint) -> int:
    """Count the layers for multi-token prediction, which are stored after those that the config counts."""
    keys = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
    return next((layers for key in keys if type(layers := text_part(checkpoint.config).get(key)) is int), 0)


def _is_passed_over(name: str, layout: Layout, prediction_layers: int, is_studied: bool) -> bool:
    """Return whether the model's own publisher stores this tensor, although generating text does not use it."""
    number = LAYER_NUMBER.search(name) if prediction_layers and not is_studied else None
    return bool(
        ((layout.has_prediction_head or prediction_layers) and PREDICTION_HEAD.search(name))
        or (number and 0 <= int(number[1]) - layout.geometry.layers < prediction_layers)
        or stored_forms.is_of_shared_layer(name, layout)
    )


def _extra_rows(matches: Mapping[str, Match], checkpoint: Checkpoint, is_studied: bool) -> Iterator[ExtraTensor]:
    used = {copy.name for match in matches.values() for copy in match.copies}
    unused = {name: copies for name, copies in checkpoint.tensors.items() if name not in used}
    if not unused:
        return
    layers: dict[str, int] = {}
    for match in matches.values():
        if number := LAYER_NUMBER.search(name := f".{match.wanted_name}"):
            pattern = LAYER_NUMBER.sub(".N.", name, count=1)
            layers[pattern] = max(layers.get(pattern, 0), int(number[1]) + 1)
    is_known_format = checkpoint.packing.stored in CHECKED_FORMATS
    spare = _prediction_layers(checkpoint)
    layout = checkpoint.layout
    assert layout is not None
    for name, copies in unused.items():
        kind: ExtraKind = next((kind for kind, pattern in EXTRA_KINDS.items() if re.search(pattern, name)), "other")
        if layout.is_partial and OTHER_TOWER.search(name):
            yield ExtraTensor(name, copies[0].file, 0, "other tower")
            continue
        if _is_passed_over(unwrap(name)[0], layout, spare, is_studied):
            yield ExtraTensor(name, copies[0].file, 0, "skipped")
            continue
        if kind == "lora" and copies[0].file.startswith("adapter_"):
            kind = "other"
        plain = f".{unwrap(name)[0]}"
        number = LAYER_NUMBER.search(plain)
        counted = layers.get(LAYER_NUMBER.sub(".N.", plain, count=1))
        beyond = max(0, int(number[1]) + 1 - counted) if number and counted and kind != "buffer" else 0
        if number and not is_known_format and int(number[1]) < layout.geometry.layers:
            continue  # A packed layer has no expected tensors here, so it was not counted above.
        is_in_layer = layout.bare(plain[1:]).startswith(("layers.", "h.")) and plain.endswith(".weight")
        if kind == "other" and is_in_layer and is_studied and not ADAPTER_LEFTOVER.search(plain):
            kind = "layer weight"
        if (beyond > spare or (is_known_format and not beyond)) and not (spare and number and not counted):
            yield ExtraTensor(name, copies[0].file, beyond, "layer" if beyond else kind)

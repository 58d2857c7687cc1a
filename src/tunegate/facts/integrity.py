"""State-dict integrity: the stored tensors against those that the config implies."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from tunegate.artifact import values
from tunegate.artifact.checkpoint import TOKENIZER, Checkpoint
from tunegate.artifact.headers import INDEX_FILE, read_index
from tunegate.artifact.layout import Layout
from tunegate.engines.catalog import Engine, load_engine
from tunegate.engines.plan import ServingPlan
from tunegate.facts import tables
from tunegate.facts.tables import Facts, NotChecked, Table

DTYPE_LIMITS = {"float16": float(np.finfo(np.float16).max), "bfloat16": float(np.finfo(np.float32).max)}
WRAPPERS = re.compile(
    r"^base_model\.model\.|^module\.|_orig_mod\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|base_layer\."
)
LAYER_NUMBER = re.compile(r"\.(\d+)\.")


def measure_integrity(checkpoint: Checkpoint, plan: ServingPlan, *, read_values: bool) -> Facts:
    files, layout = checkpoint.files, checkpoint.layout
    quantization = checkpoint.config.get("quantization_config") or {}
    method = quantization.get("quant_method", "bitsandbytes") if isinstance(quantization, dict) else quantization
    unreadable = list(checkpoint.unreadable)
    sizes = [tables.WeightFile(h.file, files.sizes[h.file], h.required_bytes) for h in checkpoint.headers]

    measured = tables.unmeasured("integrity", "tensors (they need readable float weights and a known model type)")
    measured["unreadable"] = unreadable
    measured["model"] = [tables.ModelSummary(checkpoint.model_type, str(method) if quantization else "none")]
    if sizes:
        measured["weight_files"] = sizes
    if layout and sizes and not quantization and not unreadable:
        names = stored_names(checkpoint, layout, load_engine(plan.engine))
        measured |= _structure(checkpoint, layout, names)
        try:
            measured["index"] = list(_index(checkpoint))
        except ValueError as error:
            unreadable.append(tables.Unreadable(INDEX_FILE, str(error)))
        if read_values and all(size.size_bytes >= size.required_bytes for size in sizes):
            measured |= _values(checkpoint, layout, names, DTYPE_LIMITS[plan.dtype])
        else:
            reason = "a file is cut short" if read_values else "they are read once the model is exported"
            measured["values"] = measured["tied_head"] = NotChecked(f"weight values ({reason})")
    return Facts("integrity", measured, {"model": files.label, "serving_dtype": plan.dtype})


def stored_names(checkpoint: Checkpoint, layout: Layout, engine: Engine) -> dict[str, str]:
    """For each expected tensor, the name under which the engine looks for it."""
    accepts_bare = checkpoint.model_type in engine.bare_name_types or engine.loader(checkpoint.config) != "native"
    bare = accepts_bare and not any(name.startswith(layout.prefix) for name in checkpoint.tensors)
    return {name: name.removeprefix(layout.prefix) if bare else name for name in layout.shapes}


def _structure(checkpoint: Checkpoint, layout: Layout, names: Mapping[str, str]) -> dict[str, Table]:
    stored = checkpoint.tensors
    unwrapped = {WRAPPERS.sub("", name).removeprefix(layout.prefix): name for name in stored}
    expected, shapes = [], []
    for name, stored_name in names.items():
        copies = stored.get(stored_name, [])
        stored_as = unwrapped.get(name.removeprefix(layout.prefix), "nothing")
        expected.append(tables.ExpectedTensor(stored_name, len(copies), ", ".join(c.file for c in copies), stored_as))
        shapes += [
            tables.TensorShape(stored_name, str(list(layout.shapes[name])), str(list(copy.shape)), copy.dtype)
            for copy in copies
        ]

    accounted = {row.stored_as for row in expected} | set(names.values()) | {layout.head}
    patterns = {LAYER_NUMBER.sub(".N.", name, count=1) for name in names.values()}
    extra = []
    for name, copies in stored.items():
        if name in accounted:
            continue
        layer = LAYER_NUMBER.search(name)
        is_layer = layer and LAYER_NUMBER.sub(".N.", name, count=1) in patterns
        beyond = max(0, int(layer[1]) + 1 - layout.layers) if layer and is_layer else 0
        extra.append(tables.ExtraTensor(name, copies[0].file, beyond))

    vocabulary: Table = NotChecked(f"the vocabulary's size (there is no {TOKENIZER})")
    if checkpoint.tokenizer:
        vocabulary = [_vocabulary(checkpoint, layout)]
    return {
        "expected_tensors": expected,
        "shapes": shapes or NotChecked("shapes (no expected tensor is there)"),
        "extra_tensors": extra,
        "vocabulary": vocabulary,
    }


def _vocabulary(checkpoint: Checkpoint, layout: Layout) -> tables.Vocabulary:
    """A special token that no template or setting names, such as Gemma 3's image token, is never produced."""
    ids = checkpoint.tokenizer.get_vocab()
    roles = ("bos_token", "eos_token", "pad_token", "unk_token")
    named = f"{checkpoint.chat_template} {[checkpoint.tokenizer_config.get(role) for role in roles]}"
    added = checkpoint.tokenizer.get_added_tokens_decoder().items()
    unused = {token_id for token_id, token in added if token.special and token.content not in named}
    size, used_size = (max(tokens, default=-1) + 1 for tokens in (ids.values(), set(ids.values()) - unused))
    return tables.Vocabulary(TOKENIZER, size, used_size, layout.shapes[layout.embedding][0])


def _index(checkpoint: Checkpoint) -> Iterator[tables.IndexEntry]:
    if INDEX_FILE not in checkpoint.files.sizes:
        return
    indexed = read_index(checkpoint.files)
    for name in dict.fromkeys([*indexed, *checkpoint.tensors]):
        holders = [copy.file for copy in checkpoint.tensors.get(name, [])] or ["no file"]
        claimed = indexed.get(name, "no file")
        yield tables.IndexEntry(name, claimed, claimed if claimed in holders else holders[0])


def _values(checkpoint: Checkpoint, layout: Layout, names: Mapping[str, str], limit: float) -> dict[str, Table]:
    files, stored = checkpoint.files, checkpoint.tensors
    used = [copy for name in dict.fromkeys([*names.values(), layout.head]) for copy in stored.get(name, [])]
    summaries = [
        tables.TensorValues(tensor.name, len(tensor.shape), *values.summarise(files, tensor), limit)
        for tensor in used
        if tensor.dtype in values.FLOAT_DTYPES
    ]
    tied_head = []
    if layout.tied and layout.head in stored and names[layout.embedding] in stored:
        digests = (values.tensor_digest(files, stored[name][0]) for name in (layout.head, names[layout.embedding]))
        tied_head.append(tables.TiedHead(layout.head, *digests))
    return {
        "values": summaries or NotChecked("weight values (no expected float tensor is there)"),
        "tied_head": tied_head,
    }

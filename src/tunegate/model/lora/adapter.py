"""Describes a PEFT adapter, finds the model that it was trained on, and says what merging the two would give."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from tunegate.core.errors import TunegateError
from tunegate.model.architecture.layout import Layout, Shape
from tunegate.model.checkpoint import (
    CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE_JINJA,
    TEMPLATE_JSON,
    Checkpoint,
    Document,
    expected_layout,
    read_checkpoint,
)
from tunegate.model.storage.files import ADAPTER_CONFIG, ModelFiles, file_kind, with_files_of
from tunegate.model.storage.sources import open_source
from tunegate.model.weights.headers import Tensor

ADAPTER_FILE = "adapter_model.safetensors"
VOCABULARY_PARTS = ("merges.txt", "added_tokens.json", SPECIAL_TOKENS)
PEFT_PREFIX = "base_model.model."
LORA_PART = re.compile(r"(.+)\.(lora_[AB]\.(?:weight|bias)|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?")
PLAIN_PARTS = ("lora_A.weight", "lora_B.weight")
LORA_MATRIX = re.compile(r"\.lora_(embedding_)?[AB]\b")
STARTS_AT_ZERO = re.compile(r"\.(lora_B|lora_embedding_A)\b")
END_MODULE = re.compile(r"(^|\.)(lm_head|embed_out|embed_tokens|embed_in|wte|word_embeddings|shared)$")
RENAMED_IN_MEMORY = re.compile(r"\.experts\.|\.mlp\.gate\.|trainable_tokens")
PEFT_WRAPPER = re.compile(r"\.(base_layer|token_adapter|modules_to_save|original_module)\b")
HEAD_ROWS = re.compile(r"\.(lm_head|embed_out)\.token_adapter\.trainable_tokens_delta$")


@dataclass(frozen=True)
class Adapter:
    own: Checkpoint
    base_name: str
    base_failure: str | None = None
    base_vocabulary: int = 0

    @property
    def config(self) -> Document:
        return self.own.documents.get(ADAPTER_CONFIG, {})

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: copies[0] for name, copies in self.own.tensors.items()}

    @property
    def is_plain(self) -> bool:
        """Return whether it holds only LoRA's two matrices, and none for the head or the embedding."""
        parts = [LORA_PART.fullmatch(name) for name in self.tensors]
        return all(part and part[2] in PLAIN_PARTS and not END_MODULE.search(part[1]) for part in parts)

    @property
    def unties_head(self) -> bool:
        """Return whether the adapter trains the output head or the embedding without keeping the two tied."""
        saved = self.config.get("modules_to_save")
        trained = [
            *(saved if isinstance(saved, list) else []),
            *(n.partition(".lora_")[0] for n in self.tensors if ".lora_" in n),
            # PEFT saves rows for a tied head only when they are not the embedding's.
            *(match[1] for n in self.tensors if (match := HEAD_ROWS.search(n))),
        ]
        return any(END_MODULE.search(str(name)) for name in trained) and not self.config.get("ensure_weight_tying")

    @property
    def vocabulary(self) -> int | None:
        """Return the number of rows that the embedding had in training, or None if no tensor shows it."""
        for name, tensor in self.tensors.items():
            plain = re.sub(r"(\.token_adapter)?\.base_layer(?=\.weight$)", "", name)
            module, _, part = plain.removesuffix(".weight").partition(".lora_")
            axis = {"": 0, "B": 0, "embedding_A": 1}.get(part)
            if axis is not None and END_MODULE.search(module) and len(tensor.shape) == 2 and tensor.size_bytes:
                return tensor.shape[axis]
        return None


def is_only_an_adapter(checkpoint: Checkpoint) -> bool:
    names = checkpoint.files.sizes
    whole = (name for name in names if file_kind(name) == "weights" or name.startswith("pytorch_model"))
    return ADAPTER_CONFIG in names and not any("/" not in name for name in whole)


def with_tokenizer_of(base: Checkpoint, own: Checkpoint) -> Checkpoint:
    """Give the base the tokenizer, the settings and the model card that were saved beside an adapter."""
    taken = [name for name in own.files.sizes if file_kind(name) in ("vocabulary", "settings", "notice")]
    dropped = [TEMPLATE_JINJA, TEMPLATE_JSON] if own.chat_template else []
    has_vocabulary = any(file_kind(name) == "vocabulary" for name in taken)
    if has_vocabulary:  # The base's vocabulary files would describe other tokens.
        dropped += [name for name in base.files.sizes if file_kind(name) == "vocabulary"] + list(VOCABULARY_PARTS)
    if "README.md" in taken and b"library_name: peft" in own.files.read("README.md")[:4096]:
        taken.remove("README.md")  # PEFT's stock card would call the merged model an adapter.
    documents = {name: document for name, document in base.documents.items() if name not in dropped}
    template = None if own.chat_template else base.jinja_template or base.tokenizer_config.get("chat_template")
    return replace(
        base,
        files=with_files_of(base.files, own.files, taken, dropped),
        documents=documents | {name: own.documents[name] for name in taken if name in own.documents},
        jinja_template=own.jinja_template or template,
        tokenizer=own.tokenizer if has_vocabulary else base.tokenizer,
    )


def as_merged(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Resize the base's headers to the adapter's vocabulary. Merging changes nothing else in them."""
    rows = adapter.vocabulary
    old = base.layout
    if not rows or not old or rows == old.geometry.vocabulary or "vocab_size" not in base.config:
        return base
    ends = (old.embedding, old.head, old.head.replace(".weight", ".bias"), *old.embedding_copies)
    headers = base.changed_headers(lambda t: [replace(t, shape=(rows, *t.shape[1:])) if t.name in ends else t])
    config = base.config | {"vocab_size": rows}
    resized = replace(base, documents={**base.documents, CONFIG: config}, all_headers=headers)
    try:
        return replace(resized, layout=expected_layout(resized))
    except ValueError:
        return base


def expected_adapter_shapes(adapter: Adapter, layout: Layout) -> dict[str, Shape | None]:
    """Map the tensors of each adapted module to their right shapes, or to None if one fits nothing in the base."""
    config = adapter.config
    stored = adapter.tensors
    ends = (layout.geometry.vocabulary, layout.geometry.hidden)
    whole = {**layout.shapes, "lm_head.weight": ends, layout.head: ends, **dict.fromkeys(layout.embedding_copies, ends)}
    parts = {name: LORA_PART.fullmatch(name.removeprefix(PEFT_PREFIX)) for name in stored}
    adapted = dict.fromkeys(part[1] for part in parts.values() if part)

    expected: dict[str, Shape | None] = {}
    for module in adapted:
        own = layout.body + layout.bare(module) if layout.is_partial else module
        sizes = layout.linears.get(own) or whole.get(f"{module}.weight")
        if sizes is None or len(sizes) != 2:
            continue
        name = PEFT_PREFIX + module
        is_embedding = any(f"{name}.lora_embedding_{half}" in stored for half in "AB")
        first, second = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
        outputs, inputs = sizes[::-1] if is_embedding else sizes
        rank = config.get("r", 8)
        found = stored.get(f"{name}.{first}")
        if config.get("rank_pattern") and found and len(found.shape) == 2 and found.size_bytes:
            rank = found.shape[0]
        expected |= {f"{name}.{first}": (rank, inputs), f"{name}.{second}": (outputs, rank)}
        if config.get("lora_bias"):
            expected[f"{name}.lora_B.bias"] = (outputs,)
        if config.get("use_dora"):
            magnitude = f"{name}.lora_magnitude_vector"
            expected[f"{magnitude}.weight" if f"{magnitude}.weight" in stored else magnitude] = (outputs,)
    for name in stored:
        if name not in expected and layout.known.same_names_in_memory and not RENAMED_IN_MEMORY.search(name):
            expected[name] = whole.get(PEFT_WRAPPER.sub("", name.removeprefix(PEFT_PREFIX)))
    return expected


def own_adapter(own: Checkpoint) -> Adapter:
    return Adapter(own.reading([ADAPTER_FILE] if ADAPTER_FILE in own.files.sizes else []), "its base")


def with_base(
    adapter: Adapter, given: str | None, prepare: Callable[[ModelFiles], ModelFiles] = lambda files: files
) -> tuple[Checkpoint | None, Adapter]:
    """Read the adapter's base model. If that fails, return None and an adapter whose `base_failure` says why."""
    named = adapter.config.get("base_model_name_or_path")
    revision = adapter.config.get("revision")
    name = given or (_beside(adapter.own, named) if isinstance(named, str) else "")
    if not name:
        return None, replace(adapter, base_failure="it names no base model")
    try:
        is_pinned = isinstance(revision, str) and not given and not os.path.exists(name)  # noqa: PTH110 (it never raises)
        files = open_source(name, revision if is_pinned else None)
    except (TunegateError, OSError) as error:
        cause = error.report.errors[0].message if isinstance(error, TunegateError) else str(error.strerror)
        failure = f"its base, {name}, cannot be read. {cause.removesuffix('.')}"
        return None, replace(adapter, base_name=name, base_failure=failure)
    base = read_checkpoint(prepare(files))
    return base, replace(adapter, base_name=name, base_vocabulary=base.geometry.vocabulary)


def _beside(own: Checkpoint, name: str) -> str:
    """Look for a relative base path in the adapter's folder and in the one above, where training often ran."""
    folder = own.files.local_folder
    if folder and own.files.source == "folder" and name and not os.path.exists(name):  # noqa: PTH110
        for parent in (folder, folder.absolute().parent):
            if os.path.isdir(parent / name):  # noqa: PTH112
                return str(parent / name)
    return name

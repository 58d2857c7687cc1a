"""Describes the sizes and the tensors that a model's config implies, whichever names its type uses for them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tunegate.model.weights.headers import without_nesting

MAX_SIZE = 2**31
MAX_LAYERS = 1000
PER_LAYER = "per_layer_config"
RECURRENT_LAYER = re.compile(r"linear_attention|mamba|recurrent")
WITHOUT_ATTENTION = re.compile(r"conv|mlp|moe")
PATTERN_LETTERS = {"M": "mamba", "*": "full_attention", "-": "mlp", "E": "moe"}
MAX_TENSORS = 250_000
OTHER_TOWER = re.compile(r"vision|visual|audio|multi_modal|projector|connector")
PREDICTION_HEAD = re.compile(r"(?<![^.])mtp[._]")


class LayerCache(NamedTuple):
    """Describes what one layer keeps for the tokens that it has read."""

    kv_heads: int
    head_dim: int
    window: int
    """The layer looks back this many tokens. 0 stands for all of them."""


@dataclass(frozen=True)
class Geometry:
    """A model's sizes. 0 stands for a size that the model does not have, or that its config does not give."""

    layers: int = 0
    hidden: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    intermediate: int = 0
    vocabulary: int = 0
    positions: int = 0
    active_experts: int = 0
    expert_width: int = 0
    window: int = 0
    encoder_decoder: bool = False
    caches: tuple[tuple[LayerCache, int], ...] = ()
    """Each kind of key/value cache comes with the number of layers that keep one."""
    latent_size: int = 0
    """With latent attention, an engine can keep this many values for a token and a layer, whatever the heads."""
    state_values: int = 0
    """The layers with linear attention keep this many values for each sequence, whatever its length."""
    state_layers: int = 0
    shared_layers: int = 0
    """This many of the last layers read an earlier layer's cache."""

    @property
    def feed_forward_width(self) -> int:
        """Return how many values one token takes in the widest layer, counting each expert that it is sent to."""
        dense = self.intermediate or 4 * self.hidden
        return max(dense, self.active_experts * (self.expert_width or dense))


def text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the part of a config that describes the language model."""
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def layer_overrides(text: Mapping[str, Any]) -> dict[int, Mapping[str, Any]]:
    """Return the keys that single layers set for themselves."""
    given = text.get(PER_LAYER)
    pairs = given.items() if isinstance(given, dict) else ()
    return {int(n): own for n, own in pairs if re.fullmatch(r"[0-9]{1,6}", str(n)) and isinstance(own, dict)}


def read_size(text: Mapping[str, Any], *keys: str) -> int:
    """Return the first usable size under these keys, or 0."""
    found: list[Any] = [text.get(key) for key in keys]
    numbers = (value for value in found if isinstance(value, int | float) and not isinstance(value, bool))
    return next((int(value) for value in numbers if 0 < value <= MAX_SIZE), 0)


def _listed_layer_types(text: Mapping[str, Any]) -> list[str]:
    if isinstance(letters := text.get("hybrid_override_pattern"), str):
        return [PATTERN_LETTERS.get(letter, "full_attention") for letter in letters[:MAX_LAYERS]]
    listed = text.get("layer_types") or text.get("layers_block_type")
    return list(map(str, listed[:MAX_LAYERS])) if isinstance(listed, list) else []


def _layer_types(text: Mapping[str, Any], layers: int, window: int) -> Iterator[str]:
    listed = _listed_layer_types(text)
    for number in range(1, min(layers, MAX_LAYERS) + 1):
        if number <= len(listed):
            yield listed[number - 1]
        elif interval := read_size(text, "full_attention_interval"):
            yield "linear_attention" if number % interval else "full_attention"
        elif period := read_size(text, "attn_layer_period"):
            yield "full_attention" if (number - 1) % period == read_size(text, "attn_layer_offset") else "mamba"
        else:
            is_windowed = window and number % (read_size(text, "sliding_window_pattern") or MAX_SIZE)
            yield "sliding_attention" if is_windowed else "full_attention"


def _caches(text: Mapping[str, Any], types: list[str], usual: LayerCache) -> Iterator[LayerCache]:
    windows = {"sliding_attention": usual.window, "chunked_attention": read_size(text, "attention_chunk_size")}
    overrides = layer_overrides(text)
    of_full_layers = {}
    if text.get(PER_LAYER) is None:  # Gemma 4 was published with these keys in its place.
        heads = text.get("num_global_key_value_heads") if text.get("attention_k_eq_v", True) else None
        of_full_layers = {"head_dim": text.get("global_head_dim"), "num_key_value_heads": heads}
    for layer, kind in enumerate(types):
        if not RECURRENT_LAYER.match(kind) and not WITHOUT_ATTENTION.match(kind):
            own = overrides.get(layer, of_full_layers if kind == "full_attention" else {})
            kv_heads = read_size(own, "num_key_value_heads")
            head_dim = read_size(own, "head_dim")
            yield LayerCache(kv_heads or usual.kv_heads, head_dim or usual.head_dim, windows.get(kind, 0))


def _state_values(text: Mapping[str, Any], hidden: int) -> int:
    """Count the values in one recurrent layer's state: a gated delta rule's, or else Mamba's."""
    if heads := read_size(text, "linear_num_value_heads"):
        return heads * read_size(text, "linear_key_head_dim") * read_size(text, "linear_value_head_dim")
    width = read_size(text, "mamba_num_heads") * read_size(text, "mamba_head_dim")
    width = width or read_size(text, "mamba_expand") * hidden
    return width * read_size(text, "mamba_d_state", "ssm_state_size")


def read_geometry(config: Mapping[str, Any]) -> Geometry:
    text = text_part(config)
    size = partial(read_size, text)
    layers = size("num_hidden_layers", "n_layer", "num_layers", "n_layers") or len(_listed_layer_types(text))
    hidden = size("hidden_size", "n_embd", "d_model")
    heads = size("num_attention_heads", "n_head", "num_heads", "n_heads")
    shares_one_head = text.get("multi_query") and not text.get("new_decoder_architecture")
    kv_heads = 1 if shares_one_head else size("num_key_value_heads", "num_kv_heads", "n_head_kv") or heads
    latent = size("kv_lora_rank")
    # With latent attention, some classes set head_dim to the rotary part alone.
    head_dim = latent and size("qk_nope_head_dim") + size("qk_rope_head_dim")
    head_dim = head_dim or size("head_dim", "d_kv") or (hidden // heads if heads else 0)
    window = size("sliding_window") if text.get("use_sliding_window", True) else 0
    types = list(_layer_types(text, layers, window))
    shared = min(size("num_kv_shared_layers"), len(types))
    caches = Counter(_caches(text, types[: len(types) - shared], LayerCache(kv_heads, head_dim, window)))
    state_layers = sum(bool(RECURRENT_LAYER.match(kind)) for kind in types)
    return Geometry(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        intermediate=size("block_ff_dim", "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff"),
        vocabulary=size("vocab_size"),
        positions=size("max_position_embeddings", "n_positions", "max_seq_len"),
        active_experts=size("num_experts_per_tok", "top_k_experts"),
        expert_width=size("moe_intermediate_size"),
        window=window,
        encoder_decoder=bool(config.get("is_encoder_decoder")),
        caches=tuple(sorted(caches.items())),
        latent_size=latent and latent + size("qk_rope_head_dim"),
        state_values=state_layers * _state_values(text, hidden),
        state_layers=state_layers,
        shared_layers=shared,
    )


Shape = tuple[int, ...]


class Known(NamedTuple):
    """Holds facts that only a reading of the model's code gives. False means that the fact is not known to hold."""

    exact_linears: bool = False
    """The layout's `linears` are those of PEFT, and `transposed` is right. Otherwise any matrix counts as linear."""
    same_names_in_memory: bool = False
    """Apart from experts and their router, the modules have the names that they have on disk."""
    groups_heads: bool = False
    """The attention heads must divide evenly among the key/value heads."""
    needs_positive_theta: bool = False
    pads_embedding: bool = False
    """The embedding is built with `pad_token_id`, which must then be one of its rows."""
    tested_repairs: bool = False
    """Tests show that no repair of the config changes its meaning."""


# Layouts are compared and hashed by identity, which makes them cheap cache keys.
@dataclass(frozen=True, eq=False)
class Layout:
    shapes: Mapping[str, Shape]
    """The keys are the tensor names that checkpoints use. A tied head is left out."""
    linears: Mapping[str, tuple[int, int]]
    """This maps each linear layer that can be quantized to its numbers of outputs and inputs."""
    prefix: str
    """Names lack this prefix, such as `model.` or `transformer.`, if the model was saved without its head."""
    embedding: str
    head: str
    tied: bool
    geometry: Geometry
    architecture: str
    """This is the name of the model's class in transformers."""
    transposed: bool = False
    """If true, linear layers are stored as inputs by outputs, as in GPT-2."""
    embedding_copies: tuple[str, ...] = ()
    """The embedding may also be stored under these names."""
    is_partial: bool = False
    """If true, a vision tower is left out, because its names change between releases of transformers."""
    formulas: Mapping[str, str] = field(default_factory=dict)
    """These say how some of the shapes follow from the config."""
    has_prediction_head: bool = False
    """If true, the files may also hold a head for multi-token prediction, which only speculative decoding loads."""
    transposed_experts: bool = False
    """If true, each of the fused experts' matrices is inputs by outputs, and PEFT knows that."""
    known: Known = field(default_factory=Known)

    @property
    def body(self) -> str:
        """Return the prefix of the language model's tensors, other than its head."""
        return self.prefix or self.embedding.removesuffix(without_nesting(self.embedding))

    def bare(self, name: str) -> str:
        """Return a name without its prefix, however often a wrapper has repeated that."""
        return without_nesting(name).removeprefix(self.prefix)


def is_expert_stack(name: str, shape: Shape) -> bool:
    """Return whether this tensor holds one matrix for each of a layer's experts."""
    return len(shape) == 3 and "conv" not in name


def linear_layers(shapes: Mapping[str, Shape], embedding: str, head: str) -> dict[str, tuple[int, int]]:
    return {
        name.removesuffix(".weight"): (shape[0], shape[1])
        for name, shape in shapes.items()
        if len(shape) == 2 and name.endswith(".weight") and name not in (embedding, head) and ".embed_" not in name
    }


def wrapped(layout: Layout, body: str, head: str) -> Layout:
    """Return the layout of a language model within a model that also sees, which gives its tensors other prefixes."""

    def renamed(name: str) -> str:
        return head if name == layout.head else body + name.removeprefix(layout.prefix)

    return replace(
        layout,
        shapes={renamed(name): shape for name, shape in layout.shapes.items()},
        linears={renamed(name): sizes for name, sizes in layout.linears.items()},
        formulas={renamed(name): formula for name, formula in layout.formulas.items()},
        prefix="",
        embedding=renamed(layout.embedding),
        head=head,
        is_partial=True,
        known=Known(),
    )

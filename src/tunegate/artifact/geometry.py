"""Reads a model's sizes from its config, whichever names its type uses for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MAX_SIZE = 2**31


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
    window: int = 0
    windowed_layers: int = 0
    encoder_decoder: bool = False


def read_geometry(config: Mapping[str, Any]) -> Geometry:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config

    def size(*keys: str) -> int:
        found: list[Any] = [text.get(key) for key in keys]
        return next((int(value) for value in found if type(value) in (int, float) and 0 < value <= MAX_SIZE), 0)

    layers = size("num_hidden_layers", "n_layer", "num_layers", "n_layers")
    hidden = size("hidden_size", "n_embd", "d_model")
    heads = size("num_attention_heads", "n_head", "num_heads", "n_heads")
    shares_one_head = text.get("multi_query") and not text.get("new_decoder_architecture")
    window = size("sliding_window") if text.get("use_sliding_window", True) else 0
    if isinstance(text.get("layer_types"), list):
        windowed_layers = text["layer_types"].count("sliding_attention")
    else:
        windowed_layers = layers - layers // (size("sliding_window_pattern") or MAX_SIZE)
    return Geometry(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=1 if shares_one_head else size("num_key_value_heads", "num_kv_heads", "n_head_kv") or heads,
        head_dim=size("head_dim", "d_kv") or (hidden // heads if heads else 0),
        intermediate=size("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff"),
        vocabulary=size("vocab_size"),
        positions=size("max_position_embeddings", "n_positions", "max_seq_len"),
        active_experts=size("num_experts_per_tok"),
        window=window,
        windowed_layers=min(windowed_layers, layers) if window else 0,
        encoder_decoder=bool(config.get("is_encoder_decoder")),
    )

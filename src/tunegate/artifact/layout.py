"""The tensors that a config implies, asked of transformers' own model class on the meta device."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MAX_LAYERS = 1000


@dataclass(frozen=True)
class Layout:
    shapes: Mapping[str, tuple[int, ...]]
    """By the names that checkpoints use. A tied head is left out."""
    prefix: str
    """`model.` or `transformer.`: what the names lack in a checkpoint of the model without its head."""
    embedding: str
    head: str
    tied: bool
    layers: int
    attention_heads: int | None
    kv_heads: int | None
    head_dim: int | None
    hidden_size: int | None
    intermediate_size: int | None
    positions: int | None


def meta_model(document: Mapping[str, Any]) -> Any:
    """A model without weights, or None for a type that transformers does not have as a causal language model."""
    import torch
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    model_type = document.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        return None
    config = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(dict(document)))
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    if getattr(config.get_text_config(), "num_hidden_layers", 0) > MAX_LAYERS:
        raise ValueError(f"it has more than {MAX_LAYERS} layers")
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False, attn_implementation="eager")


def expected_layout(document: Mapping[str, Any]) -> Layout | None:
    """None where there is no `meta_model`. Raises ValueError for a bad config."""
    from transformers.core_model_loading import revert_weight_conversion

    try:
        model = meta_model(document)
        if model is None:
            return None
        text = model.config.get_text_config()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        tied = head.weight is embedding.weight
    except Exception as error:
        raise ValueError(f"transformers cannot build a model from it: {' '.join(str(error).split())}") from None

    def stored(tensors: dict[str, Any]) -> dict[str, Any]:
        # transformers 5 renames and fuses some tensors in memory, the experts of a mixture for one.
        return dict(revert_weight_conversion(model, tensors))

    state = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    heads = getattr(text, "num_attention_heads", None)
    return Layout(
        shapes={name: tuple(tensor.shape) for name, tensor in stored(state).items()},
        prefix=f"{model.base_model_prefix}.",
        embedding=next(iter(stored({names[embedding]: embedding.weight}))),
        head=next(iter(stored({names[head]: head.weight}))),
        tied=tied,
        layers=getattr(text, "num_hidden_layers", 0),
        attention_heads=heads,
        kv_heads=_kv_heads(text) or heads,
        head_dim=getattr(text, "head_dim", None),
        hidden_size=getattr(text, "hidden_size", None),
        intermediate_size=_first(text, "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
        positions=getattr(text, "max_position_embeddings", None),
    )


def _first(config: Any, *keys: str) -> int | None:
    return next((value for key in keys if isinstance(value := getattr(config, key, None), int)), None)


def _kv_heads(config: Any) -> int | None:
    # Falcon's old layout has one such head under multi_query, whatever num_kv_heads says.
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        return 1
    return _first(config, "num_key_value_heads", "num_kv_heads")

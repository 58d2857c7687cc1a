"""Gets the layout of a model type that has no layout file, by building it with transformers on the meta device."""

import copy
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from tunegate.artifact.geometry import read_geometry
from tunegate.artifact.layout import MAX_LAYERS, MAX_TENSORS, Layout

UNBUILDABLE = "transformers cannot build a model from it"
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def has_transformers() -> bool:
    return all(find_spec(module) for module in ("torch", "transformers"))


def _check_size(document: Mapping[str, Any]) -> None:
    """Refuse huge numbers of layers or experts before transformers tries to build them."""
    layers = [n for key, n in document.items() if key.endswith(("layers", "_layer", "depth")) and isinstance(n, int)]
    experts = [n for key in EXPERT_COUNTS if isinstance(n := document.get(key), int)]
    if max(layers, default=0) > MAX_LAYERS:
        raise ValueError(f"it has more than {MAX_LAYERS} layers")
    if 3 * max(layers, default=1) * max(experts, default=0) > MAX_TENSORS:
        raise ValueError(f"it implies more than {MAX_TENSORS:,} tensors")
    for part in document.values():
        if isinstance(part, dict):
            _check_size(part)


def meta_model(document: Mapping[str, Any]) -> Any:
    """Build the model without weights. Return None if transformers has no language model of this type."""
    import torch
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    model_type = document.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        return None
    config = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(dict(document)))
    auto = AutoModelForSeq2SeqLM if getattr(config, "is_encoder_decoder", False) else AutoModelForCausalLM
    if type(config) not in auto._model_mapping:
        return None
    with torch.device("meta"):
        return auto.from_config(config, trust_remote_code=False, attn_implementation="eager")


def layout_from_transformers(document: Mapping[str, Any]) -> Layout | None:
    """Return the layout, or None if transformers has no language model of this type. A bad config raises ValueError."""
    _check_size(document)
    from transformers.core_model_loading import revert_weight_conversion

    try:
        model = meta_model(document)
        if model is None:
            return None
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        tied = head.weight is embedding.weight
    except Exception as error:
        raise ValueError(f"{UNBUILDABLE}: {' '.join(str(error).split())}") from None

    def stored(tensors: dict[str, Any]) -> dict[str, Any]:
        # transformers 5 renames and fuses some tensors in memory, the experts of a mixture for one.
        return dict(revert_weight_conversion(model, tensors))

    state = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    shapes = {name: tuple(tensor.shape) for name, tensor in stored(state).items()}
    embedding_name, head_name = (next(iter(stored({names[end]: end.weight}))) for end in (embedding, head))
    text = model.config.get_text_config()
    sizes = text.to_dict() | {name: getattr(text, name, None) for name in text.attribute_map}
    return Layout(
        shapes=shapes,
        linears={
            name.removesuffix(".weight"): (shape[0], shape[1])
            for name, shape in shapes.items()
            if len(shape) == 2 and name.endswith(".weight") and name not in (embedding_name, head_name)
        },
        prefix=f"{model.base_model_prefix}.",
        embedding=embedding_name,
        head=head_name,
        tied=tied,
        geometry=read_geometry(sizes | {"is_encoder_decoder": document.get("is_encoder_decoder")}),
        architecture=type(model).__name__,
        embedding_copies=tuple(
            name
            for name, source in model.all_tied_weights_keys.items()
            if source == names[embedding] != name != names[head]
        ),
    )

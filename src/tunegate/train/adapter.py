"""Turns the options of `train.lora` into PEFT's config for one model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunegate.artifact.adapter import ADAPTER_FILE
from tunegate.artifact.layout import OTHER_TOWER


def towers(model: Any) -> list[str]:
    """Name the parts of a model that read images or sound. Text never reaches them, so they are not trained."""
    if model.config.get_text_config() is model.config:
        return []
    names = (name for name, _ in model.named_modules() if OTHER_TOWER.search(name))
    return [name for name in names if not OTHER_TOWER.search(name.rpartition(".")[0])]


def unfit_layers(model: Any) -> list[str]:
    """Name the linear layers that return more than their output, as some routers do. LoRA would crash on them."""
    import torch

    def returns_more(layer: Any) -> bool:
        stand_ins = {name: torch.empty_like(tensor, device="meta") for name, tensor in layer.named_parameters()}
        row = torch.empty(1, layer.in_features, device="meta", dtype=layer.weight.dtype)
        return not isinstance(torch.func.functional_call(layer, stand_ins, row), torch.Tensor)

    own_layers = (
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and type(layer).__module__.startswith("transformers.models.")
    )
    return [name for name, layer in own_layers if returns_more(layer)]


def lora_config(model: Any, options: Mapping[str, Any]) -> Any:
    from peft import LoraConfig

    left_out = towers(model) + (unfit_layers(model) if options.get("target_modules") == "all-linear" else [])
    if not left_out:
        return LoraConfig(**options)
    given = options.get("exclude_modules") or []
    patterns = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in given]
    patterns += [rf"{re.escape(name)}(\..*)?" for name in left_out]
    return LoraConfig(**{**options, "exclude_modules": "|".join(f"(?:{pattern})" for pattern in patterns)})


def with_earlier_weights(model: Any, config: Any, folder: Path) -> Any:
    """Add the adapter, with the weights of an earlier one. The plan has checked that the two have the same tensors."""
    from peft import get_peft_model, set_peft_model_state_dict
    from safetensors.torch import load_file

    adapted = get_peft_model(model, config)
    # A rank that holds no weights yet gets them from the first.
    if not next(model.parameters()).is_meta:
        set_peft_model_state_dict(adapted, load_file(folder / ADAPTER_FILE))
    return adapted

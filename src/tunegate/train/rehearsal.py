"""Applies the LoRA settings to the model on the meta device, so that `plan` finds what would stop the trainer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tunegate.artifact.layout import Shape
from tunegate.artifact.meta_model import meta_model
from tunegate.config.defaults import LORA_DEFAULTS
from tunegate.core.errors import ConfigError
from tunegate.train.adapter import lora_config, unfit_layers


class AdapterFit(NamedTuple):
    """What an adapter will train."""

    parameters: int
    unties_head: bool
    trained_head_rows: set[int] | None
    """The ids of the tokens whose rows in the output head are trained, or None if all of them are."""
    config: Mapping[str, Any] = {}
    shapes: Mapping[str, Shape] = {}
    """These, and the config, are what the trainer will save."""


def fit_adapter(config: Mapping[str, Any], lora: Mapping[str, Any]) -> AdapterFit:
    """Return what the adapter would train, or raise ConfigError if it does not fit the model."""
    from peft import get_peft_model, get_peft_model_state_dict

    model = meta_model(config)
    layers = sorted({name.rpartition(".")[2] for name, module in model.named_modules() if _has_matrix(module)})
    remedy = f"Correct the options. This model's layers are named: {', '.join(layers)}."
    original_layers = (model.get_input_embeddings(), model.get_output_embeddings())
    unfit = unfit_layers(model)
    try:
        adapted = get_peft_model(model, lora_config(model, LORA_DEFAULTS | dict(lora)), low_cpu_mem_usage=True)
    except (ValueError, TypeError, RuntimeError) as error:
        message = f"PEFT cannot fit this adapter: {' '.join(str(error).split())[:300]}"
        raise ConfigError.of("config.invalid", "train.lora", message, remedy) from None
    if hasattr(model.get_output_embeddings(), "lora_A"):
        message = "TRL does not train LoRA on the output head."
        raise ConfigError.of("config.invalid", "train.lora.target_modules", message, "List it in modules_to_save.")
    if crashing := [name for name in unfit if hasattr(model.get_submodule(name), "lora_A")]:
        message = f"{crashing[0]} is a router that returns several tensors, and LoRA cannot wrap it."
        raise ConfigError.of("config.invalid", "train.lora.target_modules", message, "Leave it out.")
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tokens = getattr(head, "token_adapter", None)
    rows = tokens.token_indices["default"] if tokens else ()
    unties_head = (embedding, head) != original_layers and not (tokens and tokens.tied_adapter)
    saved = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    return AdapterFit(
        trained,
        unties_head,
        None if hasattr(head, "modules_to_save") and not rows else set(rows),
        adapted.peft_config["default"].to_dict(),
        {name: tuple(tensor.shape) for name, tensor in saved.items()},
    )


def _has_matrix(module: Any) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2

"""Applies the LoRA settings to the model on the meta device, so that `plan` finds what would stop the trainer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tunegate.artifact.meta_model import meta_model
from tunegate.config.defaults import LORA_DEFAULTS
from tunegate.core.errors import ConfigError


class AdapterFit(NamedTuple):
    """What an adapter will train."""

    parameters: int
    unties_head: bool
    trained_head_rows: set[int] | None
    """The ids of the tokens whose rows in the output head are trained, or None if all of them are."""


def fit_adapter(config: Mapping[str, Any], lora: Mapping[str, Any]) -> AdapterFit:
    """Return what the adapter would train, or raise ConfigError if it does not fit the model."""
    from peft import LoraConfig, get_peft_model

    model = meta_model(config)
    layers = sorted({name.rpartition(".")[2] for name, module in model.named_modules() if _has_matrix(module)})
    remedy = f"Correct the options. This model's layers are named: {', '.join(layers)}."
    original_layers = (model.get_input_embeddings(), model.get_output_embeddings())
    try:
        get_peft_model(model, LoraConfig(**LORA_DEFAULTS | dict(lora)), low_cpu_mem_usage=True)
    except (ValueError, TypeError, RuntimeError) as error:
        message = f"PEFT cannot fit this adapter: {' '.join(str(error).split())[:300]}"
        raise ConfigError.of("config.invalid", "train.lora", message, remedy) from None
    if hasattr(model.get_output_embeddings(), "lora_A"):
        message = "TRL does not train LoRA on the output head."
        raise ConfigError.of("config.invalid", "train.lora.target_modules", message, "List it in modules_to_save.")
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tokens = getattr(head, "token_adapter", None)
    rows = tokens.token_indices["default"] if tokens else ()
    unties_head = (embedding, head) != original_layers and not (tokens and tokens.tied_adapter)
    return AdapterFit(trained, unties_head, None if hasattr(head, "modules_to_save") and not rows else set(rows))


def _has_matrix(module: Any) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2

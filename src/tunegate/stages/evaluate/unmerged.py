"""Applies a plain LoRA adapter to a loaded base and takes it off again, so that the base is loaded once for all."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from tunegate.model.lora.adapter import ADAPTER_FILE, END_MODULE, PEFT_PREFIX, PLAIN_PARTS
from tunegate.model.lora.adapter_config import rank_and_scale
from tunegate.model.storage.files import ADAPTER_CONFIG

Factors = dict[torch.nn.Module, tuple[torch.Tensor, torch.Tensor]]


def _factors(model: Any, adapter: Path) -> Factors | None:
    """Return each layer's two matrices, or None if the adapter holds anything but those of inner linear layers."""
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    tensors = load_file(adapter / ADAPTER_FILE)
    factors: Factors = {}
    for name, layer in model.named_modules():
        names = [f"{PEFT_PREFIX}{name}.{part}" for part in PLAIN_PARTS]
        if isinstance(layer, torch.nn.Linear) and not END_MODULE.search(name) and tensors.keys() >= set(names):
            down, up = (tensors.pop(each).to(layer.weight.device, torch.float32) for each in names)
            scaled = up * rank_and_scale(config, name)[1]
            factors[layer] = (down.T.to(layer.weight.dtype), scaled.T.to(layer.weight.dtype))
    is_offloaded = any(layer.weight.is_meta for layer in factors)
    return None if tensors or is_offloaded or config.get("target_parameters") else factors


@contextmanager
def adapted(model: Any, adapter: Path | None, settings: Path) -> Iterator[bool]:
    """Make the base answer as the model whose small files are in `settings`. Yield whether that could be done."""
    factors = _factors(model, adapter) if adapter else {}
    unused = set(factors or ())

    def add(down: torch.Tensor, up: torch.Tensor, layer: Any, inputs: Any, result: torch.Tensor) -> torch.Tensor:
        unused.discard(layer)
        return result.add_(inputs[0] @ down @ up)

    with ExitStack() as stack:
        stack.callback(setattr, model, "generation_config", model.generation_config)
        if (settings / GENERATION_CONFIG_NAME).exists():
            model.generation_config = GenerationConfig.from_pretrained(settings)
        else:
            config = AutoConfig.from_pretrained(settings, trust_remote_code=False)
            model.generation_config = GenerationConfig.from_model_config(config)
        for layer, matrices in (factors or {}).items():
            stack.enter_context(layer.register_forward_hook(partial(add, *matrices)))
        # A model's code may read a layer's weight without calling the layer, and so miss the adapter.
        if unused:
            model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=model.device))
        yield factors is not None and not unused

"""Merges a LoRA adapter into its base, with PEFT. The whole model is held in memory."""

from pathlib import Path
from typing import Any

from tunegate.errors import StageFailed


def untie_head(model: Any) -> bool:
    """Gives a tied head its own copy of the embedding. Returns whether it was tied."""
    import torch

    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head.weight is not embedding.weight:
        return False
    head.weight = torch.nn.Parameter(embedding.weight.detach().clone())
    model.config.tie_word_embeddings = False
    return True


def merge_adapter(base: Path, adapter: Path, out: Path, *, keep_head: bool) -> bool:
    """Saves the merged model into `out`. Returns whether its head is still tied to its embedding."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(base, dtype="auto", use_safetensors=True, trust_remote_code=False)
    # An update to one of the two must not reach the other: in training it did not.
    was_tied = untie_head(model)
    try:
        merged = PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload(safe_merge=True)
    except (ValueError, RuntimeError) as error:
        message = f"PEFT cannot merge it: {' '.join(str(error).split())[:300]}"
        raise StageFailed.of("export.merge", adapter, message, "Train the adapter again on this base model.") from None

    head, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
    tied = was_tied and not keep_head and torch.equal(head.weight, embedding.weight)
    if tied:
        head.weight = embedding.weight
        merged.config.tie_word_embeddings = True
    # Only the weights are kept from this save, and it would refuse some generation configs that models ship with.
    merged.generation_config = GenerationConfig()
    merged.save_pretrained(out, max_shard_size="5GB")
    return bool(tied)

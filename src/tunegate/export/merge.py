"""Merges a LoRA adapter into its base, with PEFT. The whole model is held in memory."""

from pathlib import Path

from tunegate.errors import StageFailed


def merge_adapter(base: Path, adapter: Path, out: Path, *, keep_head: bool) -> bool:
    """Saves the merged model into `out`. Returns whether its head is still tied to its embedding."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(base, dtype="auto", use_safetensors=True, trust_remote_code=False)
    was_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    if was_tied:
        # An update to one of the two must not reach the other: in training it did not.
        model.get_output_embeddings().weight = torch.nn.Parameter(model.get_input_embeddings().weight.detach().clone())
        model.config.tie_word_embeddings = False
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

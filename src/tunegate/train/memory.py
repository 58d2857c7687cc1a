"""Estimates the memory that training needs on one device. docs/aws.md describes the method."""

from dataclasses import dataclass
from typing import Any

from tunegate.artifact.checkpoint import Checkpoint
from tunegate.engines.instances import GIB

# A trained parameter needs four float32 values: the weight, its gradient and Adam's two moments.
TRAINED_BYTES = 16
NF4_BYTES = 0.52
OVERHEAD_BYTES = 1.5 * GIB
LOGIT_ROWS = 1024  # TRL computes the loss in chunks, and never holds all the logits.


@dataclass(frozen=True)
class TrainingMemory:
    weights_bytes: float
    optimizer_bytes: float
    activations_bytes: float
    loading_bytes: float = 0
    """The peak while loading for QLoRA, when each GPU quantizes the whole base model before it is sharded."""
    overhead_bytes: float = OVERHEAD_BYTES

    @property
    def required_bytes(self) -> float:
        training = self.weights_bytes + self.optimizer_bytes + self.activations_bytes
        return max(training, self.loading_bytes) + self.overhead_bytes


def estimate_training(
    base: Checkpoint, method: str, trained: int, sft: dict[str, Any], longest_tokens: int, ranks: int, value_bytes: int
) -> TrainingMemory:
    """Estimate the memory of one of `ranks` devices. `trained` is the number of trainable parameters."""
    model = base.geometry
    counts = base.parameter_counts
    layer = counts.in_layers / max(1, model.layers)
    packed_bytes = NF4_BYTES if method == "qlora" else value_bytes
    frozen = 0 if method == "full" else counts.in_layers * packed_bytes + counts.others * value_bytes
    # FSDP holds the embeddings and two layers whole, and in full training their gradients too.
    copies = 2 if method == "full" else 1
    gathered = (counts.others * value_bytes + 2 * layer * packed_bytes) * copies if ranks > 1 else 0

    length = sft["max_length"] if sft.get("packing") and sft["max_length"] else longest_tokens
    tokens = sft.get("per_device_train_batch_size", 8) * length
    feed_forward = max(1, model.active_experts) * (model.intermediate or 4 * model.hidden)
    in_one_layer = tokens * (10 * model.hidden + 4 * feed_forward) * value_bytes
    recomputes = all(sft.get(key) is not False for key in ("gradient_checkpointing", "activation_checkpointing"))
    kept = tokens * model.hidden * value_bytes * model.layers + 2 * in_one_layer
    logits = min(tokens, LOGIT_ROWS) * model.vocabulary * 8
    return TrainingMemory(
        weights_bytes=frozen / ranks + gathered,
        optimizer_bytes=trained * TRAINED_BYTES / ranks,
        activations_bytes=(kept if recomputes else in_one_layer * model.layers) + logits,
        loading_bytes=frozen if method == "qlora" else 0,
    )

"""Finds values in a config that give the right tensors, and that a loader refuses all the same."""

from collections.abc import Mapping
from typing import Any

from tunegate.artifact import meta_model
from tunegate.artifact.geometry import text_part
from tunegate.artifact.layout import Layout
from tunegate.artifact.rope import old_rope_keys

ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
POSITION_KEYS = ("max_position_embeddings", "n_positions")
# A test holds these to transformers' own list, which cannot be imported without torch.
ACTIVATIONS = frozenset(
    {
        "gelu",
        "gelu_10",
        "gelu_fast",
        "gelu_new",
        "gelu_python",
        "gelu_pytorch_tanh",
        "gelu_python_tanh",
        "gelu_accurate",
        "hardswish",
        "laplace",
        "leaky_relu",
        "linear",
        "mish",
        "quick_gelu",
        "relu",
        "relu2",
        "relu6",
        "sigmoid",
        "silu",
        "sqrtsoftplus",
        "swish",
        "tanh",
        "prelu",
        "xielu",
    }
)


def check_values(config: Mapping[str, Any], layout: Layout) -> None:
    """Raise ValueError for a value with which the model cannot be built, or could answer nothing."""
    text = text_part(config)
    theta = {**text, **old_rope_keys(text)}.get("rope_theta") if layout.is_hand_written else None
    sizes = {key: text.get(key) for key in POSITION_KEYS if layout.geometry.caches} | {"rope_theta": theta}
    for key, value in sizes.items():
        if isinstance(value, int | float) and not value > 0:
            raise ValueError(f"{key} is {value}, and must be above 0")
    if (doubt := _doubt(text, layout)) and _is_refused(config, layout):
        raise ValueError(f"{meta_model.UNBUILDABLE}: {doubt}")


def _doubt(text: Mapping[str, Any], layout: Layout) -> str | None:
    pad, rows = text.get("pad_token_id"), layout.geometry.vocabulary
    if isinstance(pad, int) and rows and not -rows <= pad < rows and "embed_tokens" in layout.embedding:
        return f"pad_token_id is {pad}, and the vocabulary ends at {rows - 1}"
    for key in ACTIVATION_KEYS:
        if isinstance(name := text.get(key), str) and name not in ACTIVATIONS:
            return f"{key} is {name!r:.40}, which is no known activation"
    return None


def _is_refused(config: Mapping[str, Any], layout: Layout) -> bool:
    """Ask transformers where it is installed, because some model types never read the doubtful value."""
    if not meta_model.has_transformers():
        return layout.is_hand_written
    try:
        meta_model.layout_from_transformers(config)
    except ValueError:
        return True
    return False

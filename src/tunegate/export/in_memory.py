"""Renames the tensors of a raw state dict from the names that transformers 5 uses in memory to those it saves."""

import re
from collections.abc import Iterator
from dataclasses import replace

from tunegate.artifact.checkpoint import Checkpoint
from tunegate.artifact.headers import Tensor
from tunegate.artifact.layout import Layout
from tunegate.artifact.names import unwrap

RENAMED = (
    (r"\.mlp\.(gate|experts)\b", r".block_sparse_moe.\1"),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^model\.language_model\.", "model."),
    (r"^model\.(vision_tower|multi_modal_projector)\.", r"\1."),
    (r"^model\.vision_tower\.(?!vision_model)", "vision_tower.vision_model."),
)
EXPERT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
FUSED = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)")


def possible_disk_names(name: str, layout: Layout) -> list[str]:
    """Return the names that a module or a tensor may have in a saved model."""
    head = layout.head.removesuffix(".weight")
    renamed = (re.sub(old, new, name) for old, new in (*RENAMED, (r"^lm_head\b", head)))
    return list(dict.fromkeys([name, layout.prefix + name, *renamed]))


def with_disk_names(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with the tensor names of a saved model, and with fused experts split apart.

    Only the headers change, because each expert's matrix is a contiguous range of the fused tensor's bytes.
    """
    layout = checkpoint.layout
    if layout is None:
        return checkpoint
    headers = {
        file: replace(header, tensors=tuple(part for tensor in header.tensors for part in _on_disk(tensor, layout)))
        for file, header in checkpoint.all_headers.items()
    }
    is_same = all(header.tensors == checkpoint.all_headers[file].tensors for file, header in headers.items())
    return checkpoint if is_same else replace(checkpoint, all_headers=headers)


def _on_disk(tensor: Tensor, layout: Layout) -> Iterator[Tensor]:
    """Yield the tensor under its saved name, or one tensor for each expert's matrix if it holds fused experts."""
    plain = unwrap(tensor.name)[0]
    known = (name for name in possible_disk_names(plain, layout) if name in layout.shapes or name == layout.head)
    fused = FUSED.fullmatch(plain) if len(tensor.shape) == 3 and tensor.size_bytes else None
    for module in possible_disk_names(fused[1], layout) if fused else ():
        assert fused is not None
        for gate, up, down in EXPERT_NAMES:
            endings = [down] if fused[2] == "down_proj" else [gate, up]
            if f"{module}.0.{gate}.weight" in layout.shapes and tensor.shape[1] % len(endings) == 0:
                names = [f"{module}.{expert}.{end}.weight" for expert in range(tensor.shape[0]) for end in endings]
                shape = (tensor.shape[1] // len(endings), tensor.shape[2])
                size = tensor.size_bytes // len(names)
                for number, name in enumerate(names):
                    yield Tensor(name, tensor.file, tensor.dtype, shape, tensor.offset_bytes + number * size, size)
                return
    name = next(known, plain)
    yield tensor if name in (plain, layout.prefix + plain) else replace(tensor, name=name)

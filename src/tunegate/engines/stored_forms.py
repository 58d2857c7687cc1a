"""Adapts a layout to the other forms in which some engines accept the same weights."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from tunegate.artifact.layout import Layout, Shape

EXPERT_MATRIX = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")


def with_fused_experts(layout: Layout, stored: Collection[str]) -> Layout:
    """Expect a layer's experts in two tensors, as transformers 5 holds them, where the checkpoint has them so."""
    shapes: dict[str, Shape] = {}
    experts: Counter[str] = Counter()
    for name, shape in layout.shapes.items():
        match = EXPERT_MATRIX.fullmatch(name)
        if not match or f"{match[1]}.gate_up_proj" not in stored:
            shapes[name] = shape
        elif match[2] == "down":
            experts[match[1]] += 1
            hidden, width = shape
            shapes[f"{match[1]}.gate_up_proj"] = (experts[match[1]], 2 * width, hidden)
            shapes[f"{match[1]}.down_proj"] = (experts[match[1]], hidden, width)
    return replace(layout, shapes=shapes) if experts else layout


def stored_prefix(layout: Layout, renamed: Mapping[str, str | None], stored: Collection[str]) -> tuple[str, str] | None:
    """Return a prefix of the layout and the one that the checkpoint has in its place, if the engine renames that."""
    for old, new in renamed.items():
        if new and layout.embedding.startswith(new) and old + layout.embedding.removeprefix(new) in stored:
            return new, old
    return None

"""Describes the tensors that a model's config implies."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from tunegate.artifact.geometry import Geometry

MAX_LAYERS = 1000
MAX_TENSORS = 250_000
OTHER_TOWER = re.compile(r"vision|visual|audio|multi_modal|projector|connector")

Shape = tuple[int, ...]


# Layouts are compared and hashed by identity, which makes them cheap cache keys.
@dataclass(frozen=True, eq=False)
class Layout:
    shapes: Mapping[str, Shape]
    """The keys are the tensor names that checkpoints use. A tied head is left out."""
    linears: Mapping[str, tuple[int, int]]
    """This maps each linear layer that can be quantized to its numbers of outputs and inputs."""
    prefix: str
    """Names lack this prefix, such as `model.` or `transformer.`, if the model was saved without its head."""
    embedding: str
    head: str
    tied: bool
    geometry: Geometry
    architecture: str
    """This is the name of the model's class in transformers."""
    transposed: bool = False
    """If true, linear layers are stored as inputs by outputs, as in GPT-2."""
    embedding_copies: tuple[str, ...] = ()
    """The embedding may also be stored under these names."""
    is_partial: bool = False
    """If true, a vision tower is left out, because its names change between releases of transformers."""
    formulas: Mapping[str, str] = field(default_factory=dict)
    """These say how each shape follows from the config. A layout that transformers supplied has none."""


def language_part(layout: Layout, stored: Collection[str]) -> Layout | None:
    """Keep only the language part of a multimodal model. Return None if the checkpoint names that part differently."""
    outer = next((start for start in ("", "language_model.") if start + layout.embedding in stored), None)
    if outer is None and stored:
        return None
    outer = outer or ""
    return replace(
        layout,
        shapes={outer + name: shape for name, shape in layout.shapes.items() if not OTHER_TOWER.search(name)},
        linears={outer + name: sizes for name, sizes in layout.linears.items() if not OTHER_TOWER.search(name)},
        prefix="",
        embedding=outer + layout.embedding,
        head=outer + layout.head,
        is_partial=True,
    )

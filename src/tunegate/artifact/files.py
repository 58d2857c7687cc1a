"""A model's files, by their names relative to its root, and what kind each is."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

# The first match wins.
KINDS = {
    "checkpoint": r"(.*/)?(checkpoint-\d+|global_step\d+|pytorch_model_fsdp_\d+|optimizer_\d+)/.*|trainer_state\.json",
    "pickle": r".*\.(bin|pt|pth|pkl|pickle|ckpt)",
    "code": r".*\.(py|pyc|sh|ipynb)|(.*/)?requirements?\.txt",
    "other": r".*/.*",
    "adapter": r"adapter_(config\.json|model\.safetensors)",
    "weights": r".*\.safetensors",
    "index": r"model\.safetensors\.index\.json",
    "config": r"config\.json",
    "vocabulary": r"tokenizer\.json|tokenizer\.model|spiece\.model|vocab\.json|vocab\.txt",
    "settings": r"(generation_config|tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json"
    r"|chat_template\.jinja|merges\.txt",
    "notice": r"(?i:(readme|licen[cs]e|notice|use_policy)(\.md|\.txt)?)",
}


def file_kind(name: str) -> str:
    return next((kind for kind, pattern in KINDS.items() if re.fullmatch(pattern, name, re.DOTALL)), "other")


@dataclass(frozen=True)
class ModelFiles:
    label: str
    sizes: Mapping[str, int]
    open: Callable[[str], BinaryIO]
    folder: Path
    """Holds at least the small files."""
    commit: str | None = None

    def read(self, name: str) -> bytes:
        with self.open(name) as stream:
            return stream.read()


def open_folder(folder: Path) -> ModelFiles:
    """Links to files are followed, as the Hub's cache consists of them."""
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    sizes = {
        name.as_posix(): (folder / name).stat().st_size for name in names if name.parts[0] not in (".git", ".cache")
    }
    return ModelFiles(str(folder), sizes, lambda name: (folder / name).open("rb"), folder)

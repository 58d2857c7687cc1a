"""Runs `transformers serve` for text alone.

For a model that also sees, that server would load the processor, which needs torchvision and may have another template.
"""

from typing import Any

from transformers import AutoTokenizer
from transformers.cli.serving import model_manager
from transformers.cli.transformers import app


def _tokenizer(_manager: Any, model_and_revision: str, **_: Any) -> Any:
    return AutoTokenizer.from_pretrained(model_manager.split_revision(model_and_revision)[0], trust_remote_code=False)


def main() -> None:
    model_manager.ModelManager._load_processor = _tokenizer
    app()

"""Everything about a model that can be read without its weights."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from tunegate.artifact.files import ModelFiles
from tunegate.artifact.headers import Header, Tensor, read_header
from tunegate.artifact.layout import Layout, expected_layout
from tunegate.facts.tables import Unreadable

CONFIG = "config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE_JSON = "chat_template.json"
TEMPLATE_JINJA = "chat_template.jinja"
TOKENIZER = "tokenizer.json"
DOCUMENTS = (CONFIG, TOKENIZER_CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, TEMPLATE_JSON)
MAX_DOCUMENT_BYTES = 256 << 20

Document = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    files: ModelFiles
    documents: Mapping[str, Document]
    jinja_template: str | None
    tokenizer: Any
    """The `tokenizers.Tokenizer` of tokenizer.json, or None."""
    headers: Sequence[Header]
    layout: Layout | None
    """None where the config does not tell what tensors there should be."""
    unreadable: Sequence[Unreadable]

    @property
    def config(self) -> Document:
        return self.documents.get(CONFIG, {})

    @property
    def tokenizer_config(self) -> Document:
        return self.documents.get(TOKENIZER_CONFIG, {})

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", ""))

    @cached_property
    def tensors(self) -> dict[str, list[Tensor]]:
        """Every stored copy of each tensor."""
        by_name: dict[str, list[Tensor]] = {}
        for header in self.headers:
            for tensor in header.tensors:
                by_name.setdefault(tensor.name, []).append(tensor)
        return by_name

    @property
    def chat_template(self) -> Any:
        """The one that transformers 5, and so training, uses."""
        return self.jinja_template or self.tokenizer_config.get("chat_template")

    @property
    def eos_token_id(self) -> int | None:
        token = self.tokenizer_config.get("eos_token") or self.documents.get(SPECIAL_TOKENS, {}).get("eos_token")
        text = token.get("content") if isinstance(token, dict) else token
        return self.tokenizer.token_to_id(text) if self.tokenizer and isinstance(text, str) else None

    @property
    def stop_token_ids(self) -> list[int]:
        """Where transformers stops generating."""
        declared = self.documents.get(GENERATION_CONFIG, self.config).get("eos_token_id")
        return [token for token in (declared if isinstance(declared, list) else [declared]) if isinstance(token, int)]


def read_checkpoint(files: ModelFiles, weight_files: Sequence[str]) -> Checkpoint:
    """Never raises for a bad file: `unreadable` names it and the cause."""
    unreadable: list[Unreadable] = []

    def attempt(name: str, parse: Any) -> Any:
        try:
            if name not in weight_files and files.sizes[name] > MAX_DOCUMENT_BYTES:
                raise ValueError(f"it is larger than {MAX_DOCUMENT_BYTES >> 20} MiB")
            with files.open(name) as stream:
                return parse(stream)
        except (OSError, ValueError, RecursionError) as error:
            unreadable.append(Unreadable(name, str(error)))
            return None

    def optional(name: str, parse: Any) -> Any:
        return attempt(name, lambda stream: parse(stream.read().decode())) if name in files.sizes else None

    documents = {name: document for name in DOCUMENTS if (document := optional(name, _document)) is not None}
    headers = []
    for name in weight_files:
        if name not in files.sizes:
            unreadable.append(Unreadable(name, "the index names it, but it is not there"))
        elif header := attempt(name, lambda stream, name=name: read_header(name, stream)):
            headers.append(header)
    layout = None
    try:
        layout = expected_layout(documents[CONFIG]) if CONFIG in documents else None
    except ValueError as error:
        unreadable.append(Unreadable(CONFIG, str(error)))
    template, tokenizer = optional(TEMPLATE_JINJA, str), optional(TOKENIZER, _tokenizer)
    return Checkpoint(files, documents, template, tokenizer, headers, layout, unreadable)


def _document(text: str) -> Document:
    document = json.loads(text)
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    return document


def _tokenizer(text: str) -> Any:
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(str(error)) from None

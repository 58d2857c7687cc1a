"""Reads from a tokenizer.json what the checks need."""

import copy
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

PAIRED_MERGES = "merges as pairs"
# Newer releases of tokenizers write these forms and older ones cannot parse them. A token cannot match a pattern,
# because the quotes inside it are escaped.
NEWER_FORMS = {
    PAIRED_MERGES: re.compile(r'"merges"\s*:\s*\[\s*\['),
    "a Metaspace step without add_prefix_space": re.compile(
        r'\{(?![^{}]{0,300}"add_prefix_space")[^{}]{0,300}"type"\s*:\s*"Metaspace"'
    ),
}


@dataclass(frozen=True)
class TokenizerFile:
    backend: Any
    """This is a `tokenizers.Tokenizer`."""
    newer_forms: tuple[str, ...]

    @cached_property
    def with_joined_merges(self) -> "TokenizerFile":
        older = copy.copy(self)  # Unlike `dataclasses.replace`, this keeps the cached properties.
        object.__setattr__(older, "newer_forms", tuple(form for form in self.newer_forms if form != PAIRED_MERGES))
        return older

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder().items()
        return {token_id: token.content for token_id, token in added if token.special}

    @cached_property
    def ordinary_size(self) -> int:
        """Return one more than the highest id of a token that is not special."""
        ids: Iterable[int] = range(self.backend.get_vocab_size(with_added_tokens=False))
        # Ids nearly always count up from 0, and confirming that is much faster than copying the vocabulary.
        if None in map(self.backend.model.id_to_token, ids):
            ids = self.backend.get_vocab().values()
        else:
            ids = itertools.chain(ids, self.backend.get_added_tokens_decoder())
        return int(max((token_id for token_id in ids if token_id not in self.special_tokens), default=-1)) + 1


def parse_tokenizer(text: str) -> TokenizerFile:
    try:
        backend = Tokenizer.from_str(text)
    except BaseException as error:  # A panic in the library's Rust code is not an Exception.
        if isinstance(error, KeyboardInterrupt):
            raise
        raise ValueError(f"it is not a tokenizer ({error})") from None
    return TokenizerFile(backend, tuple(name for name, form in NEWER_FORMS.items() if form.search(text)))

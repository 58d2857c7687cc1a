"""Reads the vocabulary of a BPE tokenizer.json without building the tokenizer.

Building one of Llama 3's size takes the tokenizers library half a second and 200 MB. This module accepts only a file
that the library would accept too, and leaves any other to the library, which then says what is wrong with it.
"""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any

from pydantic_core import from_json
from tokenizers import Tokenizer


def read_bpe(text: str, *, has_paired_merges: bool = False) -> tuple[dict[str, int], dict[int, str]] | None:
    """Return the id of every token and the special tokens by id, or None if the library has to read the file."""
    try:
        # Pairs repeat their tokens, so sharing equal strings saves memory. Otherwise it only costs time.
        document = from_json(text, allow_inf_nan=False, cache_strings=has_paired_merges)
        model = document["model"]
        ids = model["vocab"]
        if model["type"] != "BPE" or model.get("continuing_subword_prefix"):
            return None
        if not (_has_plain_ids(ids) and _has_valid_merges(model["merges"], ids)):
            return None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None

    # The library still validates everything else, which is small.
    try:
        rest = Tokenizer.from_str(json.dumps(document | {"model": model | {"vocab": {}, "merges": []}}))
    except BaseException as error:  # A panic in the library's Rust code is not an Exception.
        if isinstance(error, KeyboardInterrupt):
            raise
        return None
    added = [token for _, token in sorted(rest.get_added_tokens_decoder().items())]
    if [token.content for token in added] != [token["content"] for token in document.get("added_tokens", [])]:
        return None
    # The library ignores the ids that the file gives to added tokens. It numbers the new ones in order.
    for token in added:
        ids.setdefault(token.content, len(ids))
    return ids, {ids[token.content]: token.content for token in added if token.special}


def _has_plain_ids(ids: Mapping[str, Any]) -> bool:
    return set(map(type, ids.values())) == {int} and min(ids.values()) >= 0 and max(ids.values()) < len(ids)


def _has_valid_merges(merges: Any, ids: Mapping[str, int]) -> bool:
    """Return whether each merge joins two known tokens into a known token."""
    forms = set(map(type, merges)) if isinstance(merges, list) else None
    if forms == {list} and set(map(len, merges)) == {2}:
        # A large tokenizer has a quarter of a million pairs, so they are checked without a loop in Python.
        return set(chain.from_iterable(merges)) <= ids.keys() and all(map(ids.__contains__, map("".join, merges)))
    pairs = (merge.split(" ") for merge in merges)
    return forms == {str} and all(first in ids and second in ids and first + second in ids for first, second in pairs)

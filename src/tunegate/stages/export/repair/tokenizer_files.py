"""Rewrites the tokenizer's files for the older libraries in an engine's image, and adds a default system prompt."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tunegate.core.errors import StageFailed
from tunegate.engines.catalog import Engine
from tunegate.engines.settings.prompts import meant_template
from tunegate.model.checkpoint import TOKENIZER, TOKENIZER_CONFIG, Checkpoint
from tunegate.model.tokenizer.vocabulary import PAIRED_MERGES

TRICKY_TEXT = " It's 12345.678, isn't it?!  Two  spaces\n\n\ttab e\u0301 \u00e9 \u4f60\u597d "
"""A sample of the things that tokenizers most often split differently."""
CODE_LIKE = re.compile(r"[\x00-\x1f\"'\\{}\[\]()%#|\x7f-\xa0\u2028\u2029]")
OPENING = (
    "{%- if messages[0]['role'] == 'system'"
    " and messages[0]['content'] is string and not messages[0]['content'] | trim %}"
    "{%- set messages = [{'role': 'system', 'content': TEXT}] + messages[1:] %}"
    "{%- elif messages[0]['role'] not in ['system', 'developer'] %}"
    "{%- set messages = [{'role': 'system', 'content': TEXT}] + messages %}"
    "{%- endif %}"
)

Writer = Callable[[], bytes]


def _joined_merges(document: dict[str, Any], engine: Engine) -> list[str]:
    """Return each BPE merge as one string with a space in it, the form that older `tokenizers` read."""
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in document["model"].get("merges", [])]
    if any(merge.count(" ") != 1 for merge in merges):
        message = f"Some of its merges contain a space, and {engine.name} reads only a format that cannot express that."
        raise StageFailed.of("export.tokenizer", TOKENIZER, message, "Export for a newer image.")
    return merges


def tokenizer_files(
    source: Checkpoint, engine: Engine, trained_json: str | None
) -> tuple[dict[str, Writer], list[str]]:
    """Return the tokenizer files that must be rewritten, and a line that describes each change.

    `trained_json`, if given, replaces the source's tokenizer.json.
    """
    files: dict[str, Writer] = {}
    changes: list[str] = []
    if source.tokenizer is None:
        return files, changes

    def document() -> Any:
        return json.loads(trained_json or source.files.read(TOKENIZER))

    def with_joined_merges() -> bytes:
        rewritten = document()
        if "merges" in rewritten["model"]:
            rewritten["model"]["merges"] = _joined_merges(rewritten, engine)
        return json.dumps(rewritten, ensure_ascii=False).encode()

    if trained_json:
        files[TOKENIZER] = trained_json.encode
        changes.append(f"{TOKENIZER}: rewritten to split text as it was split in training")
    has_pairs = trained_json or PAIRED_MERGES in source.tokenizer.newer_forms
    if has_pairs and PAIRED_MERGES in engine.library.unreadable_tokenizer_forms:
        files[TOKENIZER] = with_joined_merges
        changes.append(f"{TOKENIZER}: wrote each merge as one string")
    has_slow_files = {"vocab.json", "merges.txt"} <= source.files.sizes.keys()
    if source.model_type in engine.slow_tokenizer_types and source.tokenizer.is_bpe and not has_slow_files:
        files["vocab.json"] = lambda: json.dumps(document()["model"]["vocab"], ensure_ascii=False).encode()
        files["merges.txt"] = lambda: "\n".join(["#version: 0.2", *_joined_merges(document(), engine), ""]).encode()
        changes.append(f"wrote vocab.json and merges.txt, which {engine.name} reads for {source.model_type}")
    return files, changes


def with_bos(source: Checkpoint, bos_token: str) -> Checkpoint:
    """Make tokenizer.json itself put this token before each text."""
    assert source.tokenizer is not None
    document = json.loads(source.tokenizer.text)
    present = document.pop("post_processor", None) or {"processors": []}
    steps = present.get("processors", [present])
    template = next((step for step in steps if step.get("type") == "TemplateProcessing"), None)
    if template is None:
        texts = [{"Sequence": {"id": name, "type_id": number}} for number, name in enumerate("AB")]
        template = {"type": "TemplateProcessing", "single": texts[:1], "pair": texts, "special_tokens": {}}
        steps.append(template)
    for form in ("single", "pair"):
        template[form].insert(0, {"SpecialToken": {"id": bos_token, "type_id": 0}})
    token_id = source.tokenizer.ids[bos_token]
    template["special_tokens"][bos_token] = {"id": bos_token, "ids": [token_id], "tokens": [bos_token]}
    step = steps[0] if len(steps) == 1 else {"type": "Sequence", "processors": steps}
    text = json.dumps({"post_processor": step, **document}, ensure_ascii=False)
    return replace(source, tokenizer=replace(source.tokenizer, text=text))


def trained_tokenizer_json(checkpoint: Checkpoint, trained_with: Any, texts: Iterable[str]) -> str | None:
    """Return a tokenizer.json that splits text as training did, or None if the model's own already does.

    For some model types, transformers 5 takes only the vocabulary from the file and applies its own splitting rules,
    whereas TGI follows the file.
    """
    trained = getattr(trained_with, "backend_tokenizer", None)
    if trained is None or checkpoint.tokenizer is None:
        return None
    probes = [TRICKY_TEXT, *texts]
    trained_ids, stored_ids = (
        [encoding.ids for encoding in tokenizer.encode_batch(probes)]
        for tokenizer in (trained, checkpoint.tokenizer.backend)
    )
    return None if trained_ids == stored_ids else str(trained.to_str())


def _literal(text: str) -> str:
    """Quote a text for Jinja. Engines edit templates as plain text, so nothing in it may look like code."""
    return '"' + CODE_LIKE.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + '"'


def supplying(template: Any, system: str) -> Any:
    if isinstance(template, list):
        return [named | {"template": supplying(named["template"], system)} for named in template]
    # Jinja drops the line break after a tag, and so the template's own white space means what it did.
    return OPENING.replace("TEXT", _literal(system)) + "\n" * template[:1].isspace() + template


def with_usual_system(model: Checkpoint, system: str) -> Checkpoint:
    if model.jinja_template and isinstance(model.jinja_template, str):
        return replace(model, jinja_template=supplying(model.jinja_template, system))
    if not (template := meant_template(model)):
        return model
    settings = {**model.tokenizer_config, "chat_template": supplying(template, system)}
    # Beside an adapter, `jinja_template` may be the base's list of named templates, which no .jinja file can hold.
    return replace(model, jinja_template=None, documents={**model.documents, TOKENIZER_CONFIG: settings})

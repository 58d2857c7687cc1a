"""Works out how an engine tokenizes and renders a chat, which token ends a turn, and what parses the tool calls."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from packaging.version import Version

from tunegate.engines.catalog import Engine, OutputFormat, includes_type
from tunegate.engines.settings.classes import class_record
from tunegate.model.checkpoint import TEMPLATE_JSON, Checkpoint
from tunegate.model.tokenizer import template
from tunegate.model.tokenizer.chat_format import ChatFormat

LLAMA_CLASS = re.compile(r"LlamaTokenizer(Fast)?")
# In transformers 4, these classes add BOS whenever tokenizer_config.json says so.
BOS_CLASS = re.compile(r"(Llama|CodeLlama|Gemma|GPTNeoX|Cohere)Tokenizer(Fast)?")
SWITCH = "auto_tools"
TOOL_PARSER = "tool_parser"
REASONING_PARSER = "reasoning_parser"


def meant_template(checkpoint: Checkpoint) -> Any:
    return checkpoint.chat_template or checkpoint.documents.get(TEMPLATE_JSON, {}).get("chat_template")


def served_template(checkpoint: Checkpoint, engine: Engine) -> Any:
    """Return the template that an engine with a renderer of its own would read."""
    standalone = checkpoint.documents.get(TEMPLATE_JSON, {}) if TEMPLATE_JSON in engine.template_files else {}
    return standalone.get("chat_template") or checkpoint.tokenizer_config.get("chat_template")


def _has_llama_class(checkpoint: Checkpoint) -> bool:
    return bool(LLAMA_CLASS.fullmatch(str(checkpoint.tokenizer_config.get("tokenizer_class"))))


def _adds_bos(checkpoint: Checkpoint, bos_token: str) -> bool:
    if _has_llama_class(checkpoint):  # In transformers 4, this class overrules tokenizer.json.
        return bool(checkpoint.tokenizer_config.get("add_bos_token", True))
    return _file_adds(checkpoint, bos_token)


def _file_adds(checkpoint: Checkpoint, bos_token: str) -> bool:
    step = checkpoint.tokenizer.step("post_processor") if checkpoint.tokenizer else {}
    starts = (json.dumps(part.get("single", [])[:1]) for part in step.get("processors", [step]))
    return any(json.dumps(bos_token) in start for start in starts)


def _has_transformers_5(engine: Engine) -> bool:
    return Version(engine.transformers).major >= 5


def missing_bos(checkpoint: Checkpoint, engine: Engine) -> str | None:
    """Return the BOS token if only `add_bos_token` asks for it, a key that transformers 5 drops."""
    settings = checkpoint.tokenizer_config
    bos_token = checkpoint.special_token("bos_token")
    is_asked = settings.get("add_bos_token") is True and BOS_CLASS.fullmatch(str(settings.get("tokenizer_class")))
    is_token = checkpoint.tokenizer and bos_token in checkpoint.tokenizer.ids
    is_lost = is_asked and is_token and _has_transformers_5(engine) and not _file_adds(checkpoint, str(bos_token))
    return bos_token if is_lost else None


def loses_spaces(checkpoint: Checkpoint, engine: Engine) -> bool:
    """Return whether the engine's Llama class would put SentencePiece's steps in place of a byte-level file's own."""
    if not (checkpoint.tokenizer and _has_llama_class(checkpoint) and _has_transformers_5(engine)):
        return False
    step = checkpoint.tokenizer.step("pre_tokenizer")
    is_byte_level = any(part.get("type") == "ByteLevel" for part in step.get("pretokenizers", [step]))
    if not is_byte_level or checkpoint.tokenizer_config.get("auto_map"):
        return False
    return not includes_type(class_record(engine).byte_level_types, checkpoint.model_type)


def doubled_bos(checkpoint: Checkpoint, engine: Engine, served: Any) -> str | None:
    """Return the BOS token if the template writes it, and the engine's tokenizer then adds it again."""
    bos_token = checkpoint.special_token("bos_token")
    text = template.default_template(served)
    if engine.adds_bos_to_chats and bos_token and text and _adds_bos(checkpoint, bos_token):
        with suppress(ValueError):
            if template.render(template.without_tags(text), ("user",), bos_token).startswith(bos_token):
                return bos_token
    return None


def repaired_template(checkpoint: Checkpoint, engine: Engine) -> Any:
    """Return the model's template as an export writes it for this engine."""
    features = engine.template_features
    replacements = None if features is None else engine.template_replacements
    repaired = template.for_serving(meant_template(checkpoint), features, replacements)
    bos_token = doubled_bos(checkpoint, engine, repaired)
    return template.without_leading(repaired, bos_token) if bos_token else repaired


def turn_end_tokens(checkpoint: Checkpoint) -> list[int]:
    """List the special tokens that the template writes after an answer. It is empty if that cannot be told."""
    return checkpoint.remember("turn end", lambda: _turn_end_tokens(checkpoint))


def _turn_end_tokens(checkpoint: Checkpoint) -> list[int]:
    text = template.default_template(template.for_serving(meant_template(checkpoint) or "", replacements={}))
    if not text or not checkpoint.tokenizer:
        return []
    named = (checkpoint.special_token("bos_token"), checkpoint.special_token("eos_token"))
    try:
        prompt = template.render(template.without_tags(text), ("user", "assistant"), *named)
    except ValueError:
        return []
    _, answer, after = prompt.rpartition(template.ANSWER)
    places = {number: after.find(token) for number, token in checkpoint.tokenizer.special_tokens.items() if token}
    return sorted((number for number, place in places.items() if answer and place >= 0), key=places.__getitem__)


def is_rebuilt(checkpoint: Checkpoint, engine: Engine) -> bool:
    """Return whether the engine would build the tokenizer afresh from tokenizer.model, to apply add_prefix_space."""
    names_prefix_space = checkpoint.tokenizer_config.get("add_prefix_space") is not None
    return engine.library.rebuilds_llama_tokenizer and _has_llama_class(checkpoint) and names_prefix_space


def loses_prefix_space(checkpoint: Checkpoint, engine: Engine) -> bool:
    """Return whether tokenizer.json adds a space before the text, and the engine would switch that off."""
    is_reset = engine.library.resets_prefix_space and "add_prefix_space" not in checkpoint.tokenizer_config
    if not is_reset or not checkpoint.tokenizer or _has_llama_class(checkpoint):
        return False
    return checkpoint.tokenizer.step("pre_tokenizer").get("add_prefix_space") is True


def _parsers(formats: Sequence[OutputFormat], texts: Sequence[str], existing: Sequence[str] | None) -> list[str]:
    found = next((each.parsers for text in texts for each in formats if re.search(each.pattern, text)), ())
    return [parser for parser in found if existing is None or parser in existing]


def tool_parsers(written: ChatFormat, engine: Engine) -> list[str]:
    """List the parsers that read this template's calls, the best first.

    Some templates leave calls out, and only describe them in the prompt.
    """
    existing = engine.record["tool_parsers"] if engine.record else None
    return _parsers(engine.tool_formats, [written.call or written.prompt], existing)


def reasoning_parsers(written: ChatFormat, engine: Engine) -> list[str]:
    """List the parsers for this template's reasoning, if the model is sure to mark where that ends.

    Several parsers take an answer without that mark to be all reasoning, and return no content.
    """
    is_open = written.opening.rstrip().endswith("<think>")
    is_closed_in_answer = written.can_think and "</think>" in written.answer and "</think>" not in written.opening
    text = written.call + "</think>" if is_open or is_closed_in_answer else written.call.replace("</think>", "")
    return _parsers(engine.reasoning_formats, [text], engine.record["reasoning_parsers"] if engine.record else None)


def parser_settings(written: ChatFormat, engine: Engine, given: Collection[str]) -> dict[str, str]:
    """Return the settings that serving tools needs, apart from those that are `given`."""
    chosen: dict[str, str] = {}
    if (parsers := tool_parsers(written, engine)) and SWITCH not in given and TOOL_PARSER not in given:
        chosen |= {SWITCH: "true", TOOL_PARSER: parsers[0]}
    if (parsers := reasoning_parsers(written, engine)) and REASONING_PARSER not in given:
        chosen[REASONING_PARSER] = parsers[0]
    return chosen

"""Measures whether the engine reads the tokenizer's files, the chat template and the stop tokens as intended."""

import re
from collections.abc import Callable, Iterator, Sequence

import xxhash

from tunegate.engines.answer import Answer, TokenDifference
from tunegate.engines.catalog import Engine, Loader
from tunegate.engines.families import family_of
from tunegate.engines.loading.config_differences import Setting, SettingKind
from tunegate.engines.loading.loaders import Loading, builds_towers, configured_stop_tokens
from tunegate.engines.settings import prompts
from tunegate.model.checkpoint import TEMPLATE_JSON, TOKENIZER, TOKENIZER_CONFIG, Checkpoint, code_files
from tunegate.model.tokenizer import template
from tunegate.model.tokenizer.chat_format import broken_limit
from tunegate.model.tokenizer.template import default_template

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
BUILT_IN_CLASS = re.compile(r"(PreTrained|Llama|CodeLlama|Qwen2|Gemma|GPT2|GPTNeoX|CodeGen|Cohere|Bloom|T5)Tokenizer.*")


def tokenizer_settings(engine: Engine, loading: Loading, answer: Answer) -> Iterator[Setting]:
    checkpoint = loading.checkpoint
    family = family_of(engine.name)
    yield from _tokenizer_files(checkpoint, engine, loading.loader)
    # An engine that split the sample texts as training does has shown that it keeps the file's steps.
    if prompts.loses_spaces(checkpoint, engine) and answer.token_differences != []:
        yield Setting("tokenizer_class", "byte_level", "byte-level", "SentencePiece")
    if bos_token := prompts.missing_bos(checkpoint, engine):
        kind: SettingKind = "missing_text_bos" if prompts.meant_template(checkpoint) else "missing_bos"
        yield Setting("add_bos_token", kind, bos_token, "nothing")
    yield from _remote_code(checkpoint, loading.loader, trusted=loading.trusts_remote_code)
    # Some models load their processor only in the first pass over a GPU, so the engine's loader may not miss it.
    is_refused = any(refusal.step == "tokenizer" for refusal in answer.refusals)
    if loading.towers and builds_towers(checkpoint, engine) and not is_refused:
        is_there = any(name in checkpoint.files.sizes for name in PROCESSOR_FILES)
        yield Setting(" or ".join(PROCESSOR_FILES), "processor", "there", "there" if is_there else "not there")
    if family.traits.serves_chat and checkpoint.config:
        yield from _template(checkpoint, engine)
        yield from _stop_tokens(checkpoint, family.stop_tokens(checkpoint, engine, loading.loader))


def token_differences(settings: Sequence[Setting], answer: Answer) -> Sequence[TokenDifference]:
    """Return what the engine's tokenizer did differently, unless a known fault among `settings` explains it."""
    return [] if any(row.kind == "byte_level" for row in settings) else answer.token_differences or []


def _tokenizer_files(checkpoint: Checkpoint, engine: Engine, loader: Loader) -> Iterator[Setting]:
    library = engine.library
    settings = checkpoint.tokenizer_config
    names = checkpoint.files.sizes
    slow_files = engine.slow_tokenizer_files.get(checkpoint.model_type, []) if loader == "native" else []
    lacking = [name for name in slow_files if name not in names]
    if loader == "native" and checkpoint.model_type in engine.slow_tokenizer_types and lacking:
        yield Setting(" and ".join(lacking), "tokenizer_file", "there", "not there")
    elif "vocab.json" in names and not any(name in names for name in ("merges.txt", TOKENIZER, "tokenizer.model")):
        yield Setting("merges.txt", "tokenizer_file", "there", "not there")
    if checkpoint.tokenizer and TOKENIZER_CONFIG not in names and TOKENIZER_CONFIG not in checkpoint.documents:
        yield Setting(TOKENIZER_CONFIG, "tokenizer_config", "there", "not there")
    if isinstance(settings.get("extra_special_tokens"), list) and library.refuses_extra_token_list:
        yield Setting("extra_special_tokens", "tokenizer", "a list", "a mapping")
    if slow_files and not lacking:
        return
    if prompts.is_rebuilt(checkpoint, engine) and "tokenizer.model" not in names:
        yield Setting("add_prefix_space", "prefix_space", "tokenizer.json", "tokenizer.model")
    elif prompts.loses_prefix_space(checkpoint, engine):
        yield Setting("add_prefix_space", "prefix_space", "true", "false")
    declared_class = str(settings.get("tokenizer_class"))
    known_class = "an unknown class" if declared_class in library.tokenizer_class_names else declared_class
    yield Setting("tokenizer_class", "tokenizer", declared_class, known_class)
    for form in checkpoint.tokenizer.newer_forms if checkpoint.tokenizer else ():
        read = "an error" if form in library.unreadable_tokenizer_forms else form
        yield Setting(TOKENIZER, "tokenizer_form", form, read)


def _remote_code(checkpoint: Checkpoint, loader: Loader, *, trusted: bool) -> Iterator[Setting]:
    declared_class = str(checkpoint.tokenizer_config.get("tokenizer_class") or "PreTrainedTokenizer")
    if checkpoint.tokenizer_config.get("auto_map") and not trusted and not BUILT_IN_CLASS.fullmatch(declared_class):
        yield Setting(declared_class, "remote_code", "run", "not trusted")
    for name in sorted(code_files(checkpoint)) if trusted else ():
        yield Setting(name, "remote_code", "run", "run" if name in checkpoint.files.sizes else "not there")
    if checkpoint.config.get("auto_map") and loader != "none":
        runs = trusted and loader != "native"
        yield Setting("auto_map", "own_code", "the engine's code", "the model's code" if runs else "ignored")


def _template_name(source: object, read: Callable[[object], object], unreadable: str) -> str:
    """Name a template by a hash of what `read` makes of it, so that equal names mean equal prompts."""
    try:
        return f"template {xxhash.xxh3_64_hexdigest(ascii(read(source)).encode())[:8]}" if source else "none"
    except ValueError as error:
        return f"{unreadable} ({error})"


def _template(checkpoint: Checkpoint, engine: Engine) -> Iterator[Setting]:
    supported = engine.template_features
    meant = prompts.meant_template(checkpoint)
    if not meant or (supported is not None and not supported):
        if not checkpoint.geometry.encoder_decoder and checkpoint.tokenizer_config:
            yield Setting("chat_template", "chat", "chat", "no chat route" if meant else "no template")
        return
    if cause := broken_limit(default_template(meant) or ""):
        yield Setting("chat_template", "template_cost", "a prompt", cause)
        return
    intended = _template_name(meant, template.as_trained, "not valid Jinja")
    if supported is None:  # The engine lets transformers render the template.
        read = "a parse error" if intended.startswith("not") else intended
        yield Setting("chat_template", "chat_template", intended, read)
        return
    served = prompts.served_template(checkpoint, engine)
    # The served template may be another text than the model's only because an export repaired it.
    if served and served != meant and served == prompts.repaired_template(checkpoint, engine):
        intended = _template_name(served, template.as_trained, "not valid Jinja")
    as_served = _template_name(served, template.as_served, "a parse error")
    differs_in_space = as_served.startswith("template") and intended == _template_name(served, template.as_trained, "")
    place = "chat_template" if served == checkpoint.tokenizer_config.get("chat_template") else TEMPLATE_JSON
    yield Setting(place, "chat_template", intended, intended if differs_in_space else as_served)
    if differs_in_space:
        is_shown = as_served != intended and template.changes_plain_prompts(served, engine.template_replacements)
        yield Setting("chat_template", "template_prompt" if is_shown else "template_space", intended, as_served)
    for feature in template.features(served):
        yield Setting(feature, "template_feature", "rendered", "rendered" if feature in supported else "an error")
    if as_served.startswith("template"):
        error = template.error_in_tgi(served, engine.template_replacements)
        yield Setting(place, "template_rendering", "a prompt", error or "a prompt")
    if bos_token := prompts.doubled_bos(checkpoint, engine, served):
        yield Setting(bos_token, "doubled_bos", "once", "twice")


def _stop_tokens(checkpoint: Checkpoint, obeyed: Sequence[int | None]) -> Iterator[Setting]:
    meant = configured_stop_tokens(checkpoint)
    own = checkpoint.eos_token_id
    if checkpoint.tokenizer is None:
        return
    if not any(token is not None for token in obeyed):
        # Any other class has a stop token of its own to fall back on.
        is_generic = checkpoint.tokenizer_config.get("tokenizer_class") in GENERIC_CLASSES
        kind: SettingKind = (
            "turn_end" if meant and is_generic and not checkpoint.special_token("eos_token") else "stop_tokens"
        )
        yield Setting("eos_token_id", kind, str(meant) if meant else "a stop token", "none")
        return
    # The token that ends a turn is one that the template writes.
    text = str(checkpoint.chat_template or "")
    special = checkpoint.tokenizer.special_tokens
    written = [token for token in meant if special.get(token, "\0") in text]
    writes_obeyed = any(special.get(t or 0, "\0") in text for t in obeyed if t is not None) or (
        "eos_token" in text and own in obeyed
    )
    ending = prompts.turn_end_tokens(checkpoint)
    if (written and not writes_obeyed) or (ending and set(ending).isdisjoint(obeyed)):
        yield Setting("eos_token_id", "turn_end", str(ending[:1] or written), str(obeyed))
    else:
        yield Setting("eos_token_id", "stop_tokens", str(meant), str([token for token in meant if token in obeyed]))

"""Holds the flags that name files or change the model against the model's own files, or says that they were not."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from packaging.version import Version

from tunegate.engines.catalog import MODEL_FOLDER, Loader
from tunegate.engines.settings.classes import class_record
from tunegate.engines.settings.overrides import ROPE_KEYS, changed_keys, given_overrides
from tunegate.engines.settings.variables import Setup, json_object
from tunegate.engines.vllm.adapters import Problem
from tunegate.model.architecture.layout import PREDICTION_HEAD, text_part
from tunegate.model.checkpoint import Checkpoint

SPECULATION = "--speculative-config"
SPECULATION_PARTS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
METHODS_WITHOUT_WEIGHTS = ("ngram", "[ngram]", "ngram_gpu", "suffix", "extract_hidden_states")
METHODS_WITH_A_MODEL = ("draft_model", "eagle", "eagle3", "medusa", "mlp_speculator", "dflash", "custom_class")
LAYER_NUMBER = re.compile(r"(?<![^.])layers\.(\d{1,9})\.")
# Other rules judge what follows from these keys, and none of them changes an answer.
PLAIN_OVERRIDES = ("max_position_embeddings", "architectures", "dtype", "torch_dtype", "use_cache")
# Without a rope_theta, vLLM takes this one, unless the model's own code calls set_default_rope_theta.
USUAL_THETA = 10_000
USUAL_THETAS = {
    **dict.fromkeys(("qwen2", "qwen3", "exaone4", "exaone_moe", "seed_oss"), 1e6),
    "ernie4_5_moe": 5e5,
    "falcon_h1": 1e11,
}
# From this transformers on, setting rope_scaling takes the rope_theta that stands beside it, or else makes it null.
COPIES_THETA = Version("5.22")
TAKES_SUBFOLDER = Version("0.35")
# Each of these names something that tunegate does not open, or changes the model in a way that it does not follow.
UNJUDGED_FLAGS = frozenset(
    """--chat-template --code-revision --config --config-format --convert --default-chat-template-kwargs
    --default-mm-loras --disable-sliding-window --generation-config --ignore-patterns --logits-processors --middleware
    --mm-processor-kwargs --model-class-overrides --model-impl --model-loader-extra-config
    --override-generation-config --quantization-config --revision --runner --skip-tokenizer-init --ssl-ca-certs
    --tokenizer --tokenizer-mode --tokenizer-revision --enable-moe-shared-loras""".split()  # noqa: SIM905
)
# This also finds the flags of versions to come, by their names or their values.
NAMES_A_FILE = re.compile(r"(?<!root)-path$|file$|-(cls|plugin)$")
LOOKS_LIKE_A_FILE = re.compile(r"[^\s{]*\.(json|ya?ml|py|jinja2?|safetensors|pt|bin|txt)")
USUAL_VALUES = ("auto", "generate", "none", "vllm", MODEL_FOLDER)


class NamedAdapter(NamedTuple):
    name: str
    path: str
    is_declared_fused: bool = False


def named_adapters(setup: Setup) -> Iterator[NamedAdapter | Problem]:
    """Read `--lora-modules` as vLLM's `LoRAParserAction` does."""
    for word in filter(None, setup.words("--lora-modules")):
        name, equals, path = word.partition("=")
        entry = {"name": name, "path": path} if equals and "," not in word else json_object(word)
        if isinstance(entry.get("name"), str) and isinstance(entry.get("path"), str):
            yield NamedAdapter(entry["name"], entry["path"], bool(entry.get("is_3d_lora_weight")))
        else:
            fix = "Write NAME=PATH, or a JSON object with a name and a path."
            yield Problem("--lora-modules", "refused", f"{word[:80]!r} names no adapter", fix)


def speculation(setup: Setup, target: Checkpoint) -> dict[str, Any]:
    """Return the settings for speculative decoding, with the method that vLLM takes them for."""
    settings = json_object(setup.text(SPECULATION))
    settings |= {key: setup.text(flag) for flag, key in SPECULATION_PARTS.items() if flag in setup.flags}
    model = settings.get("model")
    method = str(settings.get("method") or (model if model in METHODS_WITHOUT_WEIGHTS else "draft_model"))
    if settings and not model and Version(setup.engine.core.partition(":")[2]) >= TAKES_SUBFOLDER:
        # The draft may lie in a folder of the model, which by default is named after the method.
        folder = settings.get("subfolder") or (method if f"{method}/config.json" in target.files.sizes else None)
        settings |= {"model": f"{MODEL_FOLDER}/{folder}"} if folder else {}
    return settings and settings | {"method": "mtp" if method.endswith("_mtp") else method}


def draft_path(settings: Mapping[str, Any]) -> str | None:
    """Return the path of the draft, unless there is none or it lies among the model's own weights."""
    model = settings.get("model")
    has_own = isinstance(model, str) and settings["method"] not in (*METHODS_WITHOUT_WEIGHTS, "custom_class")
    return model if has_own and model != MODEL_FOLDER else None


def has_draft_head(model: Checkpoint) -> bool:
    """Return whether the weights hold a head for multi-token prediction, under its own name or as further layers."""
    numbers = (LAYER_NUMBER.search(name) for name in model.tensors if "vis" not in name and "audio" not in name)
    has_further_layer = any(int(number[1]) >= model.geometry.layers > 0 for number in numbers if number)
    return has_further_layer or any(map(PREDICTION_HEAD.search, model.tensors))


def speculation_problems(setup: Setup, model: Checkpoint, draft: Checkpoint | None) -> Iterator[Problem]:
    """Follow `SpeculativeConfig` in vLLM's config/speculative.py. `draft` is the named draft, if it could be read."""
    settings = speculation(setup, model)
    method = settings.get("method")
    if method in METHODS_WITH_A_MODEL and not settings.get("model"):
        yield Problem(SPECULATION, "refused", f"The method {method} needs a model", "Name the draft under `model`.")
    elif method == "mtp" and not draft_path(settings) and model.headers and not has_draft_head(model):
        cause = "It speculates with the model's own draft head (mtp), and the weights hold none"
        fix = "transformers drops that head on loading. Copy its tensors from the base model, or leave the flag out."
        yield Problem(SPECULATION, "refused", cause, fix)
    elif draft and not draft.config:
        yield Problem(SPECULATION, "refused", f"{draft.files.label} has no readable config.json", "Name the draft.")
    elif draft and method == "draft_model" and draft.named_class.endswith("ForCausalLM"):
        sizes = (draft.geometry.vocabulary, model.geometry.vocabulary)
        # vLLM tells these kinds of draft by their names, and they may have vocabularies of their own.
        is_plain = not re.search(r"(?i)eagle|dflash|dspark|mtp", f"{draft.named_class} {settings['model']}")
        if is_plain and all(sizes) and sizes[0] != sizes[1] and not settings.get("use_heterogeneous_vocab"):
            cause = "The draft has a vocabulary of {} tokens, and the model one of {}".format(*sizes)
            yield Problem(SPECULATION, "refused", cause, "Use a draft with the model's own tokenizer.")


def override_problems(setup: Setup, stored: Checkpoint, loader: Loader) -> Iterator[Problem]:
    """Report the overrides that make the model compute something else than in training."""
    overrides = given_overrides(setup)
    text = text_part(stored.config)
    for key, old, new in changed_keys(stored.config, overrides):
        if key.rpartition(".")[2] in PLAIN_OVERRIDES:
            continue
        if text is not stored.config and key in text and key not in stored.config:
            cause = f"It sets {key} beside text_config, where the language model does not read it"
            yield Problem("--hf-overrides", "doubtful", cause, f'Write it as {{"text_config": {{"{key}": ...}}}}.')
        else:
            cause = f"It changes {key} from {json.dumps(old)[:80]} to {json.dumps(new)[:80]}"
            yield Problem("--hf-overrides", "doubtful", cause, "Remove it, unless you have tested the model with it.")
    ropes = [part for key in ROPE_KEYS if isinstance(part := overrides.get(key), dict)]
    own = text.get("rope_parameters")
    theta = (own if isinstance(own, dict) else text).get("rope_theta")
    is_dropped = ropes and text is stored.config and not any("rope_theta" in part for part in ropes)
    if isinstance(overrides.get("rope_scaling"), dict) and Version(setup.engine.transformers) >= COPIES_THETA:
        served = overrides.get("rope_theta")
    else:
        # A class that vLLM still lists may run in transformers, and then has no record.
        has_own_code = loader == "native" and class_record(setup.engine).model_class(stored.named_class)
        served = USUAL_THETAS.get(stored.model_type, USUAL_THETA) if has_own_code else None
    if is_dropped and theta not in (None, served) and setup.engine.library.reads_rope_parameters:
        cause = f"It replaces all the RoPE settings, and so drops the model's rope_theta of {theta}"
        fix = f'Add "rope_theta": {theta} to those settings.'
        yield Problem("--hf-overrides", "refused" if served is None else "ignored", cause, fix)


def unjudged_flags(setup: Setup) -> Iterator[str]:
    for flag, given in setup.flags.items():
        is_named = flag in UNJUDGED_FLAGS or NAMES_A_FILE.search(flag) or LOOKS_LIKE_A_FILE.fullmatch(given.text)
        if is_named and given.text not in USUAL_VALUES and flag not in ("--model", "--lora-modules"):
            yield f"what {given.variable} names or changes (tunegate does not hold it against the model)"

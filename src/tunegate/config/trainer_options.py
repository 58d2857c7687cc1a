"""`train.sft`, `train.dpo` and `train.lora`: their defaults, their older names, and their check by TRL and PEFT."""

import dataclasses
import inspect
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from typing import Annotated, Any, Literal, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model

from tunegate.config.problems import Problem, suggest, validate
from tunegate.core.records import write_text
from tunegate.core.system.home import home
from tunegate.core.system.libraries import library_versions

RENAMED = {
    "max_seq_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "use_liger": "use_liger_kernel",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "lora_r": "r",
    "lora_rank": "r",
    "lora_target_modules": "target_modules",
    "lora_modules_to_save": "modules_to_save",
    "lora_task_type": "task_type",
}
MOVED = {
    **dict.fromkeys(("model_name_or_path", "model_id", "model_name", "tokenizer_name_or_path"), "Set model."),
    **dict.fromkeys(("dataset_name", "dataset_path", "dataset_id_or_path", "train_dataset_path"), "Set data.train."),
    **dict.fromkeys(("test_dataset_path", "eval_dataset_path"), "Set data.held_out."),
    **dict.fromkeys(("use_peft", "peft"), "Set train.method to lora or full."),
    **dict.fromkeys(("load_in_4bit", "load_in_8bit", "use_bnb_nested_quant"), "Set train.method to qlora."),
    **dict.fromkeys(("bnb_4bit_quant_type", "bnb_4bit_quant_storage"), "Set train.method to qlora."),
    **{f"lora_{name}": f"Set train.lora.lora_{name}." for name in ("alpha", "dropout")},
    **{name: f"Set train.lora.{new}." for name, new in RENAMED.items() if name.startswith("lora_")},
    "model_revision": "Set revision.",
    "dataset_text_field": "Set data.columns.text.",
    "chat_template_path": "Set data.chat_template.",
    "use_flash_attn": "Set train.sft.attn_implementation.",
    "logging_dir": "Set the variable TENSORBOARD_LOGGING_DIR.",
    **dict.fromkeys(("merge_weights", "merge_adapters"), "Remove it: export merges the adapter."),
    **dict.fromkeys(("save_safetensors", "overwrite_output_dir"), "Remove it: each run saves safetensors anew."),
}
PRECISIONS = {
    **dict.fromkeys(("bfloat16", "bf16"), "bf16"),
    **dict.fromkeys(("float16", "fp16", "half"), "fp16"),
    **dict.fromkeys(("float32", "fp32", "float"), ""),
}
# These keys of train.sft are not passed to TRL. The examples already have labels, so TRL has nothing to mask, and
# attn_implementation is used to load the model. tunegate keeps the best weights itself.
KEEPING_BEST = ("load_best_model_at_end", "early_stopping_patience")
NOT_FOR_TRL = ("assistant_only_loss", "completion_only_loss", "attn_implementation", *KEEPING_BEST)
# These say where progress is reported and when checkpoints are written, which leaves the weights as they are.
BOOKKEEPING_OPTIONS = ("report_to", "run_name", "project", "save_strategy", "save_steps", "save_total_limit")
# These differ from the libraries' defaults, except max_length, which repeats TRL's default because `plan` needs it.
SFT_DEFAULTS: dict[str, Any] = {
    "learning_rate": 2e-4,
    "max_length": 1024,
    "logging_steps": 1,
    "save_strategy": "no",
    "save_total_limit": 2,
}
FULL_DEFAULTS: dict[str, Any] = {"learning_rate": 2e-5}
# DPO moves a model that already answers, so it takes smaller steps. TRL's own 1e-6 is meant for full training.
DPO_LEARNING_RATES = {"lora": 1e-5, "qlora": 1e-5, "full": 1e-6}
LORA_DEFAULTS: dict[str, Any] = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
_SFT_REFUSED = {
    "tunegate decides where and how the run is laid out": (
        *("output_dir", "use_cpu", "fsdp", "fsdp_config", "deepspeed", "parallelism_config", "local_rank"),
        *("ddp_backend", "resume_from_checkpoint", "auto_find_batch_size"),
    ),
    "the rows must stay as the data gate judged them": (
        *("eos_token", "pad_token", "dataset_kwargs", "truncation_mode"),
    ),
    "a checkpoint must be enough to go on from": ("save_only_model",),
    "the training gate needs the loss as it is": ("logging_nan_inf_filter", "logging_strategy"),
    "the model is loaded as it will be served, and its own code is never run": (
        *("model_init_kwargs", "trust_remote_code"),
    ),
    "nothing is published before the gates, and a token belongs in HF_TOKEN": (
        *("push_to_hub", "hub_token", "hub_model_id", "hub_private_repo", "hub_strategy", "hub_always_push"),
        "hub_revision",
    ),
}
_DPO_REFUSED = {
    "the reference is the model that training starts from": (
        *("precompute_ref_log_probs", "precompute_ref_batch_size", "sync_ref_model"),
    ),
    "TRL ignores it in DPO": ("padding_free",),
}
# TRL finds an unknown loss only at the first step.
DPO_LOSSES = (
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot"),
    *("aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
)
# The options whose adapters export is known to merge correctly.
LORA_ACCEPTED = (
    *("r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules", "modules_to_save", "bias", "task_type"),
    *("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "init_lora_weights", "trainable_token_indices", "target_parameters", "lora_bias"),
    *("peft_type", "inference_mode"),
)


def _is_auto(value: object) -> bool:
    return value is None or str(value).strip().lower() == "auto"


def translate_old_options(section: str, given: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
    """Return the options of one section of `train` under their current names, and any problems with them."""
    options = {key: value for key, value in given.items() if not (key in ("bf16", "fp16", "tf32") and _is_auto(value))}
    problems = []

    def replace(old: str, new: str, value: object) -> None:
        if options.setdefault(new, value) != value:
            problems.append(Problem(old, f"It is an older way to set {new}, which has another value.", "Keep one."))

    for old in list(options):
        if section != "lora" and old in MOVED:
            if options.pop(old) or old == "use_peft":
                problems.append(Problem(old, "tunegate does not take this as a training option.", MOVED[old]))
        elif old in RENAMED and old.startswith("lora_") == (section == "lora"):
            replace(old, RENAMED[old], options.pop(old))
    if section == "lora":
        if options.pop("rank", None) is not None:  # The nearest spelling is rank_pattern, which is not meant.
            problems.append(Problem("rank", "Unknown key.", "Did you mean 'r'?"))
        return options, problems
    if ratio := options.pop("warmup_ratio", None):
        if isinstance(ratio, float) and 0 < ratio < 1:  # Below 1, warmup_steps is a fraction of all steps.
            if options.get("warmup_steps") == 0:
                del options["warmup_steps"]
            replace("warmup_ratio", "warmup_steps", ratio)
        else:
            problems.append(Problem("warmup_ratio", "It must be a number below 1.", "For a count, set warmup_steps."))
    if options.pop("group_by_length", None):
        replace("group_by_length", "train_sampling_strategy", "group_by_length")
    for old in ("torch_dtype", "dtype"):
        if _is_auto(dtype := options.pop(old, None)):
            continue
        if (switch := PRECISIONS.get(str(dtype).lower().removeprefix("torch."))) is None:
            problems.append(Problem(old, "It must be bfloat16, float16, float32 or auto.", "Or set bf16 or fp16."))
        elif not (options.get("bf16") or options.get("fp16")):  # If either is set, it decides the precision.
            options.setdefault(switch or "bf16", bool(switch))
    return options, problems


_Positive = Annotated[int, Field(gt=0)]

# These narrow the libraries' own types, which allow values that fail once training has started or train nothing.
_NARROWED: dict[str, Any] = {
    "learning_rate": Annotated[float, Field(ge=0)],
    "num_train_epochs": Annotated[float, Field(gt=0)],
    "per_device_train_batch_size": _Positive,
    "gradient_accumulation_steps": _Positive,
    "logging_steps": Annotated[float, Field(gt=0)],
    "max_length": _Positive | None,
    "assistant_only_loss": Literal[True],
    "completion_only_loss": Literal[True],
    "r": _Positive,
    "lora_dropout": Annotated[float, Field(ge=0, lt=1)],
    "init_lora_weights": Literal[True, "gaussian", "orthogonal"],
    "peft_type": Literal["LORA"],
    "inference_mode": Literal[False],
    "packing_strategy": Literal["bfd"],  # The other strategies cut rows in two, or let them attend to each other.
    "task_type": Literal["CAUSAL_LM"],
    "beta": Annotated[float, Field(gt=0)],
}


@dataclasses.dataclass(frozen=True)
class _Options:
    model: type[BaseModel]
    refused: dict[str, str]


def _options(config_class: Any, refused: dict[str, str]) -> _Options:
    # PEFT's annotations are strings.
    hints = get_type_hints(config_class) if config_class.__name__ == "LoraConfig" else {}
    fields: dict[str, Any] = {
        field.name: (_NARROWED.get(field.name) or _choices(hints.get(field.name, field.type)), None)
        for field in dataclasses.fields(config_class)
        if field.init and field.name not in refused
    }
    if config_class.__name__ == "DPOConfig":
        fields["loss_type"] = (Literal[DPO_LOSSES] | list[Literal[DPO_LOSSES]], None)  # type: ignore[valid-type]
    if config_class.__name__ != "LoraConfig":
        fields["attn_implementation"] = (Literal["eager", "sdpa", "flash_attention_2", "flash_attention_3"], None)
        fields["early_stopping_patience"] = (_Positive | None, None)
    strict = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())
    return _Options(create_model(config_class.__name__, __config__=strict, **fields), refused)


def _choices(annotation: Any) -> Any:
    """Narrow a type such as `SchedulerType | str` to the enum's values, which are all that transformers takes."""
    for member in get_args(annotation):
        if inspect.isclass(member) and issubclass(member, Enum) and str in get_args(annotation):
            return Literal[tuple(choice.value for choice in member)]
    return annotation


@cache
def _sections() -> dict[str, _Options]:
    from peft import LoraConfig
    from trl import DPOConfig, SFTConfig

    refused = {name: reason for reason, names in _SFT_REFUSED.items() for name in names}
    in_dpo = {name: reason for reason, names in _DPO_REFUSED.items() for name in names}
    unmerged = [field.name for field in dataclasses.fields(LoraConfig) if field.name not in LORA_ACCEPTED]
    return {
        "sft": _options(SFTConfig, refused),
        "dpo": _options(DPOConfig, refused | in_dpo),
        "lora": _options(LoraConfig, dict.fromkeys(unmerged, "export does not merge such an adapter")),
    }


def option_keys() -> list[str]:
    return [f"train.{section}.{name}" for section, known in _sections().items() for name in known.model.model_fields]


def _missing_packages(sft: dict[str, Any]) -> Iterator[Problem]:
    for name in trackers(sft):
        from transformers.integrations import INTEGRATION_TO_CALLBACK

        if name not in INTEGRATION_TO_CALLBACK:
            yield Problem("report_to", f"transformers has no tracker {name}.", suggest(name, INTEGRATION_TO_CALLBACK))
        elif not find_spec(name):
            yield Problem("report_to", f"{name} is not installed.", f"Run: pip install {name}")


def keeps_best(sft: dict[str, Any]) -> bool:
    return any(map(sft.get, KEEPING_BEST))


def trackers(sft: dict[str, Any]) -> list[str]:
    named = sft.get("report_to") or []
    return [name for name in ([named] if isinstance(named, str) else named) if name != "none"]


def _refused_together(section: str, sft: dict[str, Any]) -> list[Problem]:
    """Ask TRL whether the options work together. What depends on the hardware is left to the plan."""
    from unittest.mock import patch

    from accelerate import PartialState
    from trl import DPOConfig, SFTConfig

    if sft.get("packing") and sft.get("max_length", True) is None:
        return [Problem("packing", "Packing needs a max_length.", "Set one.")]
    if keeps_best(sft) and sft.get("eval_strategy") == "no":
        return [Problem("eval_strategy", "The best checkpoint is chosen by evaluations.", "Remove it.")]
    if sft.get("early_stopping_patience") and sft.get("load_best_model_at_end") is False:
        return [Problem("load_best_model_at_end", "Stopping early always keeps the best checkpoint.", "Remove it.")]
    left_out = (*NOT_FOR_TRL, "bf16", "fp16", "tf32")
    options = SFT_DEFAULTS | {key: value for key, value in sft.items() if key not in left_out}
    try:
        # SFTConfig sets environment variables and a global state, which training must not inherit.
        with patch.dict(os.environ), patch.dict(PartialState._shared_state), warnings.catch_warnings(action="ignore"):
            (DPOConfig if section == "dpo" else SFTConfig)(**options, use_cpu=True, bf16=False)
    except (ValueError, TypeError, ImportError, OSError) as error:
        named = next((key for key in sft if key in str(error)), "*")
        return [Problem(named, f"TRL refuses it: {' '.join(str(error).split())[:300]}", "Correct the options.")]
    return []


def _lists_numbers(value: object, problem: Problem) -> bool:
    return isinstance(value, list) and problem.message.endswith(("valid number.", "valid integer."))


def check_options(section: str, given: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
    """Return the options converted to their declared types, and what is wrong with them."""
    known = _sections()[section]
    given, problems = translate_old_options(section, given)
    checked, found = validate(known.model, {key: value for key, value in given.items() if key not in known.refused})
    several = "Give one value, or list several under train.sweep."
    found = [each._replace(remedy=several) if _lists_numbers(given.get(each.key), each) else each for each in found]
    problems += found + [
        Problem(key, f"This option cannot be set: {known.refused[key]}.", "Remove it.")
        for key in given
        if key in known.refused and (given[key])
    ]
    if checked and getattr(checked, "bf16", None) and getattr(checked, "fp16", None):
        problems.append(Problem("fp16", "Only one of bf16 and fp16 can be on.", "Keep bf16, which does not overflow."))
    typed = checked.model_dump(mode="json", exclude_unset=True) if checked else given
    if section != "lora" and not problems:
        problems += [*_missing_packages(typed)] or _refused_together(section, typed)
    return typed, [problem._replace(key=f"train.{section}.{problem.key}") for problem in problems]


def check_options_once(section: str, given: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
    """Like `check_options`, but ask the libraries only about options that these versions have not passed yet."""
    if not given:
        return {}, []
    question = repr((section, given, library_versions()))
    path = home() / "cache" / "options" / f"{sha256(question.encode()).hexdigest()}.json"
    with suppress(OSError, ValueError):
        remembered = json.loads(path.read_bytes())
        # A tracker may have been uninstalled since.
        if isinstance(remembered, dict) and all(map(find_spec, trackers(remembered))):
            return remembered, []
    options, problems = check_options(section, given)
    if not problems:
        with suppress(OSError):
            write_text(path, json.dumps(options))
    return options, problems

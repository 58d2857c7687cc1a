"""`train.sft` and `train.lora`, checked against the installed TRL's and PEFT's own option names and types."""

import dataclasses
import inspect
from enum import Enum
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model

from tunegate.config.problems import Problem, validate

_Positive = Annotated[int, Field(gt=0)]

# Where the libraries' own types allow values that only fail once training has started, or that train nothing.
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
    "init_lora_weights": Literal[True, "gaussian"],
    "task_type": Literal["CAUSAL_LM"],
}

_SFT_REFUSED = {
    "tunegate decides where and how the run is laid out": (
        *("output_dir", "use_cpu", "fsdp", "fsdp_config", "deepspeed", "parallelism_config", "local_rank"),
        *("ddp_backend", "resume_from_checkpoint", "load_best_model_at_end", "auto_find_batch_size"),
    ),
    "the rows must stay as the data gate judged them": (
        *("chat_template_path", "eos_token", "pad_token", "dataset_text_field", "dataset_kwargs", "truncation_mode"),
    ),
    "the training gate needs the loss as it is": ("logging_nan_inf_filter", "logging_strategy"),
    "the model is loaded as it will be served, and its own code is never run": (
        *("model_init_kwargs", "trust_remote_code"),
    ),
    "nothing is published before the gates, and a token belongs in HF_TOKEN": (
        *("push_to_hub", "hub_token", "hub_model_id", "hub_private_repo", "hub_strategy", "hub_always_push"),
        "hub_revision",
    ),
}

# The options whose adapters export is known to merge correctly.
_LORA_ACCEPTED = (
    *("r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules", "modules_to_save", "bias", "task_type"),
    *("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "init_lora_weights"),
)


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
    strict = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())
    return _Options(create_model(config_class.__name__, __config__=strict, **fields), refused)


def _choices(annotation: Any) -> Any:
    """transformers writes `SchedulerType | str`, yet takes only the enum's values."""
    for member in get_args(annotation):
        if inspect.isclass(member) and issubclass(member, Enum) and str in get_args(annotation):
            return Literal[tuple(choice.value for choice in member)]
    return annotation


@cache
def _sections() -> dict[str, _Options]:
    from peft import LoraConfig
    from trl import SFTConfig

    unmerged = [field.name for field in dataclasses.fields(LoraConfig) if field.name not in _LORA_ACCEPTED]
    return {
        "sft": _options(SFTConfig, {name: reason for reason, names in _SFT_REFUSED.items() for name in names}),
        "lora": _options(LoraConfig, dict.fromkeys(unmerged, "export does not merge such an adapter")),
    }


def option_keys() -> list[str]:
    return [f"train.{section}.{name}" for section, known in _sections().items() for name in known.model.model_fields]


def check_options(section: str, given: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
    """The options as their declared types, and what is wrong with them."""
    known = _sections()[section]
    checked, problems = validate(known.model, {key: value for key, value in given.items() if key not in known.refused})
    problems += [
        Problem(key, f"This option cannot be set: {known.refused[key]}.", "Remove it.")
        for key in given
        if key in known.refused
    ]
    if checked and getattr(checked, "bf16", None) and getattr(checked, "fp16", None):
        problems.append(Problem("fp16", "Only one of bf16 and fp16 can be on.", "Keep bf16, which does not overflow."))
    typed = checked.model_dump(mode="json", exclude_unset=True) if checked else given
    return typed, [problem._replace(key=f"train.{section}.{problem.key}") for problem in problems]

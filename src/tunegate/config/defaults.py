"""The defaults of `train.sft`, `train.dpo` and `train.lora`."""

from typing import Any

# These keys of train.sft are not passed to TRL. The examples already have labels, so TRL has nothing to mask, and
# attn_implementation is used to load the model.
NOT_FOR_TRL = ("assistant_only_loss", "completion_only_loss", "attn_implementation")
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

"""Asks vLLM how each model class takes adapters and tokenizers, and writes that to classes.json.

`record_classes.py` runs this in vLLM's own environment, as a module of `engines/vllm/inside/`.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

PLAIN_ADAPTER = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}
# Each of these makes an adapter compute something else than a plain LoRA on the unchanged base.
OPTIONS: dict[str, Any] = {
    "alora_invocation_tokens": [1],
    "arrow_config": {"top_k": 1},
    "bias": "all",
    "init_lora_weights": "pissa",
    "layer_replication": [[0, 1]],
    "modules_to_save": ["lm_head"],
    "use_bdlora": {"nblocks": 2},
    "use_dora": True,
    "use_qalora": True,
}


def _refuses(option: str) -> bool:
    from vllm.config import LoRAConfig
    from vllm.lora.peft_helper import PEFTHelper

    try:
        PEFTHelper.from_dict(PLAIN_ADAPTER | {option: OPTIONS[option]}).validate_legal(LoRAConfig())
    except ValueError:
        return True
    return False


def _adapter_facts(model: Any) -> dict[str, Any]:
    from vllm.model_executor.models.interfaces import supports_lora

    if not supports_lora(model):
        return {"takes_adapters": False}
    mapper = getattr(model, "hf_to_vllm_mapper", None)

    def renames(kind: str) -> list[list[str]]:
        pairs = getattr(mapper, f"orig_to_new_{kind}", {}).items()
        return [[getattr(old, "pattern", old), new] for old, new in pairs if isinstance(new, str)]

    facts = {
        "packed": {name: parts for name, parts in model.packed_modules_mapping.items() if parts != [name]},
        "ends": sorted(model.embedding_modules),
        "fused_experts": bool(getattr(model, "is_3d_moe_weight", False)),
        "skipped": list(getattr(model, "lora_skip_prefixes", ())),
        "patterns": renames("regex"),
        "parts": renames("substr"),
        "prefixes": renames("prefix"),
    }
    return {"takes_adapters": True} | {key: value for key, value in facts.items() if value}


def _classes() -> dict[str, Any]:
    """Describe every class that only writes text, and those of the others that transformers can train."""
    from transformers.models.auto import modeling_auto as auto
    from vllm.model_executor.models import registry

    tables = (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    trained = {name for table in tables for name in table.values() if isinstance(name, str)}
    names = sorted({*registry._TEXT_GENERATION_MODELS, *(registry._MULTIMODAL_MODELS.keys() & trained)})
    classes = {name: registry.ModelRegistry._try_load_model_cls(name) for name in names}
    return {name: _adapter_facts(model) for name, model in classes.items() if model}


def backend_ends() -> list[str]:
    """Name the ends that take adapters in a model that runs in transformers, whose embedding always does."""
    from vllm.model_executor.models.registry import ModelRegistry

    return sorted({"embed_tokens", *ModelRegistry._try_load_model_cls("TransformersForCausalLM").embedding_modules})


def _types_that_keep_bytes() -> list[str]:
    """List the model types whose byte-level tokenizer stays whole when its settings name the Llama class."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    folder = Path("tokenizer")
    folder.mkdir()
    core = Tokenizer(models.BPE({"a": 0, "\u0120": 1}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizerFast"}))

    def keeps(model_type: str) -> bool:
        config = PreTrainedConfig()
        vars(config)["model_type"] = model_type
        try:
            ids = AutoTokenizer.from_pretrained(folder, config=config).encode("a a", add_special_tokens=False)
        except Exception:  # Such a type has a class of its own, which needs other files.
            return True
        return bool(ids == [0, 1, 0])

    return ["*"] if keeps("llama") else sorted(filter(keeps, CONFIG_MAPPING.keys()))


def class_record() -> dict[str, Any]:
    from vllm.config import LoRAConfig
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.peft_helper import PEFTHelper

    fields = {field.name for field in dataclasses.fields(PEFTHelper)}
    return {
        "refused_options": list(filter(_refuses, OPTIONS)),
        "reads_patterns": "alpha_pattern" in fields,
        "reads_text_names": hasattr(LoRAModelManager, "_get_text_lora_names"),
        "ends_need_switch": not getattr(LoRAConfig(), "enable_embedding_modules", True),
        "backend_ends": backend_ends(),
        "byte_level_types": _types_that_keep_bytes(),
        **_classes(),
    }


if __name__ == "__main__":
    from inside import harness

    harness.import_engine()
    harness.skip_kernels()
    Path("classes.json").write_text(json.dumps(class_record()))

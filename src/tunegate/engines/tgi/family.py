"""Implements `EngineFamily` for TGI, following its launcher and its model server."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tunegate.engines.answer import Answer
from tunegate.engines.base_family import EngineFamily, Traits
from tunegate.engines.catalog import Engine, Loader, includes_type, load_engine
from tunegate.engines.loading import loaders, sharding
from tunegate.engines.loading.loaders import Loading
from tunegate.engines.loading.memory_estimate import DeviceLoad, Estimate
from tunegate.engines.plan import AMPERE, Dtype, Hardware, ServingPlan
from tunegate.engines.settings.variables import (
    Limits,
    Setup,
    TokenLimit,
    VariableProblem,
    context_tokens,
    parse_value,
    planned_variables,
)
from tunegate.model.checkpoint import GENERATION_CONFIG, Checkpoint
from tunegate.model.packing import Packing

CHAT_SWITCH = "MESSAGES_API_ENABLED"
NEARLY_GREEDY = {"temperature": 0.01, "seed": 0}
FUSED_LAYERS = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "gate_up", "up_proj": "gate_up"}
EXLLAMA_WIDTH = 32
LAUNCHER_SHARE = 0.95  # The launcher counts on this share of a GPU when it chooses the default prefill.
REQUESTS_VARIABLE = "MAX_CONCURRENT_REQUESTS"
DEFAULT_REQUESTS = 128  # The router answers any further request with 429.
DEFAULT_TOKENS = 4096


class Tgi(EngineFamily):
    traits = Traits(
        name="tgi",
        sagemaker_frameworks=("huggingface-llm",),
        image_words=("text-generation", "tgi"),
        image_pattern=(
            r"(?:text-generation-inference:|-tgi|llm_image_uri\([^)]{0,200}?version\s*=\s*[\"'])(\d+\.\d+(?:\.\d+)?)"
        ),
        versions_offered=1,
        load_time_quantizations=("bitsandbytes-nf4", "eetq"),
        slow_loader="auto-model",
    )

    def token_settings(self, total_tokens: int) -> dict[str, int]:
        return {
            "max_total_tokens": total_tokens,
            "max_input_tokens": total_tokens - 1,
            "max_prefill_tokens": total_tokens,
        }

    def loader(self, model: Checkpoint, setup: Setup, answer: Answer) -> Loader:
        engine = setup.engine
        model_type = model.model_type
        has_code = loaders.has_trusted_code(model, setup.trusts_remote_code)
        if model_type in engine.failing_types:
            return "none"
        if model_type in engine.native_types and not _falls_back_to_auto_model(model, engine, setup.hardware):
            if model_type in engine.loader_of_prefixed and model.layout and model.layout.embedding in model.tensors:
                return engine.loader_of_prefixed[model_type]
            return "native" if model_type not in engine.remote_config_types or has_code else "none"
        if model_type in engine.backend_types:
            return "transformers"
        return loaders.auto_model_loader(model, engine, has_code)

    def weight_files(self, model: Checkpoint, engine: Engine, loader: Loader) -> Sequence[str]:
        if loader not in ("native", "none"):
            return loaders.transformers_weight_files(model)
        present = loaders.top_level_safetensors(model)
        return [name for name in present if not any(part in name for part in engine.skipped_name_parts)]

    def loads_pickles(self, *, has_safetensors: bool, fetches_from_hub: bool) -> bool:
        # TGI first converts them to safetensors, which it cannot do in a read-only folder.
        return not has_safetensors and fetches_from_hub

    def default_dtype(self, model: Checkpoint, setup: Setup, loader: Loader, quantize: str | None) -> Dtype:
        needs_bfloat16 = model.model_type in setup.engine.bfloat16_types and loader == "native"
        has_float16_kernels = quantize in ("awq", "exl2", "gptq", "marlin")
        return "bfloat16" if needs_bfloat16 and not has_float16_kernels else "float16"

    def token_limits(self, model: Checkpoint, setup: Setup, loader: Loader) -> Limits:
        engine = setup.engine
        given = setup.settings
        positions = model.geometry.positions
        usual = min(positions or DEFAULT_TOKENS, DEFAULT_TOKENS)
        defaults = {"fixed": (1024, 2048), "model": (usual - 1, usual)}.get(str(engine.token_defaults), (None, None))
        most_input = given.get("max_input_tokens", defaults[0])
        total = given.get("max_total_tokens", defaults[1])
        prefill = DEFAULT_TOKENS if engine.token_defaults == "fixed" else usual
        if engine.token_defaults == "model":
            prefill = given["max_batch_size"] * most_input if "max_batch_size" in given else most_input + 50
        shrinks = engine.prefill_fits_memory and "max_prefill_tokens" not in given
        prefill = given.get("max_prefill_tokens", prefill)
        batch = given.get("max_batch_tokens")
        can_chunk = loader == "native" and engine.is_paged(model.model_type, loader)
        chunks = can_chunk and _chunks_prefill(model, setup)
        is_capped = chunks and engine.obeys_model_max_length and "max_total_tokens" not in given
        cap = _tokenizer_cap(model) if is_capped else None

        input_name = setup.setting_name("max_input_tokens")
        total_name = setup.setting_name("max_total_tokens")
        prefill_name = setup.setting_name("max_prefill_tokens")
        batch_name = setup.setting_name("max_batch_tokens")
        bounds = []
        if most_input and (length := total or cap or (chunks and positions)):
            ceiling = total_name if total else "the tokenizer's model_max_length" if cap else "the model's positions"
            bounds.append(TokenLimit(input_name, "launcher", most_input, f"one less than {ceiling}", length - 1))
        if not chunks and (longest := most_input or (total and total - 1)):
            # The launcher works a shrinking default out from the GPU's speed and memory, so it may be higher or lower.
            bounds.append(TokenLimit(input_name, "default" if shrinks else "launcher", longest, prefill_name, prefill))
        if cap:
            bounds.append(TokenLimit("model_max_length", "tokenizer", positions, "the tokenizer's limit", cap))
        if batch and total:
            bounds.append(TokenLimit(total_name, "launcher", total, batch_name, batch))
        if batch and not shrinks and (engine.chunks_prefill is None or not can_chunk):
            bounds.append(TokenLimit(prefill_name, "launcher", prefill, batch_name, batch))
        if "max_total_tokens" in given and positions and "rope_scaling" not in given:
            context = context_tokens(model, positions, yarn_extends=True)
            bounds.append(TokenLimit(total_name, "context", total, "the model's context", context))

        # Warm-up fills one prefill with requests of the longest input, and reserves the longest total for each.
        requests = min(math.ceil(prefill / (most_input or prefill)), given.get("max_batch_size", prefill))
        prefill = min(prefill, requests * (most_input or prefill))
        stated = parse_value(setup.plan.env.get(REQUESTS_VARIABLE, ""), engine.variables[REQUESTS_VARIABLE])
        accepted = stated or DEFAULT_REQUESTS
        return Limits(
            sequences=min(accepted, given.get("max_batch_size", accepted)),
            input_tokens=most_input,
            prefill_tokens=prefill,
            cached_tokens=max(prefill, requests * (total or 0)),
            prefill_shrinks=shrinks,
            bounds=tuple(bounds),
            total_tokens=total or cap,
        )

    def variable_problems(self, setup: Setup, loading: Loading) -> Iterator[VariableProblem]:
        if setup.settings.get("sharded") and setup.plan.shards == 1:
            expected = "2 or more shards, or SHARDED=false"
            yield VariableProblem(setup.deciding["sharded"], "conflict", expected, "SHARDED=true and 1 shard")
        quantization = setup.engine.quantization(loading.quantize)
        is_passed_on = setup.plan.quantize or setup.engine.launcher_detects_quantization
        if "dtype" in setup.settings and quantization and not quantization.with_dtype and is_passed_on:
            found = f"DTYPE together with {loading.quantize}"
            yield VariableProblem(setup.deciding["dtype"], "conflict", "no DTYPE", found)

    def reads_index(self, loader: Loader) -> bool:
        return loader != "native"

    def stop_tokens(self, model: Checkpoint, engine: Engine, loader: Loader) -> Sequence[int | None]:
        has_list = isinstance(model.documents.get(GENERATION_CONFIG, {}).get("eos_token_id"), list)
        reads_list = loader == "native" and includes_type(engine.stop_list_types, model.model_type)
        return loaders.configured_stop_tokens(model) if has_list and reads_list else [model.eos_token_id]

    def splits(self, checkpoint: Checkpoint, setup: Setup, loader: Loader, shards: int) -> Iterator[sharding.Split]:
        yield from sharding.config_splits(checkpoint, setup.engine, shards)
        if setup.engine.uses_own_code(loader):
            kernels = _chosen_kernels(checkpoint.packing, setup.engine, setup.hardware)
            yield from sharding.quantized_splits(checkpoint, shards, kernels)

    def estimate_memory(self, setup: Setup, loading: Loading, limits: Limits, capacity_bytes: int) -> Estimate:
        cache_dtype = setup.settings.get("cache_dtype", "")
        if loading.loader == "auto-model":  # AutoModel deals whole layers out to every GPU.
            load = DeviceLoad(loading, shards=1, stages=setup.hardware.gpus or 1, cache_dtype=cache_dtype)
        else:
            load = DeviceLoad(loading, shards=setup.plan.shards, stages=1, cache_dtype=cache_dtype)
        copied_values = _copied_head_values(loading.checkpoint, load.shards) if loading.loader == "native" else 0
        weights_bytes = load.weights_bytes(setup.engine, copied_values)
        if limits.prefill_shrinks and loading.checkpoint.packing.declared is None:
            limits = _shrunk_to_fit(load, limits, LAUNCHER_SHARE * capacity_bytes - weights_bytes)
        return load.full_prefill_estimate(limits, setup.usable_bytes(capacity_bytes), weights_bytes)

    def launch_variables(self, plan: ServingPlan, model_folder: str, *, chat: bool) -> dict[str, str]:
        env = planned_variables(plan, model_folder)
        if chat and load_engine(plan.engine).invocations_chat == "by switch":
            env.setdefault(CHAT_SWITCH, "true")
        return env

    def launch_command(self, plan: ServingPlan, model_folder: str) -> list[str]:
        quantize = ["--quantize", plan.quantize] if plan.quantize else []
        return ["text-generation-launcher", "--model-id", model_folder, "--num-shard", str(plan.shards), *quantize]

    def request_body(
        self, plan: ServingPlan, text: str, messages: Sequence[Mapping[str, Any]] | None, new_tokens: int
    ) -> dict[str, Any]:
        engine = load_engine(plan.engine)
        is_switched_on = engine.invocations_chat == "by switch" and plan.env.get(CHAT_SWITCH) == "true"
        if messages is not None and (engine.invocations_chat == "always" or is_switched_on):
            greedy = NEARLY_GREEDY if engine.chat_always_samples else {"temperature": 0}
            # Older versions demand a model's name, and then ignore it.
            return {"model": "tgi", "messages": list(messages), "max_tokens": new_tokens, **greedy}
        parameters = {"max_new_tokens": new_tokens, "do_sample": False, "return_full_text": False, "details": True}
        return {"inputs": text, "parameters": parameters}


def _falls_back_to_auto_model(model: Checkpoint, engine: Engine, hardware: Hardware) -> bool:
    """Return whether the config or an old GPU keeps TGI from using its own code for a type that it knows."""
    config = model.config
    model_type = model.model_type
    if model_type in engine.plain_attention_types:
        return False
    is_windowed = model_type in engine.window_needs_ampere_types and config.get("sliding_window") not in (None, -1)
    least_capability = AMPERE if is_windowed else engine.auto_model_below_capability
    return bool(config.get(engine.auto_model_when_set.get(model_type, ""))) or hardware.is_below(least_capability)


def _chosen_kernels(packing: Packing, engine: Engine, hardware: Hardware) -> sharding.Kernels:
    uses_marlin = (
        packing.stored in engine.marlin_formats
        and not hardware.is_below(AMPERE)
        and (packing.bits in (4, 8) and packing.group_size in (-1, 32, 64, 128))
        and (packing.symmetric or packing.stored == "awq")
    )
    uses_exllama = packing.stored == "gptq" and packing.bits == 4 and not uses_marlin
    uses_exllama &= not (packing.desc_act and engine.reads_desc_act)
    return sharding.Kernels(
        fused_layers=FUSED_LAYERS,
        output_multiple=EXLLAMA_WIDTH if uses_exllama else None,
        copies_scales=packing.desc_act,
        uses_marlin=uses_marlin,
    )


def _copied_head_values(checkpoint: Checkpoint, shards: int) -> int:
    """Count the head's extra values: TGI loads a tied head twice, and does not shard a head that does not divide."""
    layout = checkpoint.layout
    model = checkpoint.geometry
    if not layout:
        return 0
    copies = int(layout.tied) + (shards - 1 if model.vocabulary % shards else 0)
    return copies * model.vocabulary * model.hidden


def _shrunk_to_fit(load: DeviceLoad, limits: Limits, free_bytes: float) -> Limits:
    """Lower the default prefill to what the launcher reckons will fit."""
    token_bytes = load.uniform_token_bytes + 9 * load.feed_forward_width
    allowed = int(free_bytes / (token_bytes or 1))
    if not 0 < allowed < limits.prefill_tokens:
        return limits
    cached = allowed if limits.cached_tokens == limits.prefill_tokens else limits.cached_tokens
    return replace(limits, prefill_tokens=allowed, cached_tokens=cached)


def _chunks_prefill(model: Checkpoint, setup: Setup) -> bool:
    """Return whether TGI's own code prefills a long input in pieces, so that it may be longer than one prefill."""
    given = setup.settings
    has_kernels = given.get("attention") != "paged" and (
        not setup.hardware.is_below(AMPERE) or model.geometry.head_dim in (64, 128, 256)
    )
    is_wanted = given.get("chunking", setup.engine.chunks_prefill)
    is_excluded = given.get("speculate") or "vision_config" in model.config
    return bool(is_wanted and has_kernels and not is_excluded)


def _tokenizer_cap(model: Checkpoint) -> int | None:
    """Return the tokenizer's model_max_length, if the model takes more."""
    cap = model.tokenizer_config.get("model_max_length")
    return cap if type(cap) is int and 0 < cap < model.geometry.positions else None


FAMILY = Tgi()

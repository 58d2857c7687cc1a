"""What an engine would do with a checkpoint under a serving plan: which code loads it, from which files, as what."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tunegate.artifact import architectures
from tunegate.artifact.checkpoint import CONFIG, Checkpoint
from tunegate.artifact.headers import SINGLE_FILE, indexed_files
from tunegate.artifact.packing import BNB_4BIT, BNB_8BIT, FLOAT
from tunegate.engines.catalog import Engine, Loader, Quantization, load_engine
from tunegate.engines.instances import Hardware
from tunegate.engines.plan import Dtype, ServingPlan
from tunegate.engines.variables import Reading, read_variables

AMPERE = 8.0
PICKLED_WEIGHTS = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")
DTYPES: dict[str, Dtype] = {
    **dict.fromkeys(("float16", "half"), "float16"),
    **dict.fromkeys(("float32", "float"), "float32"),
    "bfloat16": "bfloat16",
}


@dataclass(frozen=True)
class Launch:
    stored: Checkpoint
    plan: ServingPlan
    given_files: Sequence[str] | None = None
    """The weight files, where it is not for the engine to choose them."""

    @cached_property
    def engine(self) -> Engine:
        return load_engine(self.plan.engine)

    @cached_property
    def hardware(self) -> Hardware:
        return self.plan.hardware

    @cached_property
    def variables(self) -> Reading:
        return read_variables(self.engine, self.plan.env)

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.variables.settings

    @property
    def trusts_remote_code(self) -> bool:
        return bool(self.settings.get("trust_remote_code"))

    @property
    def fetches_from_hub(self) -> bool:
        """Whether the container downloads the model itself. A copy on disk may stand for the name in its settings."""
        named = self.settings.get("model", "/")
        return self.stored.files.source == "hub" or (self.engine.family == "hf-toolkit" and named[0] not in "/$.")

    def is_below(self, capability: float) -> bool:
        return self.hardware.capability is not None and self.hardware.capability < capability

    @cached_property
    def loader(self) -> Loader:
        engine, model_type = self.engine, self.stored.model_type
        if engine.family == "vllm":
            return self._vllm_loader()
        if model_type in engine.native_types and not self._leaves_native_code():
            layout = self.stored.layout
            if model_type in engine.loader_of_prefixed and layout and layout.embedding in self.stored.tensors:
                return engine.loader_of_prefixed[model_type]
            return "native" if model_type not in engine.remote_config_types or self._has_trusted_code() else "none"
        if model_type in engine.backend_types:
            return "transformers"
        is_causal = model_type in engine.library.causal_types
        fits = (
            (is_causal and ("causal types" in engine.auto_model_for or model_type in engine.native_types))
            or (self._has_trusted_code() and "own code" in engine.auto_model_for)
            or model_type in engine.library.seq2seq_types
        )
        return "auto-model" if fits else "none"

    def _leaves_native_code(self) -> bool:
        engine, config, model_type = self.engine, self.stored.config, self.stored.model_type
        if model_type in engine.unflashed_types:
            return False
        is_windowed = model_type in engine.window_needs_ampere_types and config.get("sliding_window") not in (None, -1)
        least_capability = AMPERE if is_windowed else engine.auto_model_below_capability
        return bool(config.get(engine.auto_model_when_set.get(model_type, ""))) or self.is_below(least_capability)

    def _has_trusted_code(self) -> bool:
        return self.trusts_remote_code and bool(self.stored.model_type) and offers_code(self.stored.config)

    def _vllm_loader(self) -> Loader:
        """vLLM goes by the class. One that is only misnamed is reported as that, and judged as the right one."""
        layout = self.stored.layout
        names = {self.stored.named_class, layout.architecture if layout and layout.formulas else ""}
        is_misspelt = not layout and not self.stored.config.get("auto_map") and self.stored.is_generative
        if (
            is_misspelt
            and self.stored.named_class in architectures.known_classes()
            and CONFIG not in self.stored.failures
        ):
            return "none"
        if self.stored.model_type and names & self.engine.architectures:
            return "native"
        return "transformers" if names & self.engine.backend_architectures or self._has_trusted_code() else "none"

    @property
    def is_paged(self) -> bool:
        """Whether it has fused attention and a paged key/value cache."""
        return self.loader in ("native", "transformers") and self.stored.model_type not in self.engine.unflashed_types

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """With the weight files that this engine would read."""
        return self.stored.reading(self._weight_files() if self.given_files is None else self.given_files)

    def _weight_files(self) -> Sequence[str]:
        stored, engine = self.stored, self.engine
        present = [name for name in stored.files.sizes if name.endswith(".safetensors") and "/" not in name]
        indexed = sorted(indexed_files(stored.index))
        if engine.family == "vllm":
            consolidated = [name for name in present if name.startswith("consolidated")]
            if consolidated and "params.json" not in stored.files.sizes:
                return consolidated
            return indexed or [name for name in present if name not in consolidated]
        if engine.family == "tgi" and self.loader in ("native", "none"):
            return [name for name in present if not any(part in name for part in engine.skipped_name_parts)]
        return [SINGLE_FILE] if SINGLE_FILE in present else indexed

    @cached_property
    def pickled_weights(self) -> list[str]:
        """Those that the engine would load. TGI converts them first, which it cannot do in a read-only folder."""
        if self.checkpoint.weight_files and self.engine.family != "hf-toolkit":
            return []
        is_loaded = self.engine.family != "tgi" or self.fetches_from_hub
        return [name for name in self.stored.files.sizes if is_loaded and PICKLED_WEIGHTS.fullmatch(name)]

    @cached_property
    def quantize(self) -> str | None:
        """The one that is asked for, or else the one that the engine takes from config.json."""
        declared = self.checkpoint.packing.declared
        if self.engine.obeys_declared_quantization:
            return self.plan.quantize or {"fbgemm_fp8": "fp8"}.get(declared or "", declared)
        return self.plan.quantize or self.engine.detected_quantizations.get(declared or "")

    @property
    def quantization(self) -> Quantization | None:
        return self.engine.quantizations.get(self.quantize or "")

    @property
    def uses_own_quantizers(self) -> bool:
        return self.loader == "native" or self.engine.family == "vllm"

    @property
    def weight_formats(self) -> tuple[str, ...]:
        """How the weights must be stored."""
        if not self.uses_own_quantizers:
            return (FLOAT, BNB_4BIT, BNB_8BIT) if self.engine.family == "tgi" else (FLOAT,)
        takes = self.quantization.takes if self.quantization else (FLOAT,)
        if self.engine.obeys_declared_quantization and self.quantization:
            return tuple(form for form in takes if (form == FLOAT) != self.checkpoint.packing.described) or takes
        return takes

    @cached_property
    def dtype(self) -> Dtype:
        engine = self.engine
        if chosen := engine.fixed_dtype or DTYPES.get(self.settings.get("dtype", "")):
            return chosen
        needs_range = self.stored.model_type in engine.bfloat16_types
        if engine.family == "tgi":
            has_float16_kernels = self.quantize in ("awq", "exl2", "gptq", "marlin")
            return "bfloat16" if needs_range and self.loader == "native" and not has_float16_kernels else "float16"
        saved = DTYPES.get(self.stored.declared_dtype, "float32")
        if engine.family == "hf-toolkit" or (saved == "float16" and not needs_range):
            return saved
        return "bfloat16" if not self.is_below(AMPERE) else "float32" if needs_range else "float16"


def offers_code(document: Mapping[str, Any]) -> bool:
    auto_map = document.get("auto_map")
    return isinstance(auto_map, dict) and not auto_map.keys().isdisjoint(
        ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM")
    )


def visible_gpus(settings: Mapping[str, Any]) -> int | None:
    named = settings.get("visible_gpus", "all")
    return None if named == "all" else len(named.split(","))


def resolve_plan(
    checkpoint: Checkpoint,
    engine: str,
    hardware: Hardware,
    shards: int | None = None,
    quantize: str | None = None,
    env: Mapping[str, str] | None = None,
) -> ServingPlan:
    """Shards come from `shards`, else from `env`, else they are every GPU. `quantize` likewise wins over `env`."""
    known = load_engine(engine)
    settings = read_variables(known, env or {}).settings
    every_gpu = (hardware.gpus or 1) // settings.get("stages", 1) if known.variable_for("shards") else 1
    every_gpu = min(every_gpu, visible_gpus(settings) or every_gpu)
    plan = ServingPlan(
        engine=engine,
        instance=hardware.instance,
        gpus=hardware.gpus,
        gpu_memory_bytes=None if hardware.instance else hardware.gpu_memory_bytes,
        shards=shards or settings.get("shards") or (max(every_gpu, 1) if settings.get("sharded", True) else 1),
        quantize=quantize or settings.get("quantize"),
        env=dict(env or {}),
    )
    return plan.model_copy(update={"dtype": Launch(checkpoint, plan).dtype})

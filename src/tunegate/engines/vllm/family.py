"""Implements `EngineFamily` for vLLM."""

from collections.abc import Iterator, Mapping, Sequence

from tunegate.engines.answer import Answer
from tunegate.engines.base_family import EngineFamily, Question, Traits
from tunegate.engines.catalog import MODEL_FOLDER, Engine, Loader, load_engine
from tunegate.engines.loading import loaders, sharding
from tunegate.engines.loading.loaders import Loading
from tunegate.engines.loading.memory_estimate import DeviceLoad, Estimate
from tunegate.engines.plan import AMPERE, Dtype, ServingPlan
from tunegate.engines.recorded import EngineRecord, recorded_versions, shipped_record
from tunegate.engines.settings.variables import Limits, PassedVariables, Setup, VariableProblem, planned_variables
from tunegate.engines.vllm import flags, settings
from tunegate.model.architecture.layout import text_part
from tunegate.model.architecture.mistral_format import PARAMS
from tunegate.model.checkpoint import CONFIG, Checkpoint

SAMPLER_BYTES_PER_LOGIT = 32  # The profiling run sorts and masks float32 logits.
LINEAR_HEADS = ("linear_num_key_heads", "linear_num_value_heads")
EXPERT_COUNTS = ("num_experts", "num_local_experts")


class Vllm(EngineFamily):
    traits = Traits(
        name="vllm",
        sagemaker_frameworks=("huggingface-vllm", "vllm"),
        image_words=("vllm",),
        image_pattern=r"\bvllm(?:-openai|(?=:v?\d)| serve|\.entrypoints)(?::v?(\d+\.\d+\.\d+))?",
        flag_prefix=flags.FLAG_PREFIX,
        versions_offered=2,
        load_time_quantizations=("fp8",),
        ignores_stop=True,
        can_be_asked=True,
        # LMCache would take half of the RAM for each shard. A requirements.txt could replace the judged libraries.
        sagemaker_defaults=(("HF_ENABLE_LMCACHE", "0"), ("STANDARD_AUTO_INSTALL_REQ", "false")),
    )

    def pasted_variables(self, engine: Engine, words: Sequence[str]) -> tuple[list[tuple[str, str]], Sequence[str]]:
        span = flags.command_span(words)
        if span is None:
            return [], words
        pairs = flags.pasted_variables(_parsing_record(engine), words[span], takes_lists=engine.splits_json_lists)
        return list(pairs), [*words[: span.start], *words[span.stop :]]

    def passed_variables(self, engine: Engine, env: Mapping[str, str]) -> PassedVariables:
        return settings.passed_variables(engine, env)

    def token_settings(self, total_tokens: int) -> dict[str, int]:
        return {"max_total_tokens": total_tokens}

    def loader(self, model: Checkpoint, setup: Setup, answer: Answer) -> Loader:
        """Choose by the model's class. A wrong class name has its own finding, so the right class is assumed here."""
        engine = setup.engine
        if "config" in answer.passed:
            return "native" if model.named_class in engine.architectures else "transformers"
        studied = engine.library.studied_types
        has_unknown_type = not model.layout and not model.config.get("auto_map") and model.is_generative
        if has_unknown_type and model.named_class in studied.values() and CONFIG not in model.failures:
            return "none"
        classes = {model.named_class, studied.get(model.model_type, "") if model.layout else ""}
        if model.model_type and classes & engine.architectures:
            return "native"
        has_code = loaders.has_trusted_code(model, setup.trusts_remote_code)
        return "transformers" if classes & engine.backend_architectures or has_code else "none"

    def weight_files(self, model: Checkpoint, engine: Engine, loader: Loader) -> Sequence[str]:
        present = loaders.top_level_safetensors(model)
        consolidated = [name for name in present if name.startswith("consolidated")]
        usual = loaders.files_of_index(model) or [name for name in present if name not in consolidated]
        # Where Mistral's names could not be translated, the usual files beside them stand for the same model.
        is_judged = model.reading(consolidated).is_translated or PARAMS not in model.files.sizes
        return consolidated if consolidated and (is_judged or not usual) else usual

    def default_dtype(self, model: Checkpoint, setup: Setup, loader: Loader, quantize: str | None) -> Dtype:
        refuses_float16 = model.model_type in setup.engine.bfloat16_types
        if loaders.saved_dtype(model) == "float16" and not refuses_float16:
            return "float16"
        if not setup.hardware.is_below(AMPERE):
            return "bfloat16"
        return "float32" if refuses_float16 else "float16"

    def token_limits(self, model: Checkpoint, setup: Setup, loader: Loader) -> Limits:
        return settings.token_limits(model, setup)

    def variable_problems(self, setup: Setup, loading: Loading) -> Iterator[VariableProblem]:
        return settings.model_problems(setup, loading)

    def stop_tokens(self, model: Checkpoint, engine: Engine, loader: Loader) -> Sequence[int | None]:
        return [*loaders.configured_stop_tokens(model), model.eos_token_id]

    def splits(self, checkpoint: Checkpoint, setup: Setup, loader: Loader, shards: int) -> Iterator[sharding.Split]:
        yield from sharding.config_splits(checkpoint, setup.engine, shards)
        yield from _expert_and_linear_splits(checkpoint, setup, shards)
        yield from sharding.quantized_splits(checkpoint, shards, sharding.Kernels())

    def estimate_memory(self, setup: Setup, loading: Loading, limits: Limits, capacity_bytes: int) -> Estimate:
        given = setup.settings
        load = DeviceLoad(loading, setup.plan.shards, given.get("stages", 1), given.get("cache_dtype", ""))
        return load.estimate(
            limits,
            setup.usable_bytes(capacity_bytes),
            weights_bytes=load.weights_bytes(setup.engine),
            logits_bytes=limits.sequences * loading.checkpoint.geometry.vocabulary * SAMPLER_BYTES_PER_LOGIT,
            cache_bytes=load.hybrid_cache_bytes(limits),
        )

    def ask(self, questions: Sequence[Question]) -> Sequence[Answer]:
        from tunegate.engines.vllm import asking  # A quick check should not wait for what this imports.

        return asking.ask(questions, lambda plan: self.engine_arguments(plan, MODEL_FOLDER))

    def engine_arguments(self, plan: ServingPlan, model_folder: str) -> list[str]:
        return flags.arguments(plan, model_folder)

    def launch_command(self, plan: ServingPlan, model_folder: str) -> list[str]:
        return ["vllm", "serve", *_serve_arguments(plan, model_folder)]


def _serve_arguments(plan: ServingPlan, model_folder: str) -> Iterator[str]:
    """Yield the model, and then the other flags.

    The container's parser takes one stray word for a model's name and drops it. Here the model has that place.
    """
    engine = load_engine(plan.engine)
    lines = flags.container_words(engine, planned_variables(plan, model_folder))
    del lines[str(engine.variable_for("model"))]
    yield model_folder
    record = _parsing_record(engine)
    for name, words in lines.items():
        read = flags.read_flag(record, name, words) if words else None
        strays = len(read.stray_words) if isinstance(read, flags.Given) else 0
        yield from words[: len(words) - strays]


def _parsing_record(engine: Engine) -> EngineRecord:
    """Return a record that tells where each flag's values end, even for a version whose flags are not judged."""
    return engine.record or shipped_record("vllm", recorded_versions("vllm")[0])


def _expert_and_linear_splits(model: Checkpoint, setup: Setup, shards: int) -> Iterator[sharding.Split]:
    sizes = {key: size for key, size in text_part(model.config).items() if type(size) is int and size > 0}
    # With expert parallelism each shard holds whole experts.
    routed = () if setup.settings.get("expert_parallel") else ("moe_intermediate_size",)
    shared = () if model.model_type in setup.engine.whole_shared_expert_types else ("shared_expert_intermediate_size",)
    for key in filter(sizes.get, (*shared, *routed, *LINEAR_HEADS)):
        yield sharding.Split(key, sizes[key], shards, sizes[key] % shards)
    if model.model_type in setup.engine.expert_for_each_shard_types:
        for key in filter(sizes.get, EXPERT_COUNTS):
            yield sharding.Split("experts", sizes[key], shards, max(0, shards - sizes[key]))


FAMILY = Vllm()

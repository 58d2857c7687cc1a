"""Works out which settings and token limits vLLM gets from the `SM_VLLM_*` variables, and which it refuses."""

from collections.abc import Iterator, Mapping

from tunegate.engines.catalog import MODEL_FOLDER, Engine
from tunegate.engines.loading.loaders import Loading
from tunegate.engines.plan import GIB
from tunegate.engines.settings.variables import (
    FIT_TO_MEMORY,
    LimitKind,
    Limits,
    PassedVariables,
    Setup,
    TokenLimit,
    VariableProblem,
    context_tokens,
    settings_by_variable,
)
from tunegate.engines.vllm import flags
from tunegate.engines.vllm.flags import FLAG_PREFIX, container_words, variable_of
from tunegate.model.architecture.config_values import meant_rope_scaling, scaling_type
from tunegate.model.architecture.layout import read_size, text_part
from tunegate.model.checkpoint import Checkpoint

MEANT_AS_OFF = ("0", "no", "off", "n", "f", "none", "false")


def passed_variables(engine: Engine, env: Mapping[str, str]) -> PassedVariables:
    lines = container_words(engine, env)
    record = engine.record
    if record is None:  # Only the variables in the version's data file can be judged.
        return PassedVariables.unchanged({name: text for name, text in env.items() if lines.get(name, True)})
    given: dict[str, flags.Given] = {}
    problems = []
    for name, words in lines.items():
        read = flags.read_flag(record, name, words) if words else None
        if isinstance(read, flags.Given):
            given[read.flag] = read
        elif read:
            problems.append(with_suggestion(engine, read, FLAG_PREFIX))
    problems += _stray_words(given)
    problems += flags.combination_problems(record, given, FLAG_PREFIX)
    others = {name: (name, text) for name, text in env.items() if name not in lines}
    values = {variable_of(flag): (read.variable, read.value) for flag, read in given.items()}
    return PassedVariables(others | values, problems, lines.keys())


def with_suggestion(engine: Engine, problem: VariableProblem, prefix: str) -> VariableProblem:
    """Name the variable that was probably meant by an unknown one, which may be another engine's."""
    if problem.kind != "unknown-flag":
        return problem
    stem = problem.variable.removeprefix(prefix)
    setting = settings_by_variable().get(stem) or settings_by_variable().get(f"SM_{stem}")
    nearest = " or ".join(variable_of(flag, prefix) for flag in problem.expected.split(" or ") if flag)
    return problem._replace(expected=(setting and engine.variable_for(setting)) or nearest or "no such setting")


def _stray_words(given: Mapping[str, flags.Given]) -> Iterator[VariableProblem]:
    """Report words that no flag takes. The parser has room for one, which it takes for a model's name and drops."""
    strays = [(read, word) for read in given.values() for word in read.stray_words]
    for read, word in strays:
        is_switch = read.value in ("true", "false")
        if len(strays) > 1:
            yield VariableProblem(read.variable, "flag", "true or false" if is_switch else "one value", repr(word))
        elif is_switch and word.lower() in MEANT_AS_OFF:
            yield VariableProblem(read.variable, "switched-on", "false", repr(word))


def model_problems(setup: Setup, loading: Loading) -> Iterator[VariableProblem]:
    """Report the settings that do not fit the model or its files."""
    engine = setup.engine
    model = loading.checkpoint
    quantization = engine.quantization(setup.plan.quantize)
    if quantization and quantization.only_float16 and loading.dtype != "float16":
        expected = "float16, or no quantization named, so that vLLM chooses a kernel"
        found = f"{loading.dtype} with {loading.quantize}"
        yield VariableProblem(str(engine.variable_for("dtype")), "conflict", expected, found)
    if loading.dtype == "float16" and model.model_type in engine.bfloat16_types:
        yield VariableProblem(setup.deciding["dtype"], "conflict", "bfloat16", f"float16 for {model.model_type}")
    if setup.settings.get("load_format") == "dummy":
        yield VariableProblem(setup.deciding["load_format"], "random-weights", "auto", "dummy")
    template = setup.settings.get("chat_template", "")
    if template.startswith(f"{MODEL_FOLDER}/") and template[len(MODEL_FOLDER) + 1 :] not in model.files.sizes:
        found = f"{template}, which is not among the model's files"
        yield VariableProblem(setup.deciding["chat_template"], "flag", "a file that exists", found)


def token_limits(model: Checkpoint, setup: Setup) -> Limits:
    """Follow `_get_and_verify_max_len` in vLLM's config/model.py, and `get_batch_defaults` in engine/arg_utils.py."""
    given = setup.settings
    hardware = setup.hardware
    text = text_part(model.config)
    # Command R's config has fewer positions than its model_max_length, and vLLM goes by the latter.
    positions = read_size(text, "model_max_length") or model.geometry.positions
    context = context_tokens(model, positions, yarn_extends=setup.engine.yarn_extends_length) if positions else 0
    default = context or 2048
    if scaling_type(meant_rope_scaling(text)) in ("longrope", "su"):
        default = read_size(text, "original_max_position_embeddings") or default
    total = given.get("max_total_tokens", default)
    is_large = (hardware.gpu_memory_bytes or 0) >= 70 * GIB and "A100" not in (hardware.gpu or "")
    usual_prefill, usual_sequences = (8192, 1024) if is_large else (2048, 256)
    prefill = given["max_prefill_tokens"] if given.get("max_prefill_tokens", 0) > 0 else usual_prefill
    sequences = given.get("max_batch_size", setup.engine.default_sequences or min(usual_sequences, prefill))

    sequences_name = setup.setting_name("max_batch_size")
    bounds = [TokenLimit(sequences_name, "launcher", sequences, setup.setting_name("max_prefill_tokens"), prefill)]
    if context:
        kind: LimitKind = "context" if given.get("allow_long") else "launcher"
        bounds.append(TokenLimit(setup.setting_name("max_total_tokens"), kind, total, "the model's context", context))
    total = min(prefill, default) if total == FIT_TO_MEMORY else total
    return Limits(
        input_tokens=total,
        prefill_tokens=min(prefill, sequences * total),
        cached_tokens=total,
        sequences=sequences,
        bounds=tuple(bounds),
        total_tokens=total,
    )

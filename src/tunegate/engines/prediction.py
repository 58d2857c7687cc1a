"""Predicts what an engine would do with a model: first how a plan sets it up, then what it loads, then its memory."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from tunegate.engines.answer import NOT_ASKED, Answer
from tunegate.engines.base_family import Question
from tunegate.engines.catalog import Engine, Loader, load_engine
from tunegate.engines.families import family_of, read_variables
from tunegate.engines.loading import loaders
from tunegate.engines.loading.loaders import Loading, Unmerged
from tunegate.engines.loading.memory_estimate import DeviceLoad, Estimate
from tunegate.engines.loading.tensors import TensorComparison, compare_tensors
from tunegate.engines.plan import Hardware, ServingPlan
from tunegate.engines.settings.overrides import with_overrides
from tunegate.engines.settings.prompts import meant_template, parser_settings
from tunegate.engines.settings.variables import (
    GivenFlag,
    Limits,
    Setup,
    VariableProblem,
    gpus_per_shard,
    names_hub_model,
    split_secrets,
    visible_gpus,
    with_settings,
)
from tunegate.engines.vllm.adapters import needed_rank, slot_rank
from tunegate.engines.vllm.flags import flag_of, variable_of
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.lora.adapter import Adapter
from tunegate.model.stored_values import with_values
from tunegate.model.tokenizer.chat_format import chat_format

NO_WHOLE_GRAPHS = re.compile(r"(?i)cudagraph_mode\W+(none|piecewise)|OPTIMIZATION_LEVEL\W+[01]")


def resolve_plan(
    checkpoint: Checkpoint,
    engine: str,
    hardware: Hardware,
    shards: int | None = None,
    quantize: str | None = None,
    env: Mapping[str, str] | None = None,
) -> ServingPlan:
    """Build the serving plan. `shards` and `quantize` win over `env`, and by default there is a shard on each GPU."""
    known = load_engine(engine)
    env = {**(env or {}), **family_of(engine).stored_variables(checkpoint)}
    settings = read_variables(known, env).settings
    every_gpu = (hardware.gpus or 1) // gpus_per_shard(settings) if known.variable_for("shards") else 1
    every_gpu = min(every_gpu, visible_gpus(settings) or every_gpu)
    plan = ServingPlan(
        engine=engine,
        **hardware.plan_fields,
        shards=shards or settings.get("shards") or (max(every_gpu, 1) if settings.get("sharded", True) else 1),
        quantize=quantize or settings.get("quantize"),
        env=split_secrets(env)[0],
    )
    return plan.model_copy(update={"dtype": predict_loading(checkpoint, read_setup(plan)).dtype})


def with_tools(plan: ServingPlan, checkpoint: Checkpoint, *, overrules: bool = False) -> ServingPlan:
    """Return the plan for serving tools. Flags that the user set stay as they are, unless `overrules` is true."""
    engine = load_engine(plan.engine)
    given = () if overrules else read_variables(engine, plan.env).settings
    chosen = parser_settings(chat_format(meant_template(checkpoint)), engine, given)
    return plan.model_copy(update={"tools": True, "env": with_settings(plan.env, engine, chosen)})


def with_lora(plan: ServingPlan, adapters: Sequence[Adapter]) -> ServingPlan:
    """Return the plan for serving these adapters unmerged. A plan that has LoRA switched on stays as it is."""
    if not adapters or "--enable-lora" in read_setup(plan).flags:
        return plan
    prefix = family_of(plan.engine).traits.flag_prefix
    rank = max(needed_rank(adapter.config) for adapter in adapters)
    added = {variable_of("--enable-lora", prefix): "true", variable_of("--max-lora-rank", prefix): str(rank)}
    return plan.model_copy(update={"env": added | plan.env})


def read_setup(plan: ServingPlan) -> Setup:
    engine = load_engine(plan.engine)
    settings, problems, deciding = read_variables(engine, plan.env)
    flags = _given_flags(engine.name, tuple(plan.env.items()), problems)
    return Setup(engine, plan, plan.hardware, settings, problems, deciding, flags)


@cache
def _given_flags(
    engine: str, items: tuple[tuple[str, str], ...], problems: tuple[VariableProblem, ...]
) -> Mapping[str, GivenFlag]:
    family = family_of(engine)
    if not family.traits.can_be_asked:
        return {}
    env = dict(items)
    prefix = family.traits.flag_prefix
    dropped = {problem.variable for problem in problems}
    return {
        flag_of(usual, prefix): GivenFlag(name, env.get(name, text))
        for usual, (name, text) in family.passed_variables(load_engine(engine), env).values.items()
        if usual.startswith(prefix) and name not in dropped and text.lower() != "false"
    }


def predict_loading(model: Checkpoint, setup: Setup, answer: Answer = NOT_ASKED) -> Loading:
    """Work out what the engine loads of the model. `answer` is what the real engine said of this start."""
    engine = setup.engine
    family = family_of(engine.name)
    model = with_overrides(model, setup)
    loader = family.loader(model, setup, answer)
    checkpoint = model.reading(family.weight_files(model, engine, loader))
    is_named = family.traits.downloads_named_model and names_hub_model(setup.settings)
    fetches_from_hub = model.files.source == "hub" or is_named
    has_pickles = family.loads_pickles(has_safetensors=bool(checkpoint.weight_files), fetches_from_hub=fetches_from_hub)
    quantize = loaders.chosen_quantization(checkpoint.packing, engine, setup.plan.quantize)
    named_dtype = loaders.DTYPES.get(setup.settings.get("dtype", ""))
    return Loading(
        checkpoint=checkpoint,
        pickled_weights=list(filter(loaders.PICKLED_WEIGHTS.fullmatch, model.files.sizes)) if has_pickles else [],
        fetches_from_hub=fetches_from_hub,
        towers=loaders.active_towers(model, engine, setup.settings),
        loader=loader,
        trusts_remote_code=setup.trusts_remote_code,
        is_paged=engine.is_paged(model.model_type, loader),
        quantize=quantize,
        dtype=named_dtype or family.default_dtype(model, setup, loader, quantize),
        measured_weights_bytes=answer.weights_bytes,
    )


def predict_memory(setup: Setup, loading: Loading, limits: Limits) -> Estimate | None:
    """Return what one device must hold, or None if its size or that of the weights is unknown."""
    family = family_of(setup.engine.name)
    hardware = setup.hardware
    capacity_bytes = hardware.gpu_memory_bytes or (hardware.ram_bytes if family.traits.runs_on_cpu else None)
    if not capacity_bytes or not (loading.measured_weights_bytes or sum(loading.checkpoint.parameter_counts)):
        return None
    estimate = family.estimate_memory(setup, loading, limits, capacity_bytes)
    load = DeviceLoad(loading, setup.plan.shards, setup.settings.get("stages", 1))
    if "--enable-lora" in setup.flags:
        slots_bytes = setup.number("--max-loras", 1) * load.adapter_bytes(slot_rank(setup))
        estimate = replace(estimate, weights_bytes=estimate.weights_bytes + slots_bytes)
    # The check is in vLLM's config/compilation.py, and is made only before it captures whole CUDA graphs.
    has_graphs = "--enforce-eager" not in setup.flags and not NO_WHOLE_GRAPHS.search(str(setup.plan.env))
    if setup.engine.record and has_graphs:
        block_bytes = load.state_block_bytes(setup.text("--mamba-ssm-cache-dtype"))
        estimate = replace(estimate, state_block_bytes=block_bytes, sequences=limits.sequences)
    return estimate


def ask_real_engine(
    starts: Sequence[tuple[Checkpoint, ServingPlan]],
    adapters_of: Callable[[Setup], Sequence[Unmerged]] = lambda _: (),
) -> Sequence[Answer]:
    """Have the real engine try each model under its plan. The plans must all name one version."""
    questions = []
    for model, plan in starts:
        setup = read_setup(plan)
        loading = replace(predict_loading(model, setup), adapters=adapters_of(setup))
        questions.append(Question(model, plan, loading))
    return family_of(questions[0].plan.engine).ask(questions) if questions else []


def predict_limits(model: Checkpoint, plan: ServingPlan) -> Limits:
    family = family_of(plan.engine)
    setup = read_setup(plan)
    model = with_overrides(model, setup)
    return family.token_limits(model, setup, family.loader(model, setup, NOT_ASKED))


def predict_loader(model: Checkpoint, engine: Engine) -> Loader:
    """Return the code with which the engine loads the model under its default settings."""
    return family_of(engine.name).loader(model, read_setup(ServingPlan(engine=engine.name)), NOT_ASKED)


def compare_all_tensors(model: Checkpoint, engine: Engine) -> TensorComparison:
    """Compare the tensors of all the model's weight files, whichever of them the engine would choose."""
    return compare_tensors(model, engine, predict_loader(model, engine))


def with_loaded_values(model: Checkpoint, plan: ServingPlan) -> Checkpoint:
    """Add a summary of the values in the weight files that the engine would read."""
    return with_values(model, predict_loading(model, read_setup(plan)).checkpoint.weight_files)

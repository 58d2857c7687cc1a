"""Works out what vLLM does with a LoRA adapter that it serves unmerged: what it refuses, and what it does not apply.

It needs only the adapter's config and the names of its tensors, so it also judges an adapter that is not trained yet.
The sources are peft_helper.py, lora_model.py and model_manager.py in vLLM's lora/.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from packaging.version import Version

from tunegate.engines.plan import Dtype
from tunegate.engines.settings.classes import ClassRecord, ModelClass, class_record
from tunegate.engines.settings.variables import Setup
from tunegate.model.architecture.layout import OTHER_TOWER, text_part
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.lora.adapter import END_MODULE, PEFT_PREFIX
from tunegate.model.lora.adapter_config import PLAIN_STARTS, rank_and_scale
from tunegate.model.storage.files import ADAPTER_CONFIG

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
USUAL_RANK = 16
# Before this version, experts that are stored one by one get the scale of a plain LoRA.
SCALES_EXPERTS_SINCE = Version("0.30.0")
MATRIX = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB])")
SAVED_END = (".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")
FUSED_EXPERTS = re.compile(r"(.+\.experts)(\.base_layer)?")
# A model that runs in transformers keeps its names. These modules are joined, unless they are so already.
BACKEND_PACKED = {
    "qkv_proj": ["qkv_proj", "q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_up_proj", "gate_proj", "up_proj"],
}
ENDS_SWITCH = "--enable-lora-embedding-modules"
MERGE = "Merge the adapter with tunegate export, and serve the merged model."
THEN_MERGE = "merge the adapter with tunegate export."
OPTIONS = {
    "modules_to_save": "It holds whole modules, under modules_to_save",
    "use_dora": "It is a DoRA (use_dora)",
    "bias": "It trains biases",
    "lora_bias": "Its matrices have biases (lora_bias)",
    "trainable_token_indices": "It trains the rows of single tokens (trainable_token_indices)",
    "init_lora_weights": "It was started in a way that also changes the base's weights (init_lora_weights)",
    "alora_invocation_tokens": "It must act only after its invocation tokens",
    "layer_replication": "It repeats layers of the base",
    "use_qalora": "It is a QALoRA",
    "use_bdlora": "Its matrices are block-diagonal",
    "arrow_config": "It routes among several adapters",
}
# vLLM stops at the tensors of these options, even where it does not read the option.
WITH_OTHER_TENSORS = ("lora_bias", "trainable_token_indices")
MERGED_OPTIONS = ("modules_to_save", "use_dora", "bias", *WITH_OTHER_TENSORS)
UNMERGED_FIXES = {
    "init_lora_weights": "Convert it to a plain LoRA with PEFT's path_initial_model_for_weight_conversion. If this "
    "base holds the changed weights already, set the option to true.",
}

Effect = Literal["refused", "ignored", "doubtful"]


class Problem(NamedTuple):
    """Says what the engine does with something that its command line names. It is a row of a table."""

    subject: str
    effect: Effect
    """With `ignored`, the engine starts and answers as another model. With `doubtful`, it may."""
    cause: str
    fix: str


class Placed(NamedTuple):
    problems: list[Problem]
    not_checked: list[str]


def slot_rank(setup: Setup) -> int:
    return setup.number("--max-lora-rank", USUAL_RANK)


def adapted_modules(tensor_names: Collection[str]) -> list[str]:
    matches = (MATRIX.fullmatch(name.removeprefix(PEFT_PREFIX)) for name in tensor_names)
    return list(dict.fromkeys(match[1] for match in matches if match))


def _as_peft_names(module: str) -> str:
    """Return the name that PEFT matches its patterns with, which for fused experts is that of a parameter."""
    fused = FUSED_EXPERTS.fullmatch(module)
    return f"{fused[1]}.{'gate_up_proj' if fused[2] else 'down_proj'}" if fused else module


def needed_rank(config: Mapping[str, Any]) -> int:
    """Return the smallest `--max-lora-rank` that holds the adapter, or the largest that there is."""
    return next((rank for rank in RANKS if rank >= _largest_rank(config)), RANKS[-1])


def _largest_rank(config: Mapping[str, Any]) -> int:
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    return max((rank for rank in ranks if type(rank) is int), default=0)


def _invalid_config(config: Mapping[str, Any]) -> Problem | None:
    if (kind := str(config.get("peft_type", "LORA")).upper()) != "LORA":
        return Problem("peft_type", "refused", f"It is {kind}, and only LoRA is served", "Train a LoRA.")
    if config.get("task_type") not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        return Problem("task_type", "refused", f"It is for {config['task_type']}", "Use an adapter that writes text.")
    patterns = [config.get(key) or {} for key in ("rank_pattern", "alpha_pattern")]
    is_whole = "target_modules" in config and all(isinstance(pattern, dict) for pattern in patterns)
    numbers = [config.get("r"), config.get("lora_alpha"), *(n for each in patterns if is_whole for n in each.values())]
    if is_whole and all(isinstance(number, int | float) and 0 < number < 1e9 for number in numbers):
        return None
    cause = "It needs target_modules, and positive numbers for r, lora_alpha and their patterns"
    return Problem(ADAPTER_CONFIG, "refused", cause, "Save the adapter again with save_pretrained.")


def _is_set(option: str, value: object) -> bool:
    if option == "init_lora_weights":
        return (value.lower() if isinstance(value, str) else value) not in (*PLAIN_STARTS, "mica", "lora_ga")
    return bool(value) and value != "none"


def option_problems(config: Mapping[str, Any], tensor_names: Collection[str], setup: Setup) -> list[Problem]:
    """Judge what does not depend on the base: the options, the ranks, the scales and the kinds of tensors."""
    if invalid := _invalid_config(config):
        return [invalid]
    record = class_record(setup.engine)
    problems = []
    for option in (option for option in OPTIONS if _is_set(option, config.get(option))):
        effect: Effect = "refused" if option in (*record.refused_options, *WITH_OTHER_TENSORS) else "ignored"
        fix = MERGE if option in MERGED_OPTIONS else UNMERGED_FIXES.get(option, "Train it again without that option.")
        problems.append(Problem(option, effect, OPTIONS[option], fix))
    if not problems:
        others = (name for name in tensor_names if not MATRIX.fullmatch(name) and not name.endswith(SAVED_END))
        problems += [Problem(name, "refused", "This tensor is not a LoRA matrix", MERGE) for name in others]
    modules = adapted_modules(tensor_names)
    if not tensor_names:
        problems.append(Problem("tensors", "refused", "It holds no tensors", "Save the adapter again, gathered."))
    try:
        return [*problems, *_rank_problems(config, modules, setup), *_scale_problems(config, modules, setup, record)]
    except ValueError as error:
        return [*problems, Problem(ADAPTER_CONFIG, "refused", str(error), "Correct the pattern.")]


def _rank_problems(config: Mapping[str, Any], modules: list[str], setup: Setup) -> Iterator[Problem]:
    rank = _largest_rank(config)
    if rank > slot_rank(setup):
        fix = MERGE if rank > RANKS[-1] else f"Set --max-lora-rank to {needed_rank(config)}."
        yield Problem("r", "refused", f"Its rank is {rank}, and --max-lora-rank is {slot_rank(setup)}", fix)
    elif most := setup.number("--max-expert-lora-rank", 0):
        ranks = (rank_and_scale(config, _as_peft_names(module))[0] for module in modules if ".experts" in module)
        if (rank := max(ranks, default=0)) > most:
            cause = f"Its experts have rank {rank}, and --max-expert-lora-rank is {most}"
            yield Problem("r", "refused", cause, "Raise that flag, or leave it out.")


def _scale_problems(
    config: Mapping[str, Any], modules: list[str], setup: Setup, record: ClassRecord
) -> Iterator[Problem]:
    plain = {**config, "rank_pattern": {}, "alpha_pattern": {}}
    is_old = Version(record.version) < SCALES_EXPERTS_SINCE
    for module in modules:
        trained = rank_and_scale(config, _as_peft_names(module))[1]
        served = trained if record.reads_patterns else rank_and_scale(plain, module)[1]
        unread = "rank_pattern or alpha_pattern"
        if is_old and config.get("use_rslora") and re.search(r"\.experts\.\d", module):
            served = config["lora_alpha"] / config["r"]
            unread = "use_rslora for experts"
        if not math.isclose(trained, served):
            cause = f"It was trained with a scale of {trained:g}, and gets {served:g}, as {unread} is not read"
            yield Problem(module, "ignored", cause, f"Use the newest vLLM, or {THEN_MERGE}")


def server_problems(base: Checkpoint, setup: Setup, dtype: Dtype, *, has_adapters: bool) -> Iterator[Problem]:
    """Judge the flags for adapters, which can stop a server that has none yet."""
    switch = setup.flags.get("--enable-lora")
    if switch is None:
        if has_adapters:
            yield Problem("--enable-lora", "refused", "Adapters are named, and LoRA is off", "Add --enable-lora.")
        return
    known = class_record(setup.engine).model_class(base.named_class)
    if known and not known.takes_adapters and not _uses_backend(setup) and _is_recorded(setup):
        yield Problem(switch.variable, "refused", f"Its code for {base.named_class} takes no adapters", MERGE)
    slots = setup.number("--max-loras", 1)
    if setup.number("--max-cpu-loras", slots) < slots:
        yield Problem("--max-cpu-loras", "refused", f"It is below --max-loras, which is {slots}", "Leave it out.")
    if "--fully-sharded-loras" in setup.flags and slot_rank(setup) % setup.plan.shards:
        cause = f"A rank of {slot_rank(setup)} does not divide over {setup.plan.shards} shards"
        yield Problem("--fully-sharded-loras", "refused", cause, "Leave it out.")
    if dtype == "float32" and setup.hardware.gpus and "--lora-dtype" not in setup.flags:
        cause = "The GPU kernels for adapters take 16-bit floats, and the model is served in float32"
        yield Problem(switch.variable, "refused", cause, "Serve in bfloat16 or float16.")


def _uses_backend(setup: Setup) -> bool:
    return setup.text("--model-impl") == "transformers"


def _is_recorded(setup: Setup) -> bool:
    return setup.engine.core.endswith(f":{class_record(setup.engine).version}")


@dataclass(frozen=True)
class _Placing:
    """Finds the place of each adapted module in the model that vLLM builds."""

    base: Checkpoint
    setup: Setup
    record: ClassRecord
    known: ModelClass
    modules: Collection[str]
    is_declared_fused: bool

    @cached_property
    def _own_names(self) -> dict[str, str]:
        """Map the bare name of each module with weights to vLLM's name for it."""
        layout = self.base.layout
        assert layout is not None
        names = {*layout.linears, *(name.rpartition(".")[0] for name in (layout.embedding, layout.head))}
        names |= {name.removesuffix(".weight") for name, shape in layout.shapes.items() if len(shape) == 2}
        names |= set() if layout.is_partial else self.known.ends & {"lm_head"}  # Some types store it as embed_out.
        names |= {name.partition(".experts.")[0] + ".experts" for name in layout.shapes if ".experts." in name}
        return {layout.bare(name): self.known.own_name(name) for name in names}

    @cached_property
    def _places(self) -> set[str]:
        return set(self._own_names.values())

    @cached_property
    def _last_names(self) -> set[str]:
        return {name.rpartition(".")[2] for name in self._places}

    @cached_property
    def ends(self) -> Collection[str] | None:
        """A model that also sees takes adapters on its ends if its language model does. None is for not known."""
        if self.known.ends or not (self.base.layout and self.base.layout.is_partial):
            return self.known.ends
        inner_type = str(text_part(self.base.config).get("model_type"))
        usual = self.base.named_class.replace("ConditionalGeneration", "CausalLM")
        inner = self.record.model_class(self.setup.engine.library.studied_types.get(inner_type, usual))
        return inner.ends if inner else None

    def is_in_tower(self, module: str) -> bool:
        return bool(self.base.layout and self.base.layout.is_partial and OTHER_TOWER.search(module))

    def problem(self, module: str) -> Problem | None:
        assert self.base.layout is not None
        named = module.removesuffix(".base_layer") if FUSED_EXPERTS.fullmatch(module) else module
        name = self.known.own_name(named)
        if self.record.reads_text_names and self.base.layout.is_partial and re.match(r"model\.(?!lang)|lm_head", named):
            name = self._own_names.get(self.base.layout.bare(named), name)
        last = name.rpartition(".")[2]
        if END_MODULE.search(name) and self.ends is not None and last not in self.ends:
            return Problem(module, "refused", f"Its code for {self.base.named_class} takes no adapter on {last}", MERGE)
        if last in self.known.packed and last not in self.known.packed[last]:
            cause = f"It takes adapters on {' and '.join(self.known.packed[last])}, and not on the joined {last}"
            return Problem(module, "refused", cause, MERGE)
        if (
            name.partition(".experts")[0] + ".experts" in self._places
            and ".experts" in name
            and (problem := self._expert_problem(module))
        ):
            return problem
        if last not in self._last_names:
            return Problem(module, "refused", f"The model has no module named {last}", "Check it with its own base.")
        if name not in self._places:
            cause = "vLLM's code for the model has no module of this name"
            return Problem(module, "ignored", cause, f"If this is the model that it was trained on, {THEN_MERGE}")
        if last in self.known.unwrapped:
            return Problem(module, "ignored", f"It runs this model in transformers, and leaves {last} unadapted", MERGE)
        return self._switched_off(module, name)

    def _expert_problem(self, module: str) -> Problem | None:
        is_mixed = "--enable-mixed-moe-lora-format" in self.setup.flags
        wants_fused = self.is_declared_fused if is_mixed else self.known.fused_experts
        fused = FUSED_EXPERTS.fullmatch(module)
        if bool(fused) != wants_fused:
            forms = ("fused", "one by one") if fused else ("one by one", "fused")
            entry = f'name the adapter in --lora-modules as JSON, with "is_3d_lora_weight": {str(bool(fused)).lower()}'
            fix = f"Add --enable-mixed-moe-lora-format, and {entry}, or {THEN_MERGE}"
            return Problem(module, "refused", "Its experts are stored {}, and are expected {}".format(*forms), fix)
        if fused:
            partners = [fused[1], f"{fused[1]}.base_layer"]
        else:
            expert = module.rpartition(".")[0]
            partners = [f"{expert}.{last}" for last in self._expert_parts]
        if any(partner not in self.modules for partner in partners):
            return Problem(module, "refused", "It adapts only some of each expert's matrices", MERGE)
        return None

    @cached_property
    def _expert_parts(self) -> set[str]:
        return {name.rpartition(".")[2] for name in self._own_names if re.search(r"\.experts\.0\.", name)}

    def _switched_off(self, module: str, name: str) -> Problem | None:
        last = "experts" if ".experts" in name else name.rpartition(".")[2]
        if targets := self.setup.words("--lora-target-modules"):
            # vLLM wraps a joined module whole, whichever of its parts is named.
            joined = [each for whole, parts in self.known.packed.items() if last in parts for each in (whole, *parts)]
            if set(targets).isdisjoint([name, name.partition(".experts")[0] + ".experts", last, *joined]):
                cause = f"--lora-target-modules leaves out {last}"
                return Problem(module, "ignored", cause, f"Add {last} to that flag, or leave the flag out.")
        elif self.record.ends_need_switch and END_MODULE.search(name) and ENDS_SWITCH not in self.setup.flags:
            cause = "Adapters on the embedding and the head are off by default"
            return Problem(module, "ignored", cause, f"Add {ENDS_SWITCH}.")
        return None


def _model_class(base: Checkpoint, setup: Setup) -> ModelClass | None:
    engine = setup.engine
    own = None if _uses_backend(setup) else class_record(engine).model_class(base.named_class)
    is_plain = base.layout and not base.layout.is_partial and not base.geometry.active_experts
    is_served = base.named_class in engine.architectures or base.named_class in engine.backend_architectures
    backend = ModelClass(
        ends=class_record(engine).backend_ends, packed=BACKEND_PACKED, unwrapped=frozenset({"qkv_proj"})
    )
    return own or (backend if is_plain and is_served else None)


def place_modules(
    tensor_names: Collection[str], base: Checkpoint, setup: Setup, *, is_declared_fused: bool = False
) -> Placed:
    """Find the adapted modules that vLLM refuses, or loads and never applies.

    `is_declared_fused` is the `is_3d_lora_weight` of the adapter's entry in `--lora-modules`.
    """
    record = class_record(setup.engine)
    known = _model_class(base, setup)
    if known and not known.takes_adapters and _is_recorded(setup):
        return Placed([], [])
    if base.layout is None or known is None or not known.takes_adapters or setup.engine.record is None:
        why = f"how {setup.engine.name} builds {base.named_class or 'this model'} is not recorded; use --ask-engine"
        return Placed([], [f"whether each of an adapter's modules is applied ({why})"])
    modules = adapted_modules(tensor_names)
    modules = [module for module in modules if not any(f".{start}" in f".{module}" for start in known.skipped)]
    placing = _Placing(base, setup, record, known, set(modules), is_declared_fused)
    towers = list(filter(placing.is_in_tower, modules))
    problems = list(filter(None, (placing.problem(module) for module in modules if not placing.is_in_tower(module))))
    not_checked = []
    if towers and "--enable-tower-connector-lora" in setup.flags:
        not_checked.append("an adapter's modules in the vision tower (use --ask-engine)")
    else:
        problems += [tower_problem(module, is_all=len(towers) == len(modules)) for module in towers]
    if placing.ends is None and any(map(END_MODULE.search, modules)):
        not_checked.append("whether the embedding and the head take adapters (use --ask-engine)")
    if not _is_recorded(setup):
        not_checked.append(f"how {setup.engine.name} takes adapters (they were judged as for vLLM {record.version})")
    return Placed(problems, not_checked)


def tower_problem(module: str, *, is_all: bool) -> Problem:
    """Text never passes through a tower, so an adapter that has other modules too still serves for text."""
    cause = "Adapters on the vision tower and its connector are not applied"
    fix = f"If it was trained on images, try --enable-tower-connector-lora, or {THEN_MERGE}"
    return Problem(module, "ignored" if is_all else "doubtful", cause, fix)


def adapter_problems(
    config: Mapping[str, Any], tensor_names: Collection[str], base: Checkpoint, setup: Setup
) -> list[Problem]:
    """List why an adapter with this adapter_config.json and these tensors would not be served as it was trained."""
    placed = place_modules(tensor_names, base, setup)
    own = option_problems(config, tensor_names, setup)
    return [*server_problems(base, setup, setup.plan.dtype, has_adapters=True), *own, *placed.problems]

"""Reads what is known about each engine version from configs/engines/. The data files explain each fact."""

from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any, Literal

from packaging.version import Version

from tunegate.core.records import StrictModel
from tunegate.core.shipped import read_shipped
from tunegate.engines.recorded import EngineRecord, apply_change, engine_record, own_record, recorded_versions

FAMILIES = ("tgi", "vllm", "lmi", "hf-toolkit", "transformers-serve")
MODEL_FOLDER = "/opt/ml/model"
DEFAULT_ENGINE = "tgi:3.3.6"
NEWEST_IMAGE = "vllm:0.33.0"
"""This is the newest vLLM of which SageMaker is known to have an image."""
# A build from a checkout without tags calls itself 0.1.devN, however new it is.
UNTAGGED_BUILD = (0, 1)

Loader = Literal["native", "transformers", "auto-model", "none"]
Names = frozenset[str]
ANY_TYPE = "*"


class Library(StrictModel):
    """Describes the transformers release inside an engine's image."""

    studied_types: dict[str, str]
    causal_types: Names
    seq2seq_types: Names
    reads_rope_parameters: bool
    config_defaults: dict[str, dict[str, float]]
    rope_scaling_keys: dict[str, list[str]]
    unscaled_rope_types: Names
    derived_head_dim_types: Names
    tokenizer_class_names: dict[str, str]
    refuses_extra_token_list: bool
    rebuilds_llama_tokenizer: bool
    resets_prefix_space: bool
    refuses_bare_names_with_head: bool
    unreadable_tokenizer_forms: Names
    tasks: dict[str, list[str]]


class Quantization(StrictModel):
    takes: tuple[str, ...] = ()
    """If this is empty, nothing is known of the formats that it takes."""
    bits: float | None = None
    capability: float = 0
    with_dtype: bool = True
    only_float16: bool = False
    most_shards: int | None = None


class Variable(StrictModel):
    setting: str | None = None
    kind: Literal["text", "count", "whole", "length", "fraction", "flag", "switch"] | tuple[str, ...]
    may_be_blank: bool = False
    excludes: str | None = None


class Quirk(StrictModel):
    """Describes a config setting that an engine reads differently from transformers."""

    setting: str
    kind: Literal["config", "head", "head_dim", "option", "window"]
    types: Names | None = None
    since: str = "0"
    until: str = "999"
    when: str = "true"
    intended: str
    reads: str
    source: str


class OutputFormat(StrictModel):
    """Describes one way in which models write tool calls or reasoning."""

    pattern: str
    parsers: tuple[str, ...]


class Engine(StrictModel):
    """Describes one version of an engine. A fact that its data file does not list has the default given here."""

    name: str
    family: str
    core: str
    """This names the engine that loads the model. It differs from `name` for a container that wraps another engine."""
    nearest_record: str | None = None
    """This names the version whose record stands in, such as `vllm:0.30.0`. It is None if the engine has its own."""
    image_tag: str | None = None
    transformers: str
    library: Library
    quirks: tuple[Quirk, ...]
    variables: dict[str, Variable]
    other_variables: Names = frozenset()
    splits_json_lists: bool = False
    default_sequences: int | None = None
    default_shards: Literal["every GPU", "one GPU"] = "one GPU"
    needs_model_variable: bool = False
    invocations_chat: Literal["never", "by switch", "always"] = "always"
    chat_always_samples: bool = False

    own_code_loaders: frozenset[Loader] = frozenset()
    native_types: Names = frozenset()
    backend_types: Names = frozenset()
    failing_types: Names = frozenset()
    architectures: Names = frozenset()
    backend_architectures: Names = frozenset()
    auto_model_for: Names = frozenset()
    auto_model_when_set: dict[str, str] = {}
    loader_of_prefixed: dict[str, Loader] = {}
    remote_config_types: Names = frozenset()
    plain_attention_types: Names = frozenset()

    auto_model_below_capability: float = 0
    window_needs_ampere_types: Names = frozenset()
    capabilities: dict[str, float] = {}
    newest_capability: float | None = None
    newest_built_capability: float | None = None
    head_sizes: frozenset[int] = frozenset()
    bfloat16_types: Names = frozenset()
    image_only_types: Names = frozenset()
    fixed_dtype: Literal["float32"] | None = None

    unshardable_types: Names = frozenset()
    copied_kv_head_types: Names = frozenset()
    replicated_attention_types: Names = frozenset()
    expert_for_each_shard_types: Names = frozenset()
    whole_shared_expert_types: Names = frozenset()
    copies_kv_heads: bool = False
    drops_last_tokens: bool = False
    vocabulary_padding: int = 0

    skipped_name_parts: Names = frozenset()
    loaded_weights: Names = frozenset()
    fetched_weights: Names = frozenset()
    bare_name_types: Names = frozenset()
    bare_only_types: Names = frozenset()
    head_as_embedding_types: Names = frozenset()
    explicit_head_types: Names = frozenset()
    refuses_extra_tensors: bool = False
    fused_expert_types: Names = frozenset()
    packed_router_types: Names | None = None
    reads_both_wrapper_forms: bool = False
    needs_shared_key_norms: bool = False
    reads_mistral_format: bool = False
    stored_buffers: dict[str, str] = {}
    least_layers: dict[str, int] = {}

    config_defaults: dict[str, dict[str, float]] = {}
    partial_rotary_types: Names = frozenset()
    reads_nested_scaling: bool = False
    rope_scaling_keys: dict[str, list[str]] = {}
    rope_type_keys: dict[str, Literal["type", "only type", "not both"]] = {}
    yarn_extends_length: bool = False

    quantizations: dict[str, Quantization] = {}
    transformers_formats: tuple[str, ...] = ("float",)
    detected_quantizations: dict[str, str] = {}
    launcher_detects_quantization: bool = False
    obeys_declared_quantization: bool = False
    marlin_formats: Names = frozenset()
    reads_desc_act: bool = False

    token_defaults: Literal["fixed", "model", "memory"] | None = None
    prefill_fits_memory: bool = False
    obeys_model_max_length: bool = False
    chunks_prefill: bool | None = None
    memory_share: float = 1

    tool_formats: tuple[OutputFormat, ...] = ()
    reasoning_formats: tuple[OutputFormat, ...] = ()
    template_features: Names | None = None
    """The engine's own renderer of chat templates has these. It is None if transformers renders them."""
    template_replacements: dict[str, str] = {}
    adds_bos_to_chats: bool = False
    template_files: Names = frozenset()
    stop_list_types: Names = frozenset()
    slow_tokenizer_files: dict[str, list[str]] = {}
    slow_tokenizer_types: Names = frozenset()

    @cached_property
    def record(self) -> EngineRecord | None:
        if self.nearest_record:
            return load_engine(self.nearest_record).record
        return engine_record(self.core)

    def knows_quirks_of(self, model_type: str) -> bool:
        return model_type in self.library.studied_types

    def uses_own_code(self, loader: Loader) -> bool:
        """Return whether the engine's code, and not that of transformers, reads the config and quantized weights."""
        return loader in self.own_code_loaders

    def is_paged(self, model_type: str, loader: Loader) -> bool:
        """Return whether such a model runs with fused attention and a paged key/value cache."""
        return loader in ("native", "transformers") and model_type not in self.plain_attention_types

    def quantization(self, name: str | None) -> Quantization | None:
        return self.quantizations.get(name or "")

    def default_shard_count(self, gpus: int | None) -> int:
        return (gpus or 1) if self.default_shards == "every GPU" else 1

    def variable_for(self, setting: str) -> str | None:
        """Return the variable for a setting. If there are several, return the one that overrides the others."""
        return next((name for name, known in reversed(self.variables.items()) if known.setting == setting), None)


def includes_type(types: Names, model_type: str) -> bool:
    return model_type in types or ANY_TYPE in types


@cache
def _data(name: str) -> Any:
    return read_shipped("engines", f"{name}.yaml")


def _facts_at(histories: Mapping[str, Mapping[str, Any]], version: str) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for fact, history in histories.items():
        for since in sorted(history.keys() - {"source"}, key=Version):
            if Version(since) <= Version(version):
                facts[fact] = apply_change(facts.get(fact), history[since])
    return facts


def engine_names(family: str) -> list[str]:
    versions = {*_data(family)["versions"], *recorded_versions(family)}
    return [f"{family}:{version}" for version in sorted(versions, key=Version)]


def version_aliases(family: str) -> Mapping[str, str]:
    """Map the other names that some of a family's versions go by to those versions."""
    return dict(_data(family).get("aliases", {}))


def recommended_engines(family: str) -> list[str]:
    """List the family's default version, then the older ones that serve some model which the default does not."""
    return [f"{family}:{version}" for version in (_data(family)["default"], *_data(family)["older_choices"])]


def _recorded_facts(record: EngineRecord, quantizations: Mapping[str, Any]) -> dict[str, Any]:
    """Return the facts that a record replaces. The data file still says what each quantization needs."""
    return {
        "transformers": record["transformers"],
        "architectures": record["architectures"],
        "backend_architectures": record["backend_architectures"],
        "quantizations": {name: quantizations.get(name, {}) for name in record["quantizations"]},
    }


def nearest_known(name: str) -> str:
    """Name the known version that is most like this one: of its own minor version if there is one, else an earlier."""
    family, _, text = name.partition(":")
    version = Version(text)
    known = {each: Version(each.partition(":")[2]).release for each in engine_names(family)}
    if version.is_devrelease and version.release == UNTAGGED_BUILD:
        return list(known)[-1]
    choices = [each for each, release in known.items() if release[:2] == version.release[:2]] or list(known)
    return next((each for each in reversed(choices) if known[each] <= version.release), choices[0])


def _facts_of(name: str) -> dict[str, Any]:
    known = nearest_known(name)
    family, _, version = known.partition(":")
    data = _data(family)
    facts = _facts_at(data["facts"], version)
    record = engine_record(name)
    facts["nearest_record"] = None if known == name or record else known
    if known != name:
        facts["image_tag"] = None
    if "core" in facts:
        return _facts_of(facts["core"]) | facts
    quirks = (Quirk.model_validate(quirk) for quirk in data.get("quirks", ()))
    facts["quirks"] = [quirk for quirk in quirks if Version(quirk.since) <= Version(version) < Version(quirk.until)]
    if record := record or engine_record(known):
        facts |= _recorded_facts(record, facts["quantizations"])
    return {"core": name, "transformers": version} | facts


@cache
def _unrecorded_core(name: str) -> str | None:
    """Name the engine that loads the model, if this machine may come to have a record of it."""
    family, _, version = nearest_known(name).partition(":")
    core: str = _facts_at({"core": _data(family)["facts"].get("core", {})}, version).get("core", name)
    package, _, core_version = core.partition(":")
    shipped = recorded_versions(package)
    return core if shipped and core_version not in shipped else None


def load_engine(name: str) -> Engine:
    """Return the facts of any version. What is not known of it is taken from the nearest version that is known."""
    core = _unrecorded_core(name)
    own = own_record(core) if core else None
    # The facts change once the version is recorded. A record that was read stays cached, so its id is not used again.
    return _load_engine(name, id(own))


@cache
def _load_engine(name: str, own_record_id: int) -> Engine:
    facts = _facts_of(name)
    library = _facts_at(_data("transformers")["facts"], facts["transformers"])
    return Engine.model_validate({"name": name, "family": name.partition(":")[0], "library": library, **facts})

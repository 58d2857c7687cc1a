"""Collects an export's inputs, and plans it from their headers. The gates judge a forecast of the plan."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tunegate.core.errors import StageFailed
from tunegate.engines.catalog import Engine
from tunegate.engines.plan import ExportFormat
from tunegate.engines.settings import prompts
from tunegate.model.architecture.mistral_format import PARAMS, TEKKEN
from tunegate.model.checkpoint import (
    CONFIG,
    QUANTIZER_FILES,
    TEMPLATE_JINJA,
    TOKENIZER,
    Checkpoint,
    Document,
    code_files,
    expected_layout,
    is_own_module,
    read_checkpoint,
)
from tunegate.model.lora.adapter import Adapter, is_only_an_adapter, own_adapter, with_base, with_tokenizer_of
from tunegate.model.lora.adapter_config import unmergeable_option
from tunegate.model.packing import FLOAT
from tunegate.model.storage.files import ADAPTER_CONFIG, NEEDED_KINDS, ModelFiles, file_kind, with_files_of
from tunegate.model.storage.sources import open_source
from tunegate.model.tokenizer.template import default_template
from tunegate.model.weights.headers import INDEX_FILE, SINGLE_FILE, Header, Tensor
from tunegate.model.weights.values import Scan
from tunegate.stages.export.repair.config_files import repair_documents, require_same_meaning
from tunegate.stages.export.repair.tokenizer_files import Writer, tokenizer_files, with_bos, with_usual_system
from tunegate.stages.export.weight_plan import WeightOptions, engine_demands, plan_weights
from tunegate.stages.export.weights.recipes import Comparison, Recipe, Stored, Weights, are_equal
from tunegate.stages.export.weights.torch_files import with_torch_weights

SERVED_KINDS = ("config", "vocabulary", "settings", "notice")


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    """The model to export. With an adapter, this is the base model with the adapter's tokenizer."""
    adapter: Adapter | None = None
    changes: tuple[str, ...] = ()

    @property
    def inputs(self) -> list[ModelFiles]:
        return [self.checkpoint.files, *([self.adapter.own.files] if self.adapter else [])]


def _readable_files(files: ModelFiles, changes: list[str]) -> ModelFiles:
    """Refuse files that cannot be read, and present any torch weights as safetensors. This appends to `changes`."""
    for problem in files.storage_problems:
        is_needed = file_kind(problem.place) in (*NEEDED_KINDS, "adapter")
        is_lost = problem.kind in ("link", "broken-link") and is_needed and problem.place not in files.sizes
        if is_lost or problem.kind == "unreadable":
            cause = f"it links to {problem.detail}, which is not there" if is_lost else problem.detail
            message = f"This cannot be used: {cause}."
            raise StageFailed.of("export.source", problem.place, message, "Copy or pack it again.")
    files, change = with_torch_weights(files)
    if change:
        changes.append(change)
    return files


def gather(files: ModelFiles, base: str | None = None) -> Source:
    """Work out whether `files` hold a model, an adapter or bare weights, and add what they need from `base`."""
    changes: list[str] = []
    files = _readable_files(files, changes)
    own = read_checkpoint(files)
    if is_only_an_adapter(own):
        return with_adapter(own, base, changes)
    if ADAPTER_CONFIG in files.sizes and any(name.startswith("adapter_model.") for name in files.sizes):
        if base:
            return with_adapter(own, base, changes)
        message = "It holds both whole weights and an adapter, and nothing shows whether the adapter is already merged."
        remedy = "To merge the adapter, name its base with --base. If it is merged already, move its files away."
        raise StageFailed.of("export.source", files.label, message, remedy)
    if base:
        other = open_source(base)
        lacks_vocabulary = not any(file_kind(name) == "vocabulary" and name != TEKKEN for name in files.sizes)
        kinds = ("config", "notice", *(("vocabulary", "settings") if lacks_vocabulary else ()))
        taken = [name for name in other.sizes if file_kind(name) in kinds and name not in files.sizes]
        if CONFIG not in taken and not lacks_vocabulary:
            message = "This is a whole model, with its own config and tokenizer, so it has no use for a base."
            raise StageFailed.of("export.source", files.label, message, "Leave --base out.")
        own = read_checkpoint(with_files_of(files, other, taken))
        changes.append(f"took {', '.join(taken)} from the base")
    return Source(own, None, tuple(changes))


def with_adapter(own: Checkpoint, base: str | Checkpoint | None, changes: list[str]) -> Source:
    """Pair the adapter in `own` with its base model. Without `base`, use the one that its config names."""
    adapter = own_adapter(own)
    if cause := own.failures.get(ADAPTER_CONFIG) or unmergeable_option(adapter.config):
        remedy = "Merge it with PEFT's own merge_and_unload, and export the result."
        raise StageFailed.of("export.adapter-option", ADAPTER_CONFIG, f"The adapter cannot be merged: {cause}.", remedy)
    own.files.fetch(adapter.own.weight_files)
    if isinstance(base, Checkpoint):
        found: Checkpoint | None = base
        adapter = replace(adapter, base_name=base.files.label)
    else:
        found, adapter = with_base(adapter, base, lambda files: _readable_files(files, changes))
    if found is None or is_only_an_adapter(found):
        message = f"This is an adapter, and {adapter.base_failure or 'its base is an adapter too'}."
        raise StageFailed.of("export.base", own.files.label, message, "Name a whole base model with --base.")
    return Source(with_tokenizer_of(found, own), adapter, tuple(changes))


@dataclass(frozen=True)
class Tuning:
    """What the pipeline changes in a model, besides its weights."""

    tokenizer_json: str | None = None
    """The content of a tokenizer.json that replaces the base model's."""
    stop_tokens: Sequence[int] = ()
    unties_head: bool = False
    chat_template: str | None = None
    """A chat template that replaces the base model's."""
    system: str | None = None
    """The system prompt that the template supplies to a request without one."""
    trains: bool = True


@dataclass(frozen=True)
class ExportPlan:
    source: Checkpoint
    weights: Weights
    documents: Mapping[str, Document]
    small_files: Mapping[str, Writer]
    changes: Sequence[str]


def _json_bytes(document: Document) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def _plan_small_files(source: Checkpoint, weights: Weights, engine: Engine, tuning: Tuning) -> ExportPlan:
    """Complete the plan for `weights` with the repaired config, tokenizer and other small files."""
    source = replace(source, jinja_template=tuning.chat_template or source.jinja_template)
    stored = source.documents
    if tuning.system:
        source = with_usual_system(source, tuning.system)
    bos_token = None if tuning.trains else prompts.missing_bos(source, engine)
    if bos_token:
        source = with_bos(source, bos_token)
    documents, repairs = repair_documents(source, engine, tuning.stop_tokens, weights.config_edits)
    if source.packing.stored != FLOAT and weights.config_edits.get("quantization_config", True):
        kept_documents = documents
    else:
        kept_documents = {name: document for name, document in documents.items() if name not in QUANTIZER_FILES}
    # A model's custom Python modules import each other, so all are exported if its config names any of them.
    has_code = bool(code_files(source) & source.files.sizes.keys())
    served = [
        name
        for name in source.files.sizes
        if (file_kind(name) in SERVED_KINDS and (name in kept_documents or name not in documents))
        or (has_code and is_own_module(name))
    ]
    small_files: dict[str, Writer] = {name: partial(source.files.read, name) for name in served}
    for name, document in kept_documents.items():
        # They are compared as text, because Python takes 512.0 for 512, and an engine does not.
        is_changed = json.dumps(document, sort_keys=True) != json.dumps(stored.get(name), sort_keys=True)
        is_new = is_changed or (name not in served and source.is_translated and weights.outputs)
        if is_new and file_kind(name) in SERVED_KINDS:
            small_files[name] = partial(_json_bytes, document)
    rewritten, tokenizer_changes = tokenizer_files(source, engine, tuning.tokenizer_json)
    if bos_token and source.tokenizer:
        rewritten[TOKENIZER] = source.tokenizer.text.encode
        tokenizer_changes.append(f"{TOKENIZER}: adds {bos_token} before each text, as add_bos_token asks")
    if tuning.chat_template:
        tokenizer_changes.append(f"{TEMPLATE_JINJA}: wrote the template that was trained with")
    if tuning.system:
        tokenizer_changes.append("the chat template supplies data.system to a request without a system prompt")
    if source.jinja_template and (tuning.chat_template or tuning.system):
        rewritten[TEMPLATE_JINJA] = source.jinja_template.encode
    elif TEMPLATE_JINJA not in served and prompts.doubled_bos(source, engine, meant := prompts.meant_template(source)):
        # transformers adds no second BOS, so it needs the template as it was, and it prefers this file.
        rewritten[TEMPLATE_JINJA] = str(default_template(meant)).encode
        source = replace(source, jinja_template=default_template(meant))
    changes = [*weights.changes, *repairs, *tokenizer_changes]
    if left_out := [name for name in source.files.sizes if name not in (*served, *source.weight_files, INDEX_FILE)]:
        more = f" and {len(left_out) - 5} more" if len(left_out) > 5 else ""
        changes.append(f"left out {', '.join(left_out[:5])}{more}")
    return ExportPlan(source, weights, kept_documents, small_files | rewritten, changes)


def plan_export(
    source: Checkpoint,
    engine: Engine,
    adapter: Adapter | None = None,
    options: WeightOptions | None = None,
    tuning: Tuning | None = None,
    compare: Comparison = are_equal,
) -> ExportPlan:
    """Plan an export, or raise StageFailed for a problem that export cannot repair.

    With an adapter, `source` is the base model with the adapter's tokenizer.
    """
    for part in (source, *([adapter.own] if adapter else [])):
        for name, cause in part.failures.items():
            if file_kind(name) in SERVED_KINDS:
                raise StageFailed.of("export.source", name, f"This file cannot be used: {cause}.", "Correct it.")
    for kind, what in (("config", CONFIG), ("vocabulary", "tokenizer")):
        is_there = any(file_kind(name) == kind for name in source.files.sizes) or source.is_in_mistral_format
        if not is_there and source.tensors:
            remedy = "Use --base to name the model that it was trained from. Export then takes the file from there."
            raise StageFailed.of("export.source", source.files.label, f"There is no {what}.", remedy)
    weights = plan_weights(source, adapter, engine, options or WeightOptions(), compare)
    plan = _plan_small_files(source, weights, engine, tuning or Tuning(trains=False))
    require_same_meaning(source, plan.documents.get(CONFIG, {}))
    return plan


def forecast_export(
    source: Checkpoint,
    engine: Engine,
    tuning: Tuning | None = None,
    adapter: Adapter | None = None,
    quantize: ExportFormat | None = None,
) -> Checkpoint:
    """Return the checkpoint that an export would write, so that it can be judged before any weight is read.

    A problem that export cannot repair stays in the forecast, where a gate will block it. If the source is trained
    before it is exported, its weights must also load as they are stored. A model that cannot be quantized as asked
    raises StageFailed.
    """

    def same_digests(first: Recipe, second: Recipe) -> bool:
        summaries = (source.summary(each.tensor) if isinstance(each, Stored) else None for each in (first, second))
        return len({summary and summary.digest for summary in summaries}) == 1

    unties_head = bool((tuning and tuning.unties_head) or (adapter and adapter.unties_head))
    trains = bool(tuning and tuning.trains)
    options = WeightOptions(unties_head=unties_head, dequantizes=trains or bool(adapter), quantize=quantize)
    weights = Weights()
    # A search forecasts for several engines, and most of them need the same tensors.
    key = (options, engine_demands(source, engine))
    try:
        planned = source.remember(("plan", key), partial(plan_weights, source, None, engine, options, same_digests))
        weights = planned if planned.loads_as_stored or not trains else weights
    except StageFailed as error:
        if error.report.errors[0].rule == "export.quantize":
            raise
    plan = _plan_small_files(source, weights, engine, tuning or Tuning(trains=False))
    kept = [*plan.small_files, *([] if weights.outputs else [*source.weight_files, INDEX_FILE, PARAMS])]
    files = replace(
        source.files,
        sizes={n: source.files.sizes.get(n, 0) for n in kept if n in source.files.sizes or n in plan.small_files},
        open=lambda name: io.BytesIO(plan.small_files[name]()) if name in plan.small_files else source.files.open(name),
        source="folder",
        storage_problems=[problem for problem in source.files.storage_problems if problem.kind == "unreadable"],
    )
    forecast = replace(
        source,
        files=files,
        documents=plan.documents,
        jinja_template=plan.source.jinja_template,
        tokenizer=plan.source.tokenizer and plan.source.tokenizer.with_joined_merges,
        failures={name: cause for name, cause in source.failures.items() if name in kept},
        contents={name: content for name, content in source.contents.items() if name in kept},
    )
    if not weights.outputs:
        return forecast
    header, scan = source.remember(("planned file", key), lambda: _as_one_file(source, weights))
    forecast = replace(
        forecast,
        files=replace(files, sizes={**files.sizes, SINGLE_FILE: header.required_bytes}),
        all_headers={SINGLE_FILE: header},
        weight_files=[SINGLE_FILE],
        index=None,
        scans=None if source.scans is None else {SINGLE_FILE: scan},
    )
    is_untied = "tie_word_embeddings" in weights.config_edits
    return replace(forecast, layout=expected_layout(forecast)) if is_untied else forecast


def _as_one_file(source: Checkpoint, weights: Weights) -> tuple[Header, Scan]:
    """Return the header and the value summaries that the planned tensors would have if they were in one file."""
    tensors = []
    scan = {}
    offset = 0
    for name, output in weights.outputs.items():
        tensors.append(Tensor(name, SINGLE_FILE, output.dtype, output.recipe.shape, offset, output.size_bytes))
        if isinstance(output.recipe, Stored) and (summary := source.summary(output.recipe.tensor)):
            scan[offset] = summary
        offset += output.size_bytes
    return Header(SINGLE_FILE, tuple(tensors), offset), scan

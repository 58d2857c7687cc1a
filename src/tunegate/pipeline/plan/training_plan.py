"""The part of a plan that comes from the data: the rows, the trainer's options, the probes, and what would fail."""

import io
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tunegate.backends.compute import Compute
from tunegate.backends.keys import TrainingInputs
from tunegate.config.pipeline import Pipeline, Train
from tunegate.config.problems import raise_problems
from tunegate.config.sweep import combinations
from tunegate.config.trainer_options import BOOKKEEPING_OPTIONS, keeps_best
from tunegate.core.errors import ConfigError, StageFailed
from tunegate.core.privacy import Quoting, mask, shared
from tunegate.core.reuse import digest_of
from tunegate.core.system import gpus
from tunegate.engines.catalog import Engine
from tunegate.engines.loading.stored_forms import with_split_experts
from tunegate.engines.plan import GIB
from tunegate.gate.facts import NotChecked, Table
from tunegate.model.architecture.layout import Shape
from tunegate.model.checkpoint import Checkpoint, read_checkpoint
from tunegate.model.lora.adapter import ADAPTER_FILE
from tunegate.model.storage.files import ADAPTER_CONFIG, ModelFiles
from tunegate.model.weights.headers import encode_header, read_header
from tunegate.pipeline.plan.predecessor import Predecessor
from tunegate.pipeline.plan.starting_model import Continuation, StartingModel, find_continuation, require_same_tensors
from tunegate.stages.data.encode.special_tokens import measure_stop_rows
from tunegate.stages.data.encode.token_ids import marked_text, prompt_ids, special_tokens
from tunegate.stages.data.prepare import Encoding, PreparedData, prepare_data
from tunegate.stages.data.profile import EarlierSplit
from tunegate.stages.data.rows import Message, Row
from tunegate.stages.export.plan import Tuning, plan_export, with_adapter
from tunegate.stages.export.repair.config_files import served_stop_tokens
from tunegate.stages.export.repair.tokenizer_files import trained_tokenizer_json
from tunegate.stages.train import settings
from tunegate.stages.train.job import TrainedProbe
from tunegate.stages.train.lora import AdapterFit, fit_adapter
from tunegate.stages.train.step_plan import StepPlan, plan_steps
from tunegate.stages.train.training_memory import TrainingMemory

PROBES = 4
SHORT_PROMPT_TOKENS = 512
SHOWN_CHARACTERS = 1200
SHOWN_SKIPS = 5
EMPTY_SHARE = 0.9


def require_loadable(base: Checkpoint) -> None:
    """Raise if an engine would take these weights, and transformers would start from random ones in their place."""
    label = base.files.label
    if base.is_in_mistral_format:
        remedy = "Use the model's version for transformers, or make one with tunegate export."
        raise StageFailed.of("model.format", label, "The trainer cannot read Mistral's own format.", remedy)
    if base.layout and with_split_experts(base.layout, base.tensors) is not base.layout:
        message = f"Its experts are stored one by one, and for {base.model_type} the trainer reads only fused ones."
        raise StageFailed.of("model.format", label, message, "Use the model as it was before it was quantized.")


def adapter_forecast(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Checkpoint:
    """Return an adapter that has only its config and its header."""
    header = encode_header({name: ("F32", shape) for name, shape in shapes.items()})
    contents = {ADAPTER_FILE: header, ADAPTER_CONFIG: json.dumps(config, default=sorted).encode()}
    sizes = {ADAPTER_CONFIG: len(contents[ADAPTER_CONFIG])}
    sizes[ADAPTER_FILE] = read_header(ADAPTER_FILE, io.BytesIO(header)).required_bytes
    return read_checkpoint(ModelFiles("the adapter", sizes, lambda name: io.BytesIO(contents[name]), contents={}))


def require_mergeable(base: Checkpoint, fit: AdapterFit, engine: Engine) -> None:
    """Plan the merge of the adapter that training would save, of which the names and shapes are already known."""
    try:
        source = with_adapter(adapter_forecast(fit.config, fit.shapes), base, [])
        plan_export(source.checkpoint, engine, source.adapter, compare=operator.is_)
    except StageFailed as error:
        cause = error.report.errors[0]
        message = f"The trained adapter could not be merged. {cause.subject}: {cause.message}"
        raise ConfigError.of("config.invalid", "train.lora", message, "Leave out that option or module.") from None


@dataclass(frozen=True)
class TrainingPlan:
    data: PreparedData
    machine: settings.Machine
    hardware: settings.Hardware
    objective: Literal["sft", "dpo"]
    method: str
    swept: dict[str, Any]
    """The sweep's options, if this is one of its trials."""
    sft: dict[str, Any]
    lora: dict[str, Any]
    tuning: Tuning
    frozen_stop_rows: Table
    steps: StepPlan
    probes: list[tuple[list[Message], list[int]]]
    """The questions that identify the tuned model, each with its token ids."""
    fit: AdapterFit
    packs_by_default: bool
    continuation: Continuation
    recipe: str
    """A digest of the data and the options, which does not depend on the adapter that training goes on from."""
    train_digest: str | None
    chooses_ranks: bool
    evaluated_tokens: int | None
    """The length at which evaluation cuts a row, as training does."""

    @property
    def memory(self) -> TrainingMemory:
        return self.steps.memory

    def inputs(self, model: ModelFiles) -> TrainingInputs:
        most_ranks = len(self.machine.local_gpus) if self.chooses_ranks else 0
        return TrainingInputs(
            model=model,
            data_digest=self.data.digest,
            chat_template=self.tuning.chat_template,
            method=self.method,
            sft=self.sft,
            lora=self.lora,
            hardware=self.hardware,
            machine=self.machine,
            packs_by_default=self.packs_by_default,
            objective=self.objective,
            earlier_adapter=next((adapter.digest for adapter in self.continuation.lineage), None),
            train_digest=self.train_digest,
            other_ranks=[count for count in range(1, most_ranks + 1) if count != self.hardware.ranks],
        )

    @property
    def devices(self) -> dict[str, str]:
        """Return the variables that keep the ranks off the GPUs that other processes hold."""
        listed = self.machine.local_gpus
        return gpus.only(listed) if any(gpu.is_busy for gpu in listed) else {}

    def require_local_gpus(self) -> None:
        """Raise if this machine's GPUs would fail at the first step."""
        needed = self.memory.required_bytes
        for gpu in self.machine.local_gpus[: self.hardware.ranks]:
            # On a GPU that is all but empty, the estimate is too rough to refuse by. The trial step decides there.
            if gpu.free_bytes < min(needed, EMPTY_SHARE * gpu.memory_bytes):
                message = (
                    f"Training needs an estimated {needed / GIB:.1f} GiB on it, and other processes leave "
                    f"{gpu.free_bytes / GIB:.1f} of its {gpu.memory_bytes / GIB:.1f} GiB free."
                )
                remedy = (
                    "If that is a live vLLM, stop it with `tunegate down`, or give it less with "
                    "SM_VLLM_GPU_MEMORY_UTILIZATION or CUDA_VISIBLE_DEVICES in serve.env. Or train on SageMaker."
                )
                raise StageFailed.of("train.gpu-memory", gpu.uuid, message, remedy)
        if missing := settings.missing_compiler():
            message = f"On a GPU, TRL compiles the kernels of its loss with Triton, which needs {missing}."
            raise StageFailed.of("train.compiler", "this machine", message, "On Debian: apt install gcc python3-dev.")

    def question_of(self, probe: TrainedProbe) -> list[Message] | None:
        """Find the question behind a probe. The training may be an earlier run's, which had other held-out rows."""
        known = [*self.probes, *_probes(self.data.encoding.tokenizer, self.data.held_out.sample, self.tuning.system)]
        text = self.data.encoding.tokenizer.decode(probe.prompt)
        # Some templates write the date into a prompt, so its tokens may have changed since.
        alike = (turns for turns, _ in known if all(turn["content"].strip() in text for turn in turns))
        return next((turns for turns, ids in known if ids == probe.prompt), None) or next(alike, None)

    def to_dict(self) -> dict[str, Any]:
        data = self.data
        example = next((row.examples[0] for row in self.data.train.first), None)
        lengths = np.percentile([row.tokens for row in data.rows] or [0], (0, 50, 90, 99, 100), method="higher")
        return {
            "forms": dict(data.forms),
            "steps": settings.count_steps(self.sft, data.train, self.hardware.ranks),
            "tokens": self.steps.tokens,
            "computed_tokens": self.steps.computed_tokens,
            "no_shared_prefixes": self.steps.passes.no_trees,
            "row_tokens": dict(zip(("least", "median", "p90", "p99", "most"), map(int, lengths), strict=True)),
            "example": example and mask(marked_text(example, data.encoding.tokenizer)),
            "skipped": data.skipped,
        }

    @property
    def summary(self) -> list[str]:
        lines = [*self._rows_summary(), *filter(None, [self.continuation.note])]
        if self.machine.is_rented or self.hardware.device == "cuda":
            lines.append(f"training needs an estimated {self.memory.required_bytes / GIB:.1f} GiB for each rank")
        if busy := sum(gpu.is_busy for gpu in self.machine.local_gpus[self.hardware.ranks :]):
            lines.append(f"it leaves out {busy} of the GPUs, which other processes hold")
        return lines

    def _rows_summary(self) -> list[str]:
        data = self.data
        shown = self.to_dict()
        lines = [
            f"{data.source_rows:,} rows of {' and '.join(data.forms) or 'no known form'} with "
            f"{data.source_trained_tokens:,} trained tokens; {len(data.train):,} to train on, "
            f"{len(data.held_out):,} held out"
            + f", {len(data.validation):,} to choose the checkpoint"
            * bool(data.validation),
            *(f"{source} at {commit[:8]}" for source, commit in data.commits.items()),
            *(Quoting(f"skipped {what}", f"skipped {shared(what)}") for what in data.skipped[:SHOWN_SKIPS]),
        ]
        if len(data.skipped) > SHOWN_SKIPS:
            lines.append(f"and {len(data.skipped) - SHOWN_SKIPS:,} more, which --json lists")
        if count := len(data.corrections.rows):
            kinds = f"{len(data.added_prompts):,} with a new prompt, {data.held_out_corrections:,} of held-out rows"
            lines.append(f"corrections: {count:,} in all, {kinds}, which only judge the model")
        if not (example := shown["example"]):
            return lines
        if len(example) > SHOWN_CHARACTERS:
            example = f"{example[: SHOWN_CHARACTERS // 2]} [...] {example[-SHOWN_CHARACTERS // 2 :]}"
        steps = f"about {shown['steps']:,} packed" if self.sft.get("packing") else f"{shown['steps']:,}"
        spread = "tokens in a row: least {least}, median {median}, 90% within {p90}, 99% within {p99}, most {most}"
        return [
            *lines,
            f"{spread.format_map(shown['row_tokens'])} (max_length {self.sft['max_length'] or 'none'})",
            f"{steps} steps of {self.method}{' DPO' * (self.objective == 'dpo')} with {self.hardware}",
            self.steps.summary,
            Quoting("the first row, with what is trained in « »:"),
            *(Quoting(f"  {line}") for line in example.split("\n")),
        ]


class Trainer(NamedTuple):
    machine: settings.Machine
    hardware: settings.Hardware


def choose_trainer(pipeline: Pipeline, pipeline_file: Path, compute: Compute) -> Trainer:
    """Choose the devices to train on, and refuse the options that they do not support."""
    machine = compute.machine()
    hardware = settings.choose_hardware(pipeline.train, machine)
    trains = map(pipeline.train.with_options, combinations(pipeline.train.sweep))
    problems = (problem for train in trains for problem in settings.hardware_problems(train, hardware))
    raise_problems(pipeline_file, list(dict.fromkeys(problems)))
    return Trainer(machine, hardware)


def _trainer_options(
    trains: Sequence[Train], data: PreparedData, base: Checkpoint, hardware: settings.Hardware
) -> list[dict[str, Any]]:
    """Complete the options of each trial. All must score the validation rows in the same batches."""
    longest = max(split.longest_example_tokens for split in (data.train, data.validation))
    plain = list(map(settings.sft_options, trains))
    for train, sft in zip(trains, plain, strict=True):
        if "max_length" not in train.options:  # No row is cut unasked.
            sft["max_length"] = max(sft["max_length"], longest)
        if base.is_causal:
            settings.require_model_supports(sft, base.config, train.objective)
    options = plain
    if base.is_causal and trains[0].objective == "sft":
        packed = [settings.with_packing(sft, data.train, hardware, base.config) for sft in plain]
        options = packed if all(sft.get("packing") for sft in packed) else plain
    if not (data.encoding.validates and len(data.train)):
        return options
    batch = min(sft.get("per_device_train_batch_size", 8) for sft in options)
    steps = [settings.count_steps(sft, data.train, hardware.ranks) for sft in options]
    return [settings.with_validation(sft, data.validation, n, batch) for sft, n in zip(options, steps, strict=True)]


def _fit_of(train: Train, base: Checkpoint, continuation: Continuation) -> AdapterFit:
    if train.method == "full" or not base.is_causal:
        return AdapterFit(sum(base.parameter_counts), False, None)
    fit = fit_adapter(base.config, continuation.lora | train.lora)
    if continuation.files:
        require_same_tensors(continuation.files, fit)
    return fit


def plan_training(
    pipeline: Pipeline,
    model: StartingModel,
    tokenizer: Any,
    trainer: Trainer,
    *,
    folder: Path | None,
    live: Predecessor | None,
    earlier: EarlierSplit,
) -> list[TrainingPlan]:
    """Plan each trial of the sweep, or the one training. They differ only in what follows from their options."""
    assert pipeline.data is not None
    machine, hardware = trainer
    base = model.source.checkpoint
    swept = combinations(pipeline.train.sweep)
    trains = list(map(pipeline.train.with_options, swept))
    train = pipeline.train
    sft = settings.sft_options(trains[0])
    stops = served_stop_tokens(base) + ([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])
    max_length = train.options.get("max_length")
    validates = any(keeps_best(each.options) for each in trains)
    encoding = Encoding(tokenizer, max_length, stops, base.geometry.positions or None, train.objective, validates)
    data = prepare_data(pipeline.data, encoding, pipeline.quality.max_rows, folder, earlier)
    longest = max(sft["max_length"] or 0, data.train.longest_example_tokens, data.held_out.longest_example_tokens)
    # The trainer reads the held-out rows only to evaluate, and not even then if it has validation rows.
    is_apart = pipeline.data.held_out and (validates or sft.get("eval_strategy", "no") == "no")
    train_digest = data.train_digest if is_apart else None

    template = tokenizer.chat_template if pipeline.data.chat_template else None
    deciding = {name: value for name, value in train.options.items() if name not in BOOKKEEPING_OPTIONS}
    options = (template, train.objective, train.method, train.continue_from, deciding | train.sweep, train.lora)
    recipes = [digest_of(digest, *options) for digest in (train_digest, data.digest) if digest]
    adapters = {repr(each.lora): each for each in trains}
    # Each of them is refused if it contradicts the adapter that training goes on from.
    continuation, *_ = [find_continuation(each, live, model, [*recipes, data.digest]) for each in adapters.values()]
    fits = {name: _fit_of(each, base, continuation) for name, each in adapters.items()}
    fit, *others = fits.values()
    if any((each.unties_head, each.trained_head_rows) != (fit.unties_head, fit.trained_head_rows) for each in others):
        message = "Only some trials would train the head or the embeddings, and one export is planned for all."
        raise ConfigError.of("config.invalid", "train.sweep", message, "Train them in every trial, or in none.")

    texts = (turn["content"] for row in data.train.first for turn in row.row.messages)
    tuning = Tuning(
        trained_tokenizer_json(base, tokenizer, texts), data.stop_token_ids, fit.unties_head, template, pipeline.system
    )
    probed = [encoded.row for encoded in data.train.first] if train_digest else data.held_out.sample
    planned = partial(
        TrainingPlan,
        data=data,
        machine=machine,
        hardware=hardware,
        objective=train.objective,
        method=train.method,
        tuning=tuning,
        frozen_stop_rows=_frozen_stop_rows(base, data, fit),
        probes=_probes(tokenizer, probed, pipeline.system),
        continuation=continuation,
        recipe=recipes[0],
        train_digest=train_digest,
        chooses_ranks=train.ranks == "auto",
        evaluated_tokens=max_length if "max_length" in train.options else longest,
    )
    trials = []
    for chosen, own, sft in zip(swept, trains, _trainer_options(trains, data, base, hardware), strict=True):
        fit = fits[repr(own.lora)]
        lora = settings.lora_options(own) | continuation.lora | own.lora
        steps = plan_steps(own, sft, lora, base, data.train, trained=fit.parameters, machine=machine, hardware=hardware)
        packs = "packing" in sft.keys() - own.sft.keys()
        trials.append(planned(swept=chosen, sft=sft, lora=lora, steps=steps, fit=fit, packs_by_default=packs))
    return trials


def _frozen_stop_rows(base: Checkpoint, data: PreparedData, fit: AdapterFit) -> Table:
    if fit.trained_head_rows is None or not (frozen := data.ending_token_ids - fit.trained_head_rows):
        return []
    rows = measure_stop_rows(base, frozen, special_tokens(data.encoding.tokenizer))
    return (
        NotChecked("whether the base knows its end-of-turn token (its head cannot be read)") if rows is None else rows
    )


def _probes(tokenizer: Any, rows: Iterable[Row], system: str | None) -> list[tuple[list[Message], list[int]]]:
    """Pick distinct questions, and prefer short ones."""
    found = {}
    for row in rows:
        # The exported template would supply the system prompt, which rows of plain text do not get.
        has_system = system and row.is_text and tokenizer.chat_template
        question = [{"role": "system", "content": system}] * bool(has_system) + row.question
        try:
            ids = prompt_ids(question, tokenizer)
        except ValueError:
            continue
        found[tuple(ids)] = (question, ids)
    probes = (probe for probe in found.values() if probe[1])
    return sorted(probes, key=lambda probe: max(len(probe[1]), SHORT_PROMPT_TOKENS))[:PROBES]

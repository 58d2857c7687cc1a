"""Reads the adapters and the draft that are served beside a model, and measures how they and the flags fit it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tunegate.core.errors import TunegateError
from tunegate.core.privacy import mask
from tunegate.engines.answer import Answer
from tunegate.engines.catalog import MODEL_FOLDER
from tunegate.engines.loading.loaders import Loading, Unmerged
from tunegate.engines.logs.signatures import known_cause
from tunegate.engines.settings.prompts import meant_template
from tunegate.engines.settings.variables import Setup
from tunegate.engines.vllm import adapters, named_flags
from tunegate.engines.vllm.adapters import MERGE, THEN_MERGE, Problem
from tunegate.engines.vllm.flags import LORA_LISTS
from tunegate.gate.facts import Table
from tunegate.model.architecture.layout import OTHER_TOWER
from tunegate.model.checkpoint import Checkpoint, read_checkpoint
from tunegate.model.lora.adapter import ADAPTER_FILE, STARTS_AT_ZERO, Adapter, expected_adapter_shapes, own_adapter
from tunegate.model.lora.adapter_config import missing_tensors
from tunegate.model.storage.files import ADAPTER_CONFIG, ModelFiles
from tunegate.model.storage.sources import HUB_NAME, open_source
from tunegate.model.stored_values import with_values
from tunegate.model.tokenizer import template
from tunegate.stages.check.tables import UnmergedAdapter

PICKLED_ADAPTERS = ("adapter_model.bin", "adapter_model.pt")
SAVE_AGAIN = "Save the adapter again with save_pretrained."


def read_adapter(files: ModelFiles, *, quick: bool) -> Adapter:
    adapter = own_adapter(read_checkpoint(files))
    return adapter if quick else replace(adapter, own=with_values(adapter.own, adapter.own.weight_files))


def _open(path: str, model: Checkpoint) -> ModelFiles | None:
    """Open what a flag names, or return None if it lies where only the server can see it."""
    own = model.files
    if path.startswith(f"{MODEL_FOLDER}/"):
        start = path.removeprefix(f"{MODEL_FOLDER}/").rstrip("/") + "/"
        return replace(
            ModelFiles(path, {}, lambda name: own.open(start + name)),
            sizes={name.removeprefix(start): size for name, size in own.sizes.items() if name.startswith(start)},
            open_start=lambda name: own.peek(start + name),
            read_at=lambda name, offset, buffer: own.read_at(start + name, offset, buffer),
        )
    if os.path.isdir(os.path.expanduser(path)) or ("/" in path and HUB_NAME.fullmatch(path)):  # noqa: PTH111, PTH112
        with suppress(TunegateError, OSError):
            return open_source(path)
    return None


def served_adapters(model: Checkpoint, setup: Setup, given: Sequence[Adapter], *, quick: bool) -> list[Unmerged]:
    """List the adapters that were given, and those that `--lora-modules` names."""

    def read(path: str) -> Adapter | None:
        files = _open(path, model)
        if files is None:
            return None
        # Only a folder's values are sure to be at hand.
        return read_adapter(files, quick=quick or files.local_folder is None or files.source != "folder")

    served = {adapter.own.files.label: Unmerged(adapter.own.files.label, adapter) for adapter in given}
    for named in named_flags.named_adapters(setup):
        if not isinstance(named, Problem):
            adapter = model.remember(("adapter", named.path), partial(read, named.path))
            label = adapter.own.files.label if adapter else mask(named.path)
            served[label] = Unmerged(label, adapter, named.is_declared_fused)
    return list(served.values())


def measure_named(
    stored: Checkpoint, setup: Setup, loading: Loading, answer: Answer
) -> tuple[dict[str, Table], list[str]]:
    """Return the tables about adapters and flags, and what could not be judged. `stored` is without overrides."""
    model = loading.checkpoint
    flagged = [each for each in named_flags.named_adapters(setup) if isinstance(each, Problem)]
    flagged += adapters.server_problems(model, setup, loading.dtype, has_adapters=bool(loading.adapters))
    flagged += named_flags.override_problems(setup, stored, loading.loader)
    not_checked = list(named_flags.unjudged_flags(setup))
    if not setup.engine.splits_json_lists:
        several = (setup.flags[flag].variable for flag in LORA_LISTS if len(setup.words(flag)) > 1)
        not_checked += [f"{name} on SageMaker (the image of this version passes on only one value)" for name in several]

    if settings := named_flags.speculation(setup, model):
        path = named_flags.draft_path(settings)
        draft = stored.remember(("draft", path), partial(_read_draft, path, stored)) if path else None
        flagged += named_flags.speculation_problems(setup, model, draft)
        if settings["method"] not in named_flags.METHODS_WITHOUT_WEIGHTS:
            not_checked.append("the shapes of the draft's tensors, and the memory that it takes")
        if path and draft is None:
            not_checked.append(f"the draft {mask(path)} (it is not on this machine)")

    rows: list[UnmergedAdapter] = []
    for number, served in enumerate(loading.adapters):
        key = ("unmerged", served.label, setup.engine.name, tuple(setup.flags.items()), answer)
        problems, unjudged = model.remember(key, partial(_judge, served, number, model, setup, answer))
        rows += [UnmergedAdapter(*problem, served.label) for problem in problems]
        not_checked += unjudged
    return {"flags": flagged, "adapters": rows}, list(dict.fromkeys(not_checked))


def _read_draft(path: str, model: Checkpoint) -> Checkpoint | None:
    files = _open(path, model)
    return read_checkpoint(files) if files else None


def _judge(
    served: Unmerged, number: int, base: Checkpoint, setup: Setup, answer: Answer
) -> tuple[list[Problem], list[str]]:
    adapter = served.adapter
    if adapter is None:
        return [], [f"the adapter {served.label} (it is not on this machine; name a copy with --adapter)"]
    if unreadable := list(_unreadable(adapter)):
        return unreadable, []
    names = list(adapter.tensors)
    problems = adapters.option_problems(adapter.config, names, setup)
    if ADAPTER_FILE not in adapter.own.all_headers:
        options = [each for each in problems if each.subject != "tensors"]
        return options, [f"the tensors of {served.label} (pickles are never opened)"]
    said = next((each for each in answer.adapters if each.number == number), None)
    not_checked: list[str] = []
    if said is None:
        placed, not_checked = adapters.place_modules(names, base, setup, is_declared_fused=served.is_declared_fused)
    elif said.refusal:
        is_explained = any(problem.effect == "refused" for problem in problems)
        fix = (known_cause(said.refusal) or ("", MERGE))[1]
        placed = [] if is_explained else [Problem("tensors", "refused", f'It says "{said.refusal[:300]}"', fix)]
    else:
        own = adapters.place_modules(names, base, setup, is_declared_fused=served.is_declared_fused).problems
        placed = list(_unapplied(adapters.adapted_modules(said.unapplied), names, own, base))
    if not any(problem.effect == "refused" for problem in [*problems, *placed]):
        problems += _misfits(adapter, base)
    return [*problems, *placed, *_unread_files(adapter, base, setup)], not_checked


def _unapplied(modules: Sequence[str], names: Sequence[str], own: Sequence[Problem], base: Checkpoint) -> list[Problem]:
    """Report what the engine did not apply, with tunegate's own explanation where it has one."""
    explained = {problem.subject: problem for problem in own if problem.effect != "refused"}
    is_all = len(modules) == len(adapters.adapted_modules(names))

    def problem(module: str) -> Problem:
        if "vision_config" in base.config and OTHER_TOWER.search(module):
            return adapters.tower_problem(module, is_all=is_all)
        fix = f"Train without this module, or {THEN_MERGE}"
        return explained.get(module) or Problem(module, "ignored", "Its loader puts this into no layer", fix)

    return list(map(problem, modules))


def _unreadable(adapter: Adapter) -> Iterator[Problem]:
    own = adapter.own
    sizes = own.files.sizes
    for name in (ADAPTER_CONFIG, ADAPTER_FILE):
        if name in own.failures:
            yield Problem(name, "refused", f"This cannot be used: {own.failures[name]}", SAVE_AGAIN)
        elif name not in sizes and (name == ADAPTER_CONFIG or sizes.keys().isdisjoint(PICKLED_ADAPTERS)):
            yield Problem(name, "refused", "This file is not there", "Name the folder that PEFT saved.")
        elif name in own.all_headers and sizes[name] != own.all_headers[name].required_bytes:
            yield Problem(name, "refused", "The file is not as long as its header says", SAVE_AGAIN)


def _misfits(adapter: Adapter, base: Checkpoint) -> Iterator[Problem]:
    """Report tensors that are missing, misshapen or damaged. vLLM pads a matrix that is too small, and serves it."""
    stored = adapter.tensors
    if base.layout:
        shapes = expected_adapter_shapes(adapter, base.layout)
        missing = [name for name in shapes if name not in stored]
        with suppress(ValueError):  # vLLM never runs the patterns of target_modules.
            missing += missing_tensors(adapter, base.layout, base.tensors)
        cause = "Its config calls for this tensor, and it is not stored"
        yield from (Problem(name, "ignored", cause, SAVE_AGAIN) for name in dict.fromkeys(missing))
        for name, shape in shapes.items():
            if shape and name in stored and stored[name].shape != shape:
                cause = "This tensor does not have the shape that the model and the rank imply"
                fix = f"Serve it on the model that it was trained on. If it added tokens, {THEN_MERGE}"
                yield Problem(name, "ignored", cause, fix)
    summaries = {name: summary for name, tensor in stored.items() if (summary := adapter.own.summary(tensor))}
    for name in (name for name, summary in summaries.items() if summary.nonfinite_values):
        yield Problem(name, "ignored", "Some of its values are NaN or infinite", "Train it again.")
    updates = [summary.largest_magnitude for name, summary in summaries.items() if STARTS_AT_ZERO.search(name)]
    if updates and not any(updates):
        yield Problem("lora_B", "ignored", "These matrices are still zero, so it changes nothing", "Train it again.")


def _unread_files(adapter: Adapter, base: Checkpoint, setup: Setup) -> Iterator[Problem]:
    """Compare the files beside an adapter, which vLLM never reads, with those of the base."""
    own = adapter.own
    trained, served = (template.default_template(meant_template(model)) for model in (own, base))
    if trained and "--chat-template" not in setup.flags and _gives_other_prompts(trained, served):
        cause = "It was saved with another chat template than the base's, and only the base's is used"
        yield Problem("chat_template", "ignored", cause, f"Name its template with --chat-template, or {THEN_MERGE}")
    has_other_tokens = own.tokenizer and base.tokenizer and own.tokenizer.ids != base.tokenizer.ids
    if has_other_tokens and "--tokenizer" not in setup.flags:
        cause = "It was saved with another vocabulary than the base's, and only the base's is used"
        yield Problem("tokenizer.json", "doubtful", cause, f"Name its folder with --tokenizer, or {THEN_MERGE}")
    stops = {*own.stop_token_ids, own.eos_token_id} - {None}
    if base.tokenizer and stops - {*base.stop_token_ids, base.eos_token_id}:
        cause = "It was saved with stop tokens that the base lacks, and only the base's are used"
        yield Problem("eos_token", "doubtful", cause, f"Send them as stop_token_ids with each request, or {THEN_MERGE}")
    named = str(adapter.config.get("base_model_name_or_path") or "")
    repositories = {name.partition("@")[0].rpartition("/")[2].lower() for name in (named, base.files.label)}
    if base.files.source == "hub" and HUB_NAME.fullmatch(named) and len(repositories) > 1:
        cause = f"It was trained on {named}, and loads on any model of that shape"
        yield Problem("base_model_name_or_path", "doubtful", cause, "Serve it on that model.")


def _gives_other_prompts(trained: str, served: str | None) -> bool:
    if not served or trained == served:
        return not served
    try:
        return template.render_differently(*(template.for_serving(text, replacements={}) for text in (trained, served)))
    except ValueError:  # A template that is not valid Jinja cannot have been trained with.
        return False

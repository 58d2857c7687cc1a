"""Asks a real vLLM whether it would start a model. It gets the model's small files and the headers of its weights."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunegate.core.errors import StageFailed
from tunegate.core.privacy import mask
from tunegate.core.progress import note
from tunegate.engines.answer import STEPS, Answer, LoadedAdapter, LoadedParameter, LoadedTensor, Refusal
from tunegate.engines.base_family import Question
from tunegate.engines.catalog import MODEL_FOLDER, load_engine
from tunegate.engines.loading.loaders import Unmerged, weight_formats
from tunegate.engines.plan import GIB, ServingPlan
from tunegate.engines.vllm.environments import Unavailable, interpreter_for, run_inside
from tunegate.engines.vllm.first_use import make_askable
from tunegate.engines.vllm.token_comparison import token_differences
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.documents import size_limit
from tunegate.model.lora.adapter import ADAPTER_FILE
from tunegate.model.packing import FLOAT
from tunegate.model.storage.files import ADAPTER_CONFIG, file_kind
from tunegate.model.weights.headers import Header, encode_header

IMPORT_SECONDS = 300
SECONDS_PER_QUESTION = 300
MOST_STAGED_FILES = 200
# Neither code nor pickles are among these, so vLLM cannot run anything of the model's.
STAGED_FILE = re.compile(r"(?!\.)([^/]+/(?!\.))?[^/]+\.(json|jinja2?|j2|txt|ya?ml|tiktoken|model(\.v\w+)?)")
# These flags name files, which this machine has only if they are among the model's.
FILE_FLAGS = ("--chat-template", "--config", "--tokenizer", "--generation-config", "--hf-config-path")
PASSED_ON_VARIABLES = ("VLLM_ALLOW_LONG_MAX_MODEL_LEN",)
USUAL_GPU_BYTES = 24 * GIB
STEP_WORDS = {
    "settings": "reading of the settings",
    "config": "reading of the config",
    "model": "building of the model",
    "weights": "loading of the weights",
    "tokenizer": "loading of the tokenizer",
    "adapters": "loading of adapters",
    "tokens": "splitting of sample texts",
}


def ask(questions: Sequence[Question], arguments_of: Callable[[ServingPlan], list[str]]) -> list[Answer]:
    """Ask about starts of one version of vLLM. `arguments_of` gives the flags of each, with the container's paths."""
    name = questions[0].plan.engine
    try:
        make_askable(load_engine(name))
        engine = load_engine(name)  # Its facts are now those of its own record.
        version = engine.core.partition(":")[2]
        python = interpreter_for(version, engine.transformers)
        note(f"asking vLLM {version}")
        with tempfile.TemporaryDirectory(prefix="tunegate-") as scratch:
            folders = [Path(scratch, str(number)) for number in range(len(questions))]
            arguments = [arguments_of(question.plan) for question in questions]
            skipped = list(map(_write_question, questions, arguments, folders))
            most_seconds = IMPORT_SECONDS + SECONDS_PER_QUESTION * len(questions)
            run_inside(python, "loading", list(map(str, folders)), Path(scratch), most_seconds)
            return list(map(_read_answer, folders, skipped))
    except (Unavailable, OSError) as error:
        return [Answer(not_checked=[f"what {name} itself says ({mask(str(error))})"])] * len(questions)


def _stage_small_files(checkpoint: Checkpoint, folder: Path) -> bool:
    """Copy the files that hold settings and vocabularies. Return whether all of them could be copied."""
    files = checkpoint.files
    names = [name for name in files.sizes if STAGED_FILE.fullmatch(name) and file_kind(name) != "checkpoint"]
    names.sort(key=lambda name: file_kind(name) == "other")
    is_whole = True
    for name in names[:MOST_STAGED_FILES]:
        try:
            if files.sizes[name] > max(size_limit(name), size_limit("tokenizer.json") * (file_kind(name) != "other")):
                continue
            content = files.read(name)
        except (OSError, ValueError, StageFailed):
            is_whole = False
        else:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    return is_whole


def _stage_header(header: Header, path: Path) -> None:
    path.write_bytes(encode_header({each.name: (each.dtype, each.shape) for each in header.tensors}))


def _stage_adapters(adapters: Sequence[Unmerged], folder: Path) -> Iterator[tuple[int, str, bool]]:
    """Write each readable adapter's config and header. Yield its number, its folder, and whether it is called fused."""
    for number, (_, adapter, is_declared_fused) in enumerate(adapters):
        if adapter and adapter.config and ADAPTER_FILE in adapter.own.all_headers:
            own = folder / f"adapter-{number}"
            own.mkdir()
            (own / ADAPTER_CONFIG).write_text(json.dumps(adapter.config))
            _stage_header(adapter.own.all_headers[ADAPTER_FILE], own / ADAPTER_FILE)
            yield number, str(own), is_declared_fused


def _local_arguments(arguments: Sequence[str], folder: Path) -> Iterator[str | None]:
    """Point the arguments at the staged files. None stands for a flag that is left out, as its file is elsewhere."""
    words = iter(arguments)
    for word in words:
        if word not in FILE_FLAGS:
            yield word.replace(MODEL_FOLDER, str(folder))
        elif (value := next(words, None)) is None:
            yield word
        elif value.startswith(MODEL_FOLDER) or "{" in value or "/" not in value:
            yield from (word, value.replace(MODEL_FOLDER, str(folder)))
        else:
            yield None


def _write_question(question: Question, arguments: Sequence[str], folder: Path) -> list[str]:
    """Write the question and the model's files. Return what cannot be asked."""
    checkpoint, plan, loading = question
    model = folder / "model"
    model.mkdir(parents=True)
    has_all_files = _stage_small_files(checkpoint, model)
    for name, header in checkpoint.all_headers.items():
        _stage_header(header.as_stored or header, model / name)
    local = list(_local_arguments(arguments, model))
    # Other rules report a file that cannot be read, and vLLM would only find it missing.
    has_weights = not loading.pickled_weights and not any(name.endswith(".safetensors") for name in checkpoint.failures)
    skipped = {
        "weights": "" if has_weights else "they need readable safetensors files",
        "tokenizer": "" if has_all_files and None not in local else "a file that it may need is not at hand",
    }
    asked = {
        "arguments": [word for word in local if word is not None],
        "steps": [step for step in (*STEPS, "tokenizer") if not skipped.get(step)],
        "adapters": list(_stage_adapters(loading.adapters, folder)),
        "env": {name: text for name, text in plan.env.items() if name in PASSED_ON_VARIABLES},
        "gpu": plan.hardware.gpu or "",
        "gpu_bytes": plan.hardware.gpu_memory_bytes or USUAL_GPU_BYTES,
        "has_own_code": any(document.get("auto_map") for document in (checkpoint.config, checkpoint.tokenizer_config)),
        "quantizes_on_loading": bool(plan.quantize and checkpoint.packing.stored == FLOAT)
        and FLOAT in weight_formats(load_engine(plan.engine), loading),
    }
    (folder / "question.json").write_text(json.dumps(asked))
    return [_not_checked(step, reason) for step, reason in skipped.items() if reason]


def _not_checked(step: str, reason: str) -> str:
    return f"vLLM's own {STEP_WORDS[step]} ({reason})"


def _read_answer(folder: Path, skipped: list[str]) -> Answer:
    if not (folder / "answer.json").exists():
        return Answer(not_checked=["what vLLM itself says (its process ended without an answer)"])
    said: dict[str, Any] = json.loads((folder / "answer.json").read_text().replace(str(folder / "model"), MODEL_FOLDER))
    faults = [_not_checked(step, f"it cannot be tried here: {mask(words)[:200]}") for step, words in said["faults"]]
    differences = None
    if said.get("samples"):
        try:
            differences = token_differences(said["samples"], folder / "model")
        except ValueError as error:
            faults.append(f"whether vLLM splits text as training does ({error})")
    return Answer(
        passed=said["passed"],
        refusals=[Refusal(*row) for row in said["refusals"]],
        not_checked=[*faults, *skipped],
        parameters=[LoadedParameter(*row) for row in said.get("parameters", ())],
        tensors=[LoadedTensor(*row) for row in said.get("tensors", ())],
        weights_bytes=said.get("weights_bytes"),
        adapters=[LoadedAdapter(*row) for row in said.get("adapters", ())],
        token_differences=differences,
    )

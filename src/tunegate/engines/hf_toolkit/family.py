"""Implements `EngineFamily` for SageMaker's inference toolkit, which runs a transformers pipeline."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tunegate.engines.answer import Answer
from tunegate.engines.base_family import EngineFamily, Traits
from tunegate.engines.catalog import Engine, Loader
from tunegate.engines.loading import loaders
from tunegate.engines.loading.config_differences import Setting, SettingKind
from tunegate.engines.loading.loaders import Loading
from tunegate.engines.plan import ServingPlan
from tunegate.engines.settings.variables import Setup
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.weights.headers import SINGLE_FILE

DEFAULT_TASKS = {"causal": "text-generation", "seq2seq": "text2text-generation"}
# The toolkit infers the task from a class name with one of these endings.
TASK_SUFFIXES = ("ForCausalLM", "GPT2LMHeadModel", "ForConditionalGeneration", "T5WithLMHeadModel")
SINGLE_PICKLE = "pytorch_model.bin"


class Toolkit(EngineFamily):
    traits = Traits(
        name="hf-toolkit",
        image_words=("huggingface",),
        runs_on_cpu=True,
        runs_code_folder=True,
        downloads_named_model=True,
        serves_chat=False,
    )

    def loader(self, model: Checkpoint, setup: Setup, answer: Answer) -> Loader:
        return loaders.auto_model_loader(model, setup.engine, loaders.has_trusted_code(model, setup.trusts_remote_code))

    def loads_pickles(self, *, has_safetensors: bool, fetches_from_hub: bool) -> bool:
        return True

    def task_settings(self, setup: Setup, loading: Loading) -> Iterator[Setting]:
        if loading.loader != "none":
            yield from _weight_form(setup.engine, loading)
            yield from _task(loading.checkpoint, setup.engine.library.tasks, setup.settings.get("task"))

    def launch_command(self, plan: ServingPlan, model_folder: str) -> list[str]:
        return ["serve"]

    def request_body(
        self, plan: ServingPlan, text: str, messages: Sequence[Mapping[str, Any]] | None, new_tokens: int
    ) -> dict[str, Any]:
        return {"inputs": text, "parameters": {"max_new_tokens": new_tokens, "do_sample": False}}


def _weight_form(engine: Engine, loading: Loading) -> Iterator[Setting]:
    pickles = loading.pickled_weights
    present = {
        SINGLE_PICKLE: SINGLE_PICKLE in pickles,
        "sharded .bin files": any(name != SINGLE_PICKLE for name in pickles),
        "safetensors": bool(loading.checkpoint.weight_files) or SINGLE_FILE in loading.checkpoint.files.sizes,
    }
    kind: SettingKind = "fetched_weights" if loading.fetches_from_hub else "loaded_weights"
    accepted = engine.fetched_weights if loading.fetches_from_hub else engine.loaded_weights
    if forms := [form for form, is_there in present.items() if is_there]:
        form = next((form for form in forms if form in accepted), forms[0])
        yield Setting("weights", kind, form, form if form in accepted else " or ".join(sorted(accepted)))


def _task(checkpoint: Checkpoint, known_tasks: Mapping[str, Sequence[str]], named: str | None) -> Iterator[Setting]:
    if "code/inference.py" in checkpoint.files.sizes:
        return  # The script may load the model in its own way.
    if not checkpoint.is_generative:
        return  # Only the tasks that generate text are known here.
    kind = "seq2seq" if checkpoint.geometry.encoder_decoder else "causal"
    is_inferred = checkpoint.named_class.endswith(TASK_SUFFIXES)
    chosen = named or (DEFAULT_TASKS[kind] if is_inferred else "")
    pipeline = "translation" if chosen.startswith("translation") else chosen
    if kind not in known_tasks.get(pipeline, ()):
        if pipeline in known_tasks:
            outcome = f"would run {chosen}"
        else:
            outcome = f"has no task {chosen}" if chosen else "cannot infer one"
        yield Setting("HF_TASK", "task", DEFAULT_TASKS[kind], outcome)
    elif chosen == "conversational":
        yield Setting("HF_TASK", "unusual_task", DEFAULT_TASKS[kind], chosen)


FAMILY = Toolkit()

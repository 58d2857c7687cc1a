"""The interface behind which engine families differ.

Facts that change between a family's versions are data in configs/engines/. A family holds the logic that reads them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunegate.engines.answer import Answer
from tunegate.engines.catalog import Engine, Loader
from tunegate.engines.loading import loaders
from tunegate.engines.loading.config_differences import Setting
from tunegate.engines.loading.loaders import Loading
from tunegate.engines.loading.memory_estimate import DeviceLoad, Estimate
from tunegate.engines.loading.sharding import Split, config_splits
from tunegate.engines.plan import Dtype, ServingPlan
from tunegate.engines.settings.variables import Limits, PassedVariables, Setup, VariableProblem, planned_variables
from tunegate.model.checkpoint import Checkpoint

ASSUMED_TOKENS = 512  # An engine that has no limits and reserves no cache is estimated for one short request.


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Holds what is true of every version of a family."""

    name: str
    """The name comes before the colon in `tgi:3.3.6`, and is also the name of the family's data file."""
    sagemaker_frameworks: tuple[str, ...] = ()
    """The SageMaker SDK lists the images under these names, the preferred one first. With none, it is not deployed.

    An `image_tag` names an image of the last one.
    """
    image_words: tuple[str, ...]
    """A Compose service whose image name contains one of these words is taken to run an engine."""
    image_pattern: str | None = None
    """This regular expression finds the family's image in pasted text. Its one group is the version."""
    flag_prefix: str = ""
    """The container reads the launcher's flag `--a-b` from the variable with this prefix and the name `A_B`."""
    versions_offered: int = 0
    """Up to this many of the recommended versions are offered as alternatives to users of another family."""
    load_time_quantizations: tuple[str, ...] = ()
    """These quantizations shrink float weights during loading, so they are offered as alternatives."""
    slow_loader: Loader | None = None
    """This loader serves a model but slowly, so alternatives that need it are listed later."""
    runs_on_cpu: bool = False
    runs_code_folder: bool = False
    """Whether the container runs the Python files in the model's `code/` folder."""
    sagemaker_defaults: tuple[tuple[str, str], ...] = ()
    """These variables turn off what AWS's image adds to the engine that was judged."""
    downloads_named_model: bool = False
    """Whether a Hub name in the model variable stands for the model that is being checked."""
    serves_chat: bool = True
    """Whether the chat template and the stop tokens matter to the engine."""
    ignores_stop: bool = False
    """Whether a request can ask, with `ignore_eos`, for an answer of its full length."""
    can_be_asked: bool = False
    """Whether the engine's own loader can be run without a GPU."""


class Question(NamedTuple):
    """One start that a real engine is asked to try."""

    model: Checkpoint
    """This has all the model's files, because the engine chooses among them itself."""
    plan: ServingPlan
    loading: Loading


class EngineFamily(ABC):
    """Answers every question about an engine whose answer depends on its family, in the order in which they arise.

    The default answers are those of an engine that leaves the model to transformers.
    """

    traits: Traits

    # Reading the settings

    def pasted_variables(self, engine: Engine, words: Sequence[str]) -> tuple[list[tuple[str, str]], Sequence[str]]:
        """Read pasted words that are in a form of the family's own. Return the variables, and the other words."""
        return [], words

    def stored_variables(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        """Return the variables that a file of the model sets. They win over the container's."""
        return {}

    def passed_variables(self, engine: Engine, env: Mapping[str, str]) -> PassedVariables:
        """Return what the container makes of its variables before the engine reads them."""
        return PassedVariables.unchanged(env)

    def token_settings(self, total_tokens: int) -> dict[str, int]:
        """Return the settings that limit a request to this many tokens. It is empty if the engine has none."""
        return {}

    # Working out what is loaded

    @abstractmethod
    def loader(self, model: Checkpoint, setup: Setup, answer: Answer) -> Loader:
        """Return which code loads the model, or `none` if the engine cannot load it."""

    def weight_files(self, model: Checkpoint, engine: Engine, loader: Loader) -> Sequence[str]:
        """Return the safetensors files that the engine reads. An index may name files that do not exist."""
        return loaders.transformers_weight_files(model)

    def loads_pickles(self, *, has_safetensors: bool, fetches_from_hub: bool) -> bool:
        """Return whether the engine would load pytorch_model*.bin files if the model has any."""
        return not has_safetensors

    def default_dtype(self, model: Checkpoint, setup: Setup, loader: Loader, quantize: str | None) -> Dtype:
        """Return the dtype that the engine computes in when no variable names one."""
        return setup.engine.fixed_dtype or loaders.saved_dtype(model)

    # Measuring what is loaded

    def token_limits(self, model: Checkpoint, setup: Setup, loader: Loader) -> Limits:
        """Return the token limits in force, with the engine's defaults for those that are not set."""
        return Limits(input_tokens=None, prefill_tokens=ASSUMED_TOKENS, cached_tokens=ASSUMED_TOKENS)

    def variable_problems(self, setup: Setup, loading: Loading) -> Iterable[VariableProblem]:
        """Return the conflicts that only this family has among its variables, or between them and the model."""
        return ()

    def task_settings(self, setup: Setup, loading: Loading) -> Iterable[Setting]:
        """Compare the kind of model, and the form of its weights, with what the container is able to run."""
        if not loading.checkpoint.is_generative:
            yield Setting("architectures", "head_kind", loading.checkpoint.named_class, "a language model")

    def reads_index(self, loader: Loader) -> bool:
        """Return whether the engine opens model.safetensors.index.json."""
        return True

    def stop_tokens(self, model: Checkpoint, engine: Engine, loader: Loader) -> Sequence[int | None]:
        """Return the token ids at which the engine stops. None stands for a tokenizer that has no such token."""
        return loaders.configured_stop_tokens(model)

    def splits(self, checkpoint: Checkpoint, setup: Setup, loader: Loader, shards: int) -> Iterable[Split]:
        """Return each size that the engine divides among this many shards, with what is left over."""
        return config_splits(checkpoint, setup.engine, shards)

    def estimate_memory(self, setup: Setup, loading: Loading, limits: Limits, capacity_bytes: int) -> Estimate:
        """Return what one device of this capacity must hold for the engine to finish its warm-up."""
        load = DeviceLoad(loading, shards=setup.plan.shards, stages=1)
        return load.full_prefill_estimate(limits, setup.usable_bytes(capacity_bytes), load.weights_bytes(setup.engine))

    def ask(self, questions: Sequence[Question]) -> Sequence[Answer]:
        """Have the real engine try these starts, which are all of one version. This may install it first."""
        return [
            Answer(not_checked=[f"what {each.plan.engine} itself says (it cannot be run here)"]) for each in questions
        ]

    # Starting and asking the container

    def launch_variables(self, plan: ServingPlan, model_folder: str, *, chat: bool) -> dict[str, str]:
        """Return the variables that make the container serve the folder as planned, the plan's own among them."""
        return planned_variables(plan, model_folder)

    @abstractmethod
    def launch_command(self, plan: ServingPlan, model_folder: str) -> list[str]:
        """Return the command that serves the folder as planned, given the variables of `launch_variables`."""

    def request_body(
        self, plan: ServingPlan, text: str, messages: Sequence[Mapping[str, Any]] | None, new_tokens: int
    ) -> dict[str, Any]:
        """Return a request for a greedy answer, in the form that the container's /invocations route takes.

        It sends `messages` if they are given and the container accepts them, and otherwise sends `text`.
        """
        # The request names no model, because vLLM refuses any name but its own.
        prompt = {"messages": list(messages)} if messages else {"prompt": text}
        return {**prompt, "max_tokens": new_tokens, "temperature": 0}

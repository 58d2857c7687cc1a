"""Implements `EngineFamily` for `transformers serve`, in the transformers that tunegate itself trains with."""

from tunegate.engines.answer import Answer
from tunegate.engines.base_family import EngineFamily, Traits
from tunegate.engines.catalog import Loader
from tunegate.engines.plan import ServingPlan
from tunegate.engines.settings.variables import Setup
from tunegate.model.checkpoint import Checkpoint


class TransformersServe(EngineFamily):
    traits = Traits(name="transformers-serve", image_words=(), runs_on_cpu=True)

    def loader(self, model: Checkpoint, setup: Setup, answer: Answer) -> Loader:
        return "auto-model" if model.layout else "none"

    def launch_variables(self, plan: ServingPlan, model_folder: str, *, chat: bool) -> dict[str, str]:
        return dict(plan.env)

    def launch_command(self, plan: ServingPlan, model_folder: str) -> list[str]:
        return ["transformers", "serve", model_folder]


FAMILY = TransformersServe()

"""The part of a plan for `serve.adapter`: the base that the adapter is served on, and what vLLM needs for that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tunegate.backends.keys import base_export_key
from tunegate.config.pipeline import Pipeline
from tunegate.core.errors import ConfigError, Report
from tunegate.engines.plan import ServingPlan
from tunegate.engines.prediction import read_setup
from tunegate.engines.vllm import adapters
from tunegate.engines.vllm.flags import variable_of
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.lora.adapter import Adapter, own_adapter
from tunegate.pipeline.plan.data_plan import DataPlan
from tunegate.pipeline.plan.starting_model import StartingModel
from tunegate.pipeline.plan.training_plan import adapter_forecast
from tunegate.stages.export.plan import Tuning

# Pipelines share a server only if these are the same, so they leave room for the usual ranks and for several pipelines.
LEAST_RANK = 32
ADAPTERS_AT_ONCE = 8
MERGING_WORKS = "Remove serve.adapter: merged into its base, it serves as it was trained."
RECOMMENDATION = "with serve.adapter: true, a release would load onto the running base, and no request would wait"


@dataclass(frozen=True)
class UnmergedPlan:
    adapters: list[Adapter]
    """The real one will have the config and the shapes of one of these."""
    tuning: Tuning | None
    """What the export changes in the base. `data.system` is left to the proxy, so that pipelines can share a base."""
    base_key: str

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Add vLLM's flags to the user's. The base's name makes plans equal only if their bases are."""
        name = {variable_of("--served-model-name"): f"base-{self.base_key}"}
        return _lora_variables(self.adapters) | dict(env) | {variable_of("--enable-lora"): "true"} | name


def _lora_variables(served: list[Adapter]) -> dict[str, str]:
    rank = max(LEAST_RANK, *(adapters.needed_rank(adapter.config) for adapter in served))
    flags = {"--enable-lora": "true", "--max-lora-rank": rank, "--max-loras": ADAPTERS_AT_ONCE}
    return {variable_of(flag): str(value) for flag, value in flags.items()}


def _adapters(model: StartingModel, rows: DataPlan) -> list[Adapter]:
    forms = [(fit.config, fit.shapes) for fit in rows.fits]
    if given := model.source.adapter:
        forms.append((given.config, {name: each.shape for name, each in given.tensors.items()}))
    return [own_adapter(adapter_forecast(*form)) for form in forms]


def plan_unmerged(pipeline: Pipeline, model: StartingModel, rows: DataPlan, engine: str) -> UnmergedPlan | None:
    if not (pipeline.serve and pipeline.serve.adapter) or rows.tokenizer_failure:
        return None
    if not (served := _adapters(model, rows)):
        message = f"Nothing is trained, and {model.files.label} is a whole model."
        raise ConfigError.of("config.invalid", "serve.adapter", message, "Name an adapter as model, or remove it.")
    tuning = replace(rows.tuning, system=None) if rows.training and rows.tuning else None
    base = model.inputs.get("base") or model.inputs["model"]
    key = base_export_key(base, model.source.checkpoint.files, engine, tuning, pipeline.export.quantize)
    return UnmergedPlan(served, tuning, key)


def would_serve_unmerged(model: StartingModel, rows: DataPlan, forecast: Checkpoint, plan: ServingPlan) -> bool:
    if not (served := _adapters(model, rows)):
        return False
    setup = read_setup(plan.model_copy(update={"env": _lora_variables(served) | plan.env}))
    return not any(adapters.adapter_problems(each.config, list(each.tensors), forecast, setup) for each in served)


def for_a_pipeline(report: Report) -> Report:
    """Reword the advice to merge. `check` says to export, which a pipeline does by itself."""

    def advice(remedy: str) -> str:
        return remedy.replace(adapters.MERGE, MERGING_WORKS).replace(adapters.THEN_MERGE, "r" + MERGING_WORKS[1:])

    findings = [finding.model_copy(update={"remedy": advice(finding.remedy)}) for finding in report.findings]
    return report.model_copy(update={"findings": findings})

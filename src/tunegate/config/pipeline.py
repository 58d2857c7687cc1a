"""The pipeline file. Every key here is public."""

import re
from datetime import datetime
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tunegate.config import validators
from tunegate.config.aws import Alarms, Autoscaling, AwsSettings, Hours, Image, PackageGroup
from tunegate.config.problems import NOT_BLANK, refusal, suggest
from tunegate.config.quality import Floors, Judge, MetricNames, VariableName
from tunegate.config.sweep import by_section
from tunegate.core.patterns import dangling_reference
from tunegate.core.records import StrictModel
from tunegate.engines.catalog import DEFAULT_ENGINE
from tunegate.engines.plan import ExportFormat

CRON_ALIASES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
NO_PARAMETERS = {"type": "object", "properties": {}}


def _cron(text: str) -> str:
    cron = CRON_ALIASES.get(text.strip().lower(), " ".join(text.split()))
    remedy = 'Write minute, hour, day, month and weekday, in quotes: "0 3 * * 1" is Mondays at 03:00.'
    # Programs disagree on whether a sixth field comes first or last.
    if len(cron.split()) != 5:
        raise refusal(f"It has {len(cron.split())} fields, and needs 5.", remedy)
    try:
        next(CronSim(cron, datetime.now()))
    except (CronSimError, StopIteration) as error:
        raise refusal(f"{str(error) or 'No date fits it'}.", remedy) from None
    return cron


def _timezone(name: str) -> str:
    known = {zone.lower(): zone for zone in available_timezones()}
    if (zone := known.get(name.strip().lower().replace(" ", "_"))) is None:
        raise refusal("That is not the name of a time zone.", suggest(name, known.values()))
    return zone


class Schedule(StrictModel):
    cron: Annotated[str, AfterValidator(_cron)]
    timezone: Annotated[str, AfterValidator(_timezone)] = "UTC"

    @model_validator(mode="before")
    @classmethod
    def _cron_alone(cls, value: Any) -> Any:
        return {"cron": value} if isinstance(value, str) else value


Tokens = Annotated[int, Field(ge=1, le=10_000_000)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Load(StrictModel):
    concurrency: Annotated[int, Field(ge=1, le=4096)]
    input_tokens: Tokens
    output_tokens: Tokens
    first_token_ms: Positive | None = None
    """The longest that the median request may wait for its first token."""
    tokens_per_second: Positive | None = None
    """The least that the median request must get after that."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __str__(self) -> str:
        requests = "1 request" if self.concurrency == 1 else f"{self.concurrency:,} requests"
        return f"{requests} at a time, of {self.input_tokens:,} tokens in and {self.output_tokens:,} out"


ExistingFile = Annotated[Path, BeforeValidator(validators.existing_file)]
Count = Annotated[int | Literal["auto"], BeforeValidator(validators.count_or_auto)]
DataSource = Annotated[str, BeforeValidator(validators.data_source)]
Backend = Annotated[Literal["local", "sagemaker"], BeforeValidator(validators.folded)]
Method = Annotated[Literal["lora", "qlora", "full"], BeforeValidator(validators.folded)]
Instance = Annotated[str, AfterValidator(validators.known_instance)]
Environment = Annotated[dict[str, str], BeforeValidator(validators.environment)]
Stage = Literal["train", "export", "validate", "evaluate", "serve"]
Start = Literal["auto", Stage]
Variables = Annotated[Environment, AfterValidator(validators.without_secrets)]
Text = Annotated[str, Field(pattern=NOT_BLANK)]


def _unless_set(default: Any) -> Any:
    """Return a field whose default is left out of a run's record, which later runs compare with their settings."""
    return Field(default, exclude_if=lambda value: value == default)


class Columns(StrictModel):
    messages: Text | None = None
    prompt: Text | None = None
    context: Text | None = None
    completion: Text | None = None
    system: Text | None = None
    tools: Text | None = None
    text: Text | None = None
    chosen: Text | None = None
    rejected: Text | None = None

    @property
    def mapping(self) -> tuple[tuple[str, str], ...]:
        return tuple(self.model_dump(exclude_none=True).items())

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if sum(map(bool, (self.messages, self.text, self.prompt or self.completion or self.context))) > 1:
            raise refusal("These columns belong to different forms.", "Name messages, or text, or a prompt's parts.")
        if (self.chosen or self.rejected) and (self.text or self.completion):
            raise refusal("These columns belong to different forms.", "A pair has no completion and no text.")
        return self


class Data(StrictModel):
    train: DataSource | None = None
    held_out: DataSource | None = None
    corrections: DataSource | None = _unless_set(None)
    held_out_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    revision: Text | None = None
    columns: Columns = Columns()
    system: Text | None = None
    chat_template: Annotated[ExistingFile, AfterValidator(validators.template_file)] | None = None

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if not self.train and not self.held_out:
            raise refusal("It names no rows.", "Add data.train, or data.held_out to judge the model as it is.")
        return self


def _as_list(instance: str | list[str] | None) -> list[str]:
    return instance if isinstance(instance, list) else [instance] if instance and instance != validators.AUTO else []


class Train(StrictModel):
    backend: Backend = "local"
    objective: Annotated[Literal["sft", "dpo"], BeforeValidator(validators.folded)] = "sft"
    method: Method = "lora"
    continue_from: Annotated[str, AfterValidator(validators.earlier_adapter)] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    ranks: Count = "auto"
    instance: Annotated[str | list[str] | None, BeforeValidator(validators.instance_list)] = None
    nodes: Annotated[int, Field(ge=1, le=256)] = 1
    spot: bool = False
    max_hours: Hours = 24
    share_prefixes: Annotated[Literal["auto"] | bool, BeforeValidator(validators.switch_or_auto)] = _unless_set("auto")
    image: Image | None = None
    sft: dict[str, Any] = Field(default_factory=dict)
    dpo: dict[str, Any] = Field(default_factory=dict)
    lora: dict[str, Any] = Field(default_factory=dict)
    sweep: dict[str, Any] = _unless_set({})
    env: Variables = Field(default_factory=dict)

    @property
    def instances(self) -> list[str]:
        return _as_list(self.instance)

    def with_options(self, chosen: dict[str, Any]) -> Self:
        """Return the settings of the trial that has this combination of the sweep's options."""
        sections = {name: getattr(self, name) | own for name, own in by_section(chosen, self.objective).items()}
        sections[self.objective] |= {"load_best_model_at_end": True} if chosen else {}
        return self.model_copy(update=sections)

    @property
    def options(self) -> dict[str, Any]:
        """Return the trainer's options, from the section that is named for the objective."""
        return self.dpo if self.objective == "dpo" else self.sft


class Export(StrictModel):
    backend: Annotated[Literal["auto", "local", "sagemaker"], BeforeValidator(validators.folded)] = "auto"
    instance: Instance | None = None
    max_hours: Hours = 3
    quantize: Annotated[ExportFormat | None, BeforeValidator(validators.quantization)] = None


def _json_schema(schema: Any) -> Any:
    from jsonschema import Draft202012Validator, SchemaError  # jsonschema is slow to import, and seldom needed.

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        remedy = "Follow JSON Schema 2020-12. In YAML the type 'null' needs its quotes."
        raise refusal(f"Not a JSON schema at {error.json_path}: {error.message}.", remedy) from None
    if reference := dangling_reference(schema):
        raise refusal(f"Its $ref {reference} leads to no part of the schema.", "Add that definition under $defs.")
    return schema


JsonSchema = Annotated[dict[str, Any], AfterValidator(_json_schema)]


class ToolCall(StrictModel):
    name: Text
    arguments: dict[str, Any] | None = None
    json_schema: JsonSchema | None = None
    """The arguments must fit this, besides the tool's own schema."""


class SmokeCase(StrictModel):
    prompt: Text
    system: Text | None = None
    exact: str | None = None
    contains: Text | None = None
    pattern: Text | None = None
    json_schema: JsonSchema | None = None
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_call: ToolCall | None = None

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise refusal(
                f"Not a regular expression: {error}.", "Escape special characters, or use contains."
            ) from None
        return pattern

    @field_validator("tools", mode="before")
    @classmethod
    def _nested(cls, tools: Any) -> Any:
        """Accept a tool without OpenAI's wrapping of `type` and `function`, and give it that."""
        if not isinstance(tools, list):
            return tools
        functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in tools]
        if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
            raise refusal("Each tool needs a name.", "Write it as {name: ..., description: ..., parameters: ...}.")
        plain = [{key: value for key, value in (function or {}).items() if key != "type"} for function in functions]
        return [
            {"type": "function", "function": f | {"parameters": _json_schema(f.get("parameters") or NO_PARAMETERS)}}
            for f in plain
        ]

    @model_validator(mode="after")
    def _calls_own_tool(self) -> Self:
        if self.tool_call and self.tool_call.name not in (tool["function"]["name"] for tool in self.tools):
            message = f"It expects a call of {self.tool_call.name}, which is not among its tools."
            raise refusal(message, "Add that tool to the case's tools.")
        return self


class Smoke(StrictModel):
    cases: list[SmokeCase] = Field(default_factory=list)
    max_new_tokens: Count = "auto"


class Quality(StrictModel):
    metrics: MetricNames = Field(default_factory=list)
    min: Floors = Field(default_factory=dict)
    regression: Annotated[Literal["warn", "block"], BeforeValidator(validators.folded)] = "block"
    judge: Judge | None = None
    cases: list[SmokeCase] | str = Field(default_factory=list)
    """The cases, or the file that holds them."""
    pass_rate: Annotated[float, Field(gt=0, le=1)] = 1
    max_rows: Annotated[int, Field(ge=1, le=100_000)] = 500
    max_new_tokens: Count = "auto"

    @field_validator("cases", mode="before")
    @classmethod
    def _listed_or_named(cls, cases: Any, info: ValidationInfo) -> Any:
        """Tell the two forms apart here, so that a mistake in a case is reported by its own key."""
        if isinstance(cases, str):
            return validators.data_source(cases, info)
        return TypeAdapter(list[SmokeCase]).validate_python(cases)


def _engine_or_auto(engine: str) -> str:
    return validators.AUTO if validators.folded(engine) == validators.AUTO else validators.deployable_engine(engine)


def _ip_address(host: str) -> str:
    try:
        return str(ip_address("127.0.0.1" if host.strip().lower() == "localhost" else host.strip().strip("[]")))
    except ValueError:
        remedy = "Write 0.0.0.0 for all of this machine's addresses, or one of them. serve.port has the port."
        raise refusal("That is not an IP address.", remedy) from None


class Tls(StrictModel):
    certificate: ExistingFile
    key: ExistingFile


class Serve(StrictModel):
    backend: Annotated[Literal["local", "sagemaker", "vllm"], BeforeValidator(validators.folded)] = "local"
    engine: Annotated[str, AfterValidator(_engine_or_auto)] = validators.AUTO
    ask_engine: Annotated[bool | Literal["auto"], BeforeValidator(validators.switch_or_auto)] = "auto"
    tools: Annotated[bool | Literal["auto"], BeforeValidator(validators.switch_or_auto)] = "auto"
    instance: Annotated[str | list[str] | None, BeforeValidator(validators.instances_or_auto)] = None
    shards: Count = "auto"
    quantize: Annotated[str | None, AfterValidator(validators.quantization)] = None
    env: Variables = Field(default_factory=dict)
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    host: Annotated[str, AfterValidator(_ip_address)] = _unless_set("127.0.0.1")
    key_variable: VariableName | None = _unless_set(None)
    tls: Tls | None = _unless_set(None)
    adapter: bool = _unless_set(False)
    capture: bool = _unless_set(False)
    smoke: Smoke = Smoke()
    load: Load | None = None
    image: Image | None = None
    count: Annotated[int, Field(ge=1, le=1000)] = 1
    candidate: bool = True
    canary_percent: Annotated[int, Field(ge=1, le=50)] | None = None
    alarms: Annotated[Alarms, Field(max_length=10)] = Field(default_factory=list)
    bake_seconds: Annotated[int, Field(ge=0, le=3600)] = 300
    autoscaling: Autoscaling | None = None
    keep: Annotated[int, Field(ge=1, le=50)] = 3
    approval: bool = False
    approval_hours: Annotated[float, Field(gt=0, le=30 * 24)] = 72

    @property
    def instances(self) -> list[str]:
        """Return the instance types that are named, the preferred one first."""
        return _as_list(self.instance)

    @property
    def named_engine(self) -> str:
        """Return the engine that is named, or else the first that `auto` tries in a container."""
        return DEFAULT_ENGINE if self.engine == validators.AUTO else self.engine

    @property
    def describes_container(self) -> bool:
        return bool(self.instance or self.shards != "auto" or self.quantize or self.env or self.image)

    @property
    def is_on_loopback(self) -> bool:
        return ip_address(self.host).is_loopback

    @property
    def scales_to_zero(self) -> bool:
        return self.autoscaling is not None and self.autoscaling.min_count == 0

    @model_validator(mode="after")
    def _cases_can_be_sent(self) -> Self:
        if self.tools is False and any(case.tools for case in self.smoke.cases):
            raise refusal("A smoke case has tools, and serve.tools is false.", "Remove one of the two.")
        return self


class Publish(StrictModel):
    hub: Annotated[str, AfterValidator(validators.hub_repository)] | None = None
    private: bool = True
    registry: PackageGroup | None = None


class Waiver(StrictModel):
    rule: Text
    reason: Text


class GateSettings(StrictModel):
    suites: list[ExistingFile] = Field(default_factory=list)
    waivers: list[Waiver] = Field(default_factory=list)


class Pipeline(StrictModel):
    format: Literal[1] = 1
    name: Annotated[str, AfterValidator(validators.pipeline_name)]
    model: Annotated[str, AfterValidator(validators.model_source)]
    """A Hub name, an S3 address, or the absolute path of a folder."""
    revision: Text | None = None
    data: Data | None = None
    train: Train = Train()
    export: Export = Export()
    quality: Quality = Quality()
    serve: Serve | None = Serve()
    publish: Publish = Publish()
    aws: AwsSettings = AwsSettings()
    gate: GateSettings = GateSettings()
    schedule: Schedule | None = None
    notify: Annotated[list[str], BeforeValidator(validators.block_slugs)] = Field(default_factory=list)
    keep_runs: Annotated[int, Field(ge=1)] | None = None
    state: Annotated[Literal["local", "s3"], BeforeValidator(validators.folded)] = "local"

    @property
    def trains(self) -> bool:
        return bool(self.data and self.data.train)

    @property
    def system(self) -> str | None:
        """Return the system prompt of every row and case that has none of its own."""
        return self.data.system if self.data else None

    @field_validator("revision")
    @classmethod
    def _only_for_the_hub(cls, revision: str | None, info: ValidationInfo) -> str | None:
        if revision and info.data.get("model", "").startswith(("/", "s3://")):
            raise refusal("A folder has no revisions.", "Remove it, or name a model on the Hub.")
        return revision

    @model_validator(mode="after")
    def _training_has_data(self) -> Self:
        train = self.train
        if not self.trains and (train.sft or train.dpo or train.lora or train.sweep or train.continue_from):
            remedy = "Add data.train, or remove the train section to ship the model as it is."
            raise refusal("There are training options but no data, so nothing would be trained.", remedy)
        return self

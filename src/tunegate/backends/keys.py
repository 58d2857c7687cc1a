"""Computes each stage's key from the inputs that decide its result. A result is reused while its key is the same.

tunegate's own version is in no key, so an upgrade repeats nothing. When a change to tunegate makes a stage's earlier
results wrong, raise that stage's number in `REVISIONS`. Keys list their inputs by value, so that renaming a field or
adding one with a default leaves them alone. tests/store/test_upgrade.py pins them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from tunegate.backends.compute import ExportRequest
from tunegate.config.pipeline import Pipeline
from tunegate.config.trainer_options import BOOKKEEPING_OPTIONS
from tunegate.core.reuse import Key, digest_of
from tunegate.core.system.libraries import library_versions
from tunegate.core.yaml_file import read_yaml
from tunegate.engines.catalog import DEFAULT_ENGINE
from tunegate.engines.families import name_variable
from tunegate.engines.plan import ExportFormat, ServingPlan
from tunegate.model.storage.digest import content_of
from tunegate.model.storage.files import ModelFiles, file_kind
from tunegate.stages.data.rows import questions_of
from tunegate.stages.evaluate.job import EvaluateJob, row_key
from tunegate.stages.export.plan import Tuning
from tunegate.stages.train.settings import Hardware, Machine
from tunegate.store import keys_0_1_1

REVISIONS = {"train": 1, "export": 1, "evaluate": 1, "release": 1}

MODEL_LIBRARIES = ("torch", "transformers", "peft", "tokenizers")
TRAINING_LIBRARIES = (*MODEL_LIBRARIES, "trl", "accelerate", "datasets")


@dataclass(frozen=True)
class TrainingInputs:
    model: ModelFiles
    data_digest: str
    """The digest of the rows. Their token ids would not do, as some templates write today's date into every row."""
    chat_template: str | None
    method: str
    sft: Mapping[str, Any]
    lora: Mapping[str, Any]
    hardware: Hardware
    machine: Machine
    packs_by_default: bool = False
    objective: str = "sft"
    earlier_adapter: str | None = None
    """The digest of the adapter that training goes on from."""
    train_digest: str | None = None
    """The digest of the training rows alone, if the held-out rows have no say in the weights."""
    other_ranks: Sequence[int] = ()
    """The other counts that `ranks: auto` could have come to, had more or fewer of the GPUs been free."""

    @property
    def alike(self) -> list["TrainingInputs"]:
        """List the inputs for those counts. Packing by default depends on the count too, so both forms are there."""
        forms = [self]
        if self.packs_by_default or "packing" not in self.sft:
            unpacked = {name: value for name, value in self.sft.items() if name != "packing"}
            other = unpacked if self.packs_by_default else unpacked | {"packing": True}
            forms.append(replace(self, sft=other, packs_by_default=not self.packs_by_default))
        counts = [replace(self.hardware, ranks=ranks) for ranks in self.other_ranks]
        return [replace(form, hardware=hardware, other_ranks=()) for hardware in counts for form in forms]

    @property
    def is_plain(self) -> bool:
        """Say whether this is SFT from the base, which is all that 0.1.1 could do."""
        return self.objective == "sft" and not self.earlier_adapter

    def key_0_1_1(self) -> str:
        settings = (self.method, self.sft, self.lora, self.hardware, self.chat_template, self.machine.deciding_settings)
        return keys_0_1_1.training(content_of(self.model), self.data_digest, *settings)


def _key(stages: Iterable[str], inputs: object, earlier: str | None) -> Key:
    revisions = {stage: REVISIONS[stage] for stage in stages}
    # Release 0.1.1 made the results of each stage's first revision.
    return Key(digest_of(revisions, inputs), (earlier,) if earlier and set(revisions.values()) == {1} else ())


def _versions(libraries: Iterable[str], *, quantized: bool = False) -> dict[str, str | None]:
    names = [*libraries, "bitsandbytes"] if quantized else libraries
    return {name: library_versions().get(name) for name in names}


def _contents(models: Iterable[ModelFiles | None]) -> list[str]:
    return [content_of(files) for files in models if files]


def _training_inputs(given: TrainingInputs) -> object:
    sft = {name: value for name, value in given.sft.items() if name not in BOOKKEEPING_OPTIONS}
    hardware = (given.hardware.device, given.hardware.ranks, given.machine.deciding_settings)
    inputs = (content_of(given.model), given.data_digest, given.chat_template, given.method, sft, given.lora, hardware)
    return inputs if given.is_plain else (*inputs, given.objective, given.earlier_adapter)


def training_key(given: TrainingInputs) -> Key:
    alike = tuple(key for other in given.alike for key in training_key(other).accepted)
    of_all_rows = _key_of_rows(given)
    if not given.train_digest:
        return replace(of_all_rows, alike=alike)
    own = _key_of_rows(replace(given, data_digest=given.train_digest))
    return Key(own.current, (*own.earlier, *of_all_rows.accepted), alike)


def _key_of_rows(given: TrainingInputs) -> Key:
    # An optimizer that the user names may be one of bitsandbytes.
    versions = _versions(TRAINING_LIBRARIES, quantized=given.method == "qlora" or "optim" in given.sft)
    key = _key(["train"], (versions, _training_inputs(given)), given.key_0_1_1() if given.is_plain else None)
    if not given.packs_by_default:
        return key
    # Packing only saves time, so a result from before tunegate chose it for this model still stands.
    unpacked = {name: value for name, value in given.sft.items() if name != "packing"}
    earlier = _key_of_rows(replace(given, sft=unpacked, packs_by_default=False))
    return Key(key.current, (*key.earlier, *earlier.accepted))


def _tuning(tuning: Tuning | None) -> object:
    if tuning is None:
        return None
    inputs = (tuning.tokenizer_json, list(tuning.stop_tokens), tuning.unties_head, tuning.chat_template)
    return (*inputs, tuning.system) if tuning.system else inputs


def _export_inputs(request: ExportRequest) -> object:
    weights = request.trained and request.trained.digest
    models = _contents(request.inputs.values())
    inputs = (_versions(MODEL_LIBRARIES), models, weights, request.engine, _tuning(request.tuning))
    return (*inputs, request.quantize) if request.quantize else inputs


def _evaluation_inputs(job: EvaluateJob | None, live: ModelFiles | None) -> object:
    if job is None:
        return None
    rows = [list(map(row_key, rows)) for rows in (job.rows, job.live_rows)]
    probes = [(probe.prompt, probe.base.tokens, probe.tuned.tokens) for probe in job.probes]
    cases = (job.case_prompts, job.case_tools, job.case_tokens)
    settings = (job.chat_template, job.max_length, job.answer_tokens, job.is_quantized, cases, sorted(job.known))
    inputs = (_versions(MODEL_LIBRARIES, quantized=job.is_quantized), rows, probes, settings, _contents([live]))
    has_several_turns = any(len(questions_of(row)) > 1 for row in job.rows_for("tuned"))
    asking = (has_several_turns, job.seen_by_live, job.live_system != job.system and [job.live_system])
    return (*inputs, asking) if any(asking) else inputs


def export_key(request: ExportRequest) -> Key:
    weights = request.trained.digest if request.trained else None
    earlier = keys_0_1_1.export(_contents(request.inputs.values()), weights, request.engine, request.tuning)
    return _key(["export"], _export_inputs(request), None if request.quantize else earlier)


def base_export_key(
    base: ModelFiles, as_read: ModelFiles, engine: str, tuning: Tuning | None, quantize: ExportFormat | None
) -> str:
    """Return the key of a base that serves adapters. `as_read` may have an adapter's tokenizer in place of its own."""
    own = {name: as_read.read(name) for name in as_read.sizes if file_kind(name) in ("vocabulary", "settings")}
    tokenizer = {name: xxhash.xxh3_128_hexdigest(content) for name, content in own.items()}
    return digest_of(REVISIONS["export"], content_of(base), tokenizer, engine, _tuning(tuning), quantize)


def evaluation_key(request: ExportRequest, job: EvaluateJob, export_digest: str) -> Key:
    inputs = (_export_inputs(request), export_digest, _evaluation_inputs(job, request.live))
    return _key(["evaluate"], inputs, None)  # The evaluations of 0.1.1 have no answers to score.


def export_job_key(request: ExportRequest, image: str | None, kms_key: str | None) -> Key:
    """Return the key of a remote job that both exports and evaluates."""
    models = _contents([*request.inputs.values(), request.trained.files if request.trained else None, request.live])
    inputs = (_export_inputs(request), _evaluation_inputs(request.evaluation, request.live), image, kms_key)
    earlier = keys_0_1_1.export_job(request.engine, request.tuning, models, image, kms_key)
    return _key(["export", "evaluate"], inputs, None if request.quantize or request.evaluation else earlier)


def own_suites(pipeline: Pipeline) -> list[str]:
    """Return the contents of the user's suite files, without their comments and layout."""
    return [repr(read_yaml(path)) for path in pipeline.gate.suites]


@dataclass(frozen=True)
class ReleaseInputs:
    pipeline: Pipeline
    models: Sequence[ModelFiles]
    training: TrainingInputs | None
    serving: ServingPlan
    judged_rows: Sequence[str] = ()
    """Digests of the sweep, and of the rows and cases that judge the model, where nothing else covers them."""

    @property
    def _unnamed_serving(self) -> ServingPlan:
        """Leave out the model's name in a container, so that no endpoint is replaced only to get it."""
        named = (name_variable(self.serving), self.pipeline.name) if self.serving.image else None
        return self.serving.model_copy(update={"env": dict(pair for pair in self.serving.env.items() if pair != named)})

    @property
    def _container_captures(self) -> bool:
        """Say whether the capture is part of the endpoint's config, which only a release changes."""
        serve = self.pipeline.serve
        return bool(serve and serve.capture and self.serving.image)

    def key(self) -> str:
        """Return a digest of what the user gave, a hyphen, and a digest of the code that makes a release of it.

        The shipped suites count only through the revision of "release".
        """
        settings = self.pipeline.model_dump(
            mode="json",
            include={"serve": True, "aws": True, "gate": True, "export": {"quantize"}},
            exclude={
                "serve": {"approval", "approval_hours", "keep", "capture"},
                "aws": {"max_cost_usd", "prices", "hub_token_secret", "secrets"},
                "gate": {"suites"},
            },
            exclude_defaults=True,
        )
        # The key has this setting where the file says block, whatever the default is.
        quality = self.pipeline.quality
        settings["quality"] = quality.model_dump(mode="json", exclude_defaults=True, exclude={"regression"})
        if "regression" in quality.model_fields_set and quality.regression == "block":
            settings["quality"]["regression"] = "block"
        if settings.get("serve") and settings["serve"].get("engine") == DEFAULT_ENGINE:
            del settings["serve"]["engine"]  # The key has the engine that serves, whether it is named or chosen.
        if self._container_captures:
            settings["serve"]["capture"] = True
        # A section that sets only excluded keys is the same as none.
        settings = {name: section for name, section in settings.items() if section != {}}
        training = self.training
        given = (_contents(self.models), training and _training_inputs(training), settings, own_suites(self.pipeline))
        given += tuple(self.judged_rows)  # type: ignore[assignment]
        revisions = [REVISIONS[stage] for stage in ("export", "evaluate", "release")]
        plan = self._unnamed_serving.model_dump(mode="json", exclude_defaults=True, exclude={"capability"})
        code = (revisions, _versions(MODEL_LIBRARIES), training and _key_of_rows(training).current, plan)
        if self.pipeline.system:
            code += (self.pipeline.system,)  # type: ignore[assignment]
        return f"{digest_of(given, self.serving.engine)}-{digest_of(code)}"

    def key_0_1_1(self, judged_suites: Mapping[str, str]) -> str:
        """Return the key as 0.1.1 stored it. The user's suites are in it by the digests that its gates recorded."""
        is_plain = (not self.training or self.training.is_plain) and not self._container_captures
        if self.judged_rows or not is_plain or not keys_0_1_1.took_settings(self.pipeline):
            return self.key()  # That release refused these settings, so it stored nothing for them.
        training = self.training.key_0_1_1() if self.training else None
        return keys_0_1_1.release(self.pipeline, _contents(self.models), training, self._unnamed_serving, judged_suites)

    def _accepted_keys(self) -> list[str]:
        alike = (replace(self, training=other) for other in (self.training.alike if self.training else ()))
        return [inputs.key() for inputs in (self, *alike)]

    def made(self, stored_key: str | None, judged_suites: Mapping[str, str]) -> bool:
        """Say whether the release with this key was made from these inputs, by code that is still current."""
        knows_suites = bool(judged_suites) or not self.pipeline.gate.suites
        is_served_alike = not self.serving.tools and not self.pipeline.system
        accepts_0_1_1 = knows_suites and set(REVISIONS.values()) == {1} and is_served_alike
        return stored_key in self._accepted_keys() or (accepts_0_1_1 and stored_key == self.key_0_1_1(judged_suites))

    def were_given_to(self, stored_key: str | None, judged_suites: Mapping[str, str]) -> bool:
        """Say whether the user gave these inputs to the release with this key, whatever code made it."""
        given = (key.partition("-")[0] for key in self._accepted_keys())
        return (stored_key or "").partition("-")[0] in (*given, self.key_0_1_1(judged_suites))

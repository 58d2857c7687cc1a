"""The plan stage: takes over from killed runs, sees whether there is any work, and judges what is known beforehand.

`is_unchanged` compares the inputs as they lie in their files, and loads neither torch nor Great Expectations.
`is_up_to_date` compares what a plan makes of them, so it also sees through changes that leave the release the same.
"""

import os
from pathlib import Path
from typing import Any

from tunegate.backends.host import Host
from tunegate.backends.keys import REVISIONS, own_suites
from tunegate.config.pipeline import Pipeline
from tunegate.config.validators import LIVE
from tunegate.core.errors import ConfigError, StageFailed, TransientFailure, TunegateError
from tunegate.core.progress import note
from tunegate.core.reuse import digest_of
from tunegate.core.system.libraries import library_versions
from tunegate.engines.plan import GIB
from tunegate.model.storage.digest import content_of, file_digest
from tunegate.model.storage.sources import open_model
from tunegate.pipeline.context import RunContext
from tunegate.pipeline.lifecycle import recover_this_machine, take_over
from tunegate.pipeline.plan.planning import Plan, make_plan, plan_smoke_test
from tunegate.pipeline.plan.starting_model import StartingModel, open_starting_model
from tunegate.stages.data.read.data_files import Source, file_versions, sources_of
from tunegate.stages.evaluate.scoring.metric_choice import source_digests
from tunegate.store.keys_0_1_1 import unchanged_suites
from tunegate.store.releases import StoredRelease
from tunegate.store.runs import stored_record, this_machine

# A plan works these out, so a run that needs no plan copies them from the run that had the same inputs.
PLANNED_FIELDS = (
    "data_digest",
    "data_commits",
    "training_key",
    "earlier_training_keys",
    "training_gib",
    "continued_from",
    "release_key",
    "split_system",
    "serving",
)


def plan(run: RunContext) -> Plan | None:
    """Return the plan, or None if the live release is already made of this run's inputs."""
    pipeline = run.pipeline
    backends = run.backends
    record = run.record
    with run.stage("plan"):
        if pipeline.serve and pipeline.serve.approval and not run.options.approve:
            remedy = "Keep `tunegate up` running, or pass --set serve.approval=false."
            raise ConfigError.of("config.invalid", "serve.approval", "There is no Prefect UI to answer in.", remedy)
        # This comes first, because a killed run's jobs may be costing money even if this plan fails.
        recover_this_machine(run)
        try:
            take_over(run)
        except TunegateError:
            # The gates often know the cause better, as with a missing bucket.
            run.enforce(make_plan(pipeline, run.pipeline_file, backends).reports)
            raise
        if backends.may_serve_elsewhere():
            note(
                "this pipeline may still have an endpoint on its other back end, which stays up: see `tunegate status`"
            )

        model = open_starting_model(pipeline)
        record.model_commit = model.source.checkpoint.files.commit
        record.machine = this_machine()
        record.versions = library_versions()
        record.inputs_key = inputs_key(pipeline, model, run.pipeline_file.parent)
        if is_unchanged(run):
            return None

        planned = make_plan(pipeline, run.pipeline_file, backends, model, run.examples)
        note(*planned.summary)
        record.sizing = planned.placement.sizing
        if inputs_key(pipeline, model, run.pipeline_file.parent) != record.inputs_key:
            record.inputs_key = None  # A file changed while it was read, so it is not known which version was planned.
        # A run with nothing to do spends and replaces nothing, so no quota, budget or baseline holds it up.
        needless = {"baseline", *planned.spending.reports}
        if not any(report.errors for gate, report in planned.reports.items() if gate not in needless):
            _record_lineage(run, planned)
            if is_up_to_date(run, planned):
                return None
        run.enforce(planned.reports)
    return planned


def _record_lineage(run: RunContext, planned: Plan) -> None:
    record = run.record
    record.serving = str(planned.serving)
    record.release_key = planned.release_inputs.key()
    if data := planned.rows.data:
        record.data_digest = data.digest
        record.data_commits = data.commits
    if (training := planned.training) and (key := planned.training_key):
        record.training_key = key.current
        # Version 0.2 put the held-out rows into the key, so that key is handed on for when they change.
        alike = (old.record for old in run.backends.store.runs(mentioning=[key.current]))
        known = next((old.earlier_training_keys for old in alike if old.training_key == key.current), [])
        record.earlier_training_keys = list(dict.fromkeys([*key.earlier, *known]))
        record.split_system = planned.rows.earlier_split.system or ""
        record.continued_from = training.continuation.lineage
        if training.hardware.device == "cuda":
            record.training_gib = round(training.memory.required_bytes / GIB, 1)


def inputs_key(pipeline: Pipeline, model: StartingModel, folder: Path) -> str | None:
    """Return a digest of everything that a plan reads, or None if some of it cannot be read. The plan says why."""
    data = pipeline.data
    try:
        files = (
            [file_versions(*sources_of(data)), data.chat_template and file_digest(data.chat_template)] if data else []
        )
        if data and data.corrections:
            files.append(file_versions(Source(data.corrections)))
        if isinstance(cases := pipeline.quality.cases, str):
            files.append(file_versions(Source(cases, held_out=True)))
        if (adapter := pipeline.train.continue_from) not in (None, LIVE):
            files.append(content_of(open_model(str(adapter), None, loaded=False)))
        files += source_digests(pipeline.quality, folder)
        suites = own_suites(pipeline)
    except TransientFailure:
        raise
    except (TunegateError, OSError):
        return None
    models = [content_of(files) for files in model.inputs.values()]
    # Counting the GPUs would import torch, so their device files stand for them.
    gpus = sorted(path.name for path in Path("/dev").glob("nvidia[0-9]*"))
    machine = (this_machine(), gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
    return digest_of(pipeline.model_dump(mode="json"), models, files, suites, machine, library_versions(), REVISIONS)


def _host_to_ask(run: RunContext) -> Host[Any] | None:
    """Return the pipeline's host, unless the run was told to release in any case."""
    return None if run.options.force or run.options.start_from != "auto" else run.backends.host


def is_unchanged(run: RunContext) -> bool:
    """Say whether an earlier run had the same `inputs_key`, and the release that it ended with is live and answers."""
    host = _host_to_ask(run)
    record = run.record
    if not host or not record.inputs_key or not (live := host.history.live):
        return False
    earlier_runs = (stored.record for stored in run.backends.store.runs(mentioning=[record.inputs_key]))
    earlier = next((old for old in earlier_runs if old.inputs_key == record.inputs_key and old.state == "passed"), None)
    if not earlier or not earlier.endpoint or earlier.release_key != live.release_key:
        return False
    if earlier.endpoint.address != host.endpoint(live, {}).address or not host.answers(live):
        return False
    note(f"the settings, the model and the data are as they were in run {earlier.run_id}")
    for name in PLANNED_FIELDS:
        setattr(record, name, getattr(earlier, name))
    record.endpoint = earlier.endpoint
    _record_up_to_date(run, live)
    return True


def is_up_to_date(run: RunContext, plan: Plan) -> bool:
    """Say whether the plan would release what is live, or what was just rolled back, and the live release answers."""
    host = _host_to_ask(run)
    if not host or not (live := host.history.live):
        return False
    is_same = plan.release_inputs.made(live.release_key, unchanged_suites(plan.pipeline, live.run_id))
    # The next scheduled run must not undo a rollback.
    is_rolled_back = not is_same and _was_rolled_back(host, live, plan)
    if not is_same and not is_rolled_back:
        return False
    if not host.answers(live):
        if is_rolled_back:
            message = "The release that the rollback went back to does not answer."
            remedy = "Run it again with that release's inputs, or force this run to release what was rolled back."
            raise StageFailed.of("release.down", live.run_id, message, remedy)
        note(f"the release of run {live.run_id} does not answer, so it is made again")
        return False
    if is_rolled_back:
        note("these inputs were released and then rolled back. Only a forced run releases them again")
    else:
        run.record.release_key = live.release_key  # An earlier version of tunegate may have stored it.
    smoke = plan_smoke_test(host, plan)
    run.record.endpoint = host.endpoint(live, host.engine.request_body(plan.serving, smoke, smoke.probes[0]))
    _record_up_to_date(run, live)
    return True


def _was_rolled_back(host: Host[Any], live: StoredRelease, plan: Plan) -> bool:
    """Say whether a release of the plan's inputs came after the live one, and was rolled back."""
    history = host.history.releases
    for release in history[history.index(live) + 1 :]:
        if release.rolled_back:
            record = stored_record(host.name, release.run_id)
            suites = record.report.suites if record else release.judged_suites
            if plan.release_inputs.were_given_to(release.release_key, suites):
                return True
    return False


def _record_up_to_date(run: RunContext, live: StoredRelease) -> None:
    note(f"up to date: the release of run {live.run_id} is live, and answers")
    record = run.record
    released = stored_record(run.record.name, live.run_id)
    record.up_to_date_with = live.run_id
    record.artifact = live.model
    record.metrics = released.metrics if released else None

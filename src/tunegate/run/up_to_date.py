"""What a release is made of, and whether the live one is made of the same."""

from tunegate.core.errors import StageFailed
from tunegate.core.progress import note
from tunegate.engines.instances import GIB
from tunegate.run.live import find_live, was_rolled_back
from tunegate.run.serve import answering_endpoint
from tunegate.run.state import PipelineRun
from tunegate.store.identity import content_of, identity, library_versions
from tunegate.store.runs import stored_runs

# What a release is made of. The model, the data and the training options count by their content.
RELEASED_SETTINGS = {"quality", "serve", "aws", "gate"}
UNRELEASED_SETTINGS = {
    "serve": {"approval", "approval_hours", "keep"},
    "aws": {"max_cost_usd", "hub_token_secret", "secrets"},
    "gate": {"suites"},
}


def record_lineage(run: PipelineRun) -> None:
    planned, pipeline, record = run.plan, run.pipeline, run.record
    record.model_commit, record.versions = planned.source.checkpoint.files.commit, library_versions()
    run.model_key = identity(*map(content_of, planned.inputs.values()))
    if training := planned.training:
        train = pipeline.train
        remote = (train.instance, train.nodes, train.image, pipeline.aws.kms_key) * pipeline.trains_on_sagemaker
        record.training_key = identity(training.key, run.model_key, *remote)
        record.data_digest, record.data_commits = training.data.digest, training.data.commits
        record.training_gib = (
            round(training.memory.required_bytes / GIB, 1) if training.hardware.device == "cuda" else None
        )
    settings = pipeline.model_dump(mode="json", include=RELEASED_SETTINGS, exclude=UNRELEASED_SETTINGS)
    suites = {name: suite.digest for name, suite in planned.gate.suites.items()}
    record.release_key = identity(
        run.model_key, record.training_key, settings, suites, planned.serving.model_dump_json()
    )


def is_up_to_date(run: PipelineRun) -> bool:
    record, account = run.record, run.leased_account
    if run.options.force or run.options.start_from != "auto" or not (live := find_live(run.pipeline, account)):
        return False
    # Otherwise the next scheduled run would undo a rollback.
    is_same = live.release.release_key == record.release_key
    is_withdrawn = not is_same and was_rolled_back(run.pipeline, account, record.release_key)
    if not is_same and not is_withdrawn:
        return False
    if not (endpoint := answering_endpoint(run, live)):
        if is_withdrawn:
            remedy = "Run it again with that release's inputs, or force this run to release what was rolled back."
            raise StageFailed.of(
                "release.down", live.run_id, "The release that was gone back to does not answer.", remedy
            )
        note(f"the release of run {live.run_id} does not answer, so it is made again")
        return False
    if is_withdrawn:
        note("these very inputs were released and then rolled back. Only force releases them again")
    note(f"up to date: the release of run {live.run_id} is live, and answers")
    record.up_to_date_with, record.endpoint, record.artifact = live.run_id, endpoint, live.model
    record.metrics = next(
        (old.record.metrics for old in stored_runs(record.name) if old.record.run_id == live.run_id), None
    )
    return True

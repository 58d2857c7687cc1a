"""Clears up after a run that was killed before it could."""

import shutil
from contextlib import suppress
from pathlib import Path

from tunegate.backends.local import release
from tunegate.backends.sagemaker import deploy, jobs
from tunegate.backends.sagemaker.account import open_account
from tunegate.backends.sagemaker.lease import leased
from tunegate.backends.sagemaker.shared_runs import SharedRuns
from tunegate.config.pipeline import Pipeline
from tunegate.core import processes, progress
from tunegate.core.errors import StageFailed
from tunegate.report.page import write_report
from tunegate.run.events import RunFoundDead
from tunegate.run.state import PipelineRun
from tunegate.store.cloud import note_region
from tunegate.store.home import InProgress, pipeline_folder, pipeline_lock
from tunegate.store.releases import Releases
from tunegate.store.runs import Run, stored_runs


def close_dead_runs(name: str, own_run_id: str | None) -> list[Run]:
    dead = [run for run in stored_runs(name) if run.record.state == "running" and run.record.run_id != own_run_id]
    for run in dead:
        record = run.record
        message = f"The run was killed during {record.stage or 'its start'}, as by a reboot or a lack of memory."
        remedy = "Run it again. Stages that had finished are reused."
        record.state = "interrupted"
        record.failure = StageFailed.of("run.killed", record.run_id, message, remedy).report
        for partial in run.folder.glob("**/.*.partial"):
            shutil.rmtree(partial, ignore_errors=True)
        run.save()
        write_report(run)
        progress.emit(RunFoundDead(record))
    return dead


def recover_here(pipeline: Pipeline, own_run_id: str | None) -> None:
    """The caller holds the pipeline's lock."""
    releases = Releases.load(pipeline.name)
    live = [served.pid for served in releases.in_state("live") if served.pid]
    if stopped := processes.stop_orphans(pipeline_folder(pipeline.name) / "runs", live):
        progress.note(f"stopped {stopped} processes that a killed run had left")
    close_dead_runs(pipeline.name, own_run_id)
    release.reconcile(releases, restarts=bool(pipeline.serve and not pipeline.serves_on_sagemaker))


def take_over_on_aws(run: PipelineRun) -> None:
    pipeline = run.pipeline
    if not pipeline.uses_aws:
        return
    if not run.is_leased:
        account = open_account(pipeline.name, pipeline.aws)
        note_region(pipeline.name, account.aws.region)
        run.require_lease = run.held.enter_context(leased(account.aws, account.root, pipeline.aws.kms_key))
        run.leased_account = account
    if pipeline.state == "s3":
        run.shared = SharedRuns(run.account.aws, run.account.root, pipeline.aws.kms_key)
        run.shared.catch_up(pipeline.name)
        for dead in close_dead_runs(pipeline.name, run.record.run_id):
            run.shared.push(dead)
    deploy.releaser(run.account).reconcile()


def clear_up(pipeline: Pipeline, source: Path, *, stops_jobs: bool) -> None:
    """After a crash a job goes on, so that the next run can attach to it. If that run has begun, it does all this."""
    run = PipelineRun(pipeline, source)
    with suppress(InProgress), pipeline_lock(pipeline.name), run.held:
        recover_here(pipeline, None)
        try:
            take_over_on_aws(run)
        finally:
            if stops_jobs and run.is_leased:
                jobs.stop_others(run.account)

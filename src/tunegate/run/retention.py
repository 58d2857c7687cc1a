"""Removes the runs beyond `keep_runs`, and never what a kept run or a release still needs."""

import shutil

from tunegate.backends.sagemaker.history import History
from tunegate.core.progress import note
from tunegate.run.state import PipelineRun
from tunegate.store.cloud import CloudRelease
from tunegate.store.home import pipeline_folder
from tunegate.store.releases import Releases
from tunegate.store.runs import Run, stored_runs


def _released_runs(run: PipelineRun, there: list[CloudRelease]) -> set[str]:
    """The live release, and those that `rollback` can go back to."""
    here = Releases.load(run.record.name)
    earlier = here.in_state("replaced")[::-1][: run.pipeline.serve.keep - 1 if run.pipeline.serve else None]
    return {release.run_id for release in (*here.in_state("live"), *earlier)} | {release.run_id for release in there}


def _remove_jobs(run: PipelineRun, old: Run, kept: list[Run], releases: list[CloudRelease]) -> None:
    account = run.account
    wanted = {name for other in kept for name in other.record.jobs.values()}
    for name in set(old.record.jobs.values()) - wanted:
        prefix = f"{account.root}/jobs/{name}/"
        # Another machine's release may come from this job.
        if not any(r.model_data.startswith(prefix) or f"-{r.training_key}-" in name for r in releases):
            account.aws.s3.delete_prefix(prefix)


def prune(run: PipelineRun) -> None:
    if (count := run.pipeline.keep_runs) is None:
        return
    releases = History.of(run.account).record.in_state("live", "replaced") if run.is_leased else []
    runs = list(stored_runs(run.record.name))
    # Runs that did nothing must not push out the last one that has results to reuse.
    worked = [old for old in runs if old.record.results or old.record.jobs][:1]
    worked += [old for old in runs if old.record.stage == "train"][:1]  # for its checkpoints
    needed = {run.record.run_id, *_released_runs(run, releases), *(old.record.run_id for old in runs[:count] + worked)}
    kept = [old for old in runs if old.record.run_id in needed]
    if run.shared:  # on S3 a result lies only with the run that made it
        needed |= {result.made_by for old in kept for result in old.record.results.values()}
    # A run that has left something on AWS waits for one that can remove it there.
    removed = [old for old in runs if old.record.run_id not in needed and (run.is_leased or not old.record.jobs)]
    for old in removed:
        if run.is_leased:
            _remove_jobs(run, old, kept, releases)
        if run.shared:
            run.shared.remove(old)
        shutil.rmtree(old.folder)
    keys = {old.record.training_key for old in kept} | {run.record.training_key}
    for folder in (pipeline_folder(run.record.name) / "checkpoints").glob("*"):
        if folder.name not in keys:
            shutil.rmtree(folder)
    if removed:
        note(f"removed {len(removed)} old run{'s' * (len(removed) > 1)}")

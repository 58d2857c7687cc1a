"""Opens a run, and records and reports it however it ends. It clears up after killed runs, and removes old ones."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tunegate.backends.host import Host
from tunegate.backends.release import reconcile
from tunegate.config.pipeline import Pipeline
from tunegate.core.errors import GateBlocked, Report, StageFailed, TunegateError, unexpected
from tunegate.core.progress import emit, note
from tunegate.core.system.home import KEPT_DAYS, home, private_folder, prune_caches
from tunegate.pipeline.context import RunContext, RunEnded, RunFoundDead, RunOptions
from tunegate.pipeline.ownership import require_own_name
from tunegate.pipeline.report.page import write_report
from tunegate.pipeline.trackers import close_trackers
from tunegate.store.runs import InProgress, Run, RunRecord, pipeline_folder


def _note_failure(record: RunRecord, error: BaseException) -> None:
    if isinstance(error, TunegateError):
        record.state = "blocked" if isinstance(error, GateBlocked) else "failed"
        known = record.report.findings
        record.failure = Report(findings=[f for f in error.report.findings if f not in known or f.severity == "error"])
    elif isinstance(error, Exception):
        record.state = "failed"
        record.failure = unexpected(error, home() / "logs").report
    else:
        record.state = "interrupted"
        stopped = StageFailed.of("run.interrupted", record.run_id, "The run was stopped.", "Run it again.")
        record.failure = stopped.report


def record_refusal(stored: Run, error: TunegateError) -> None:
    """Record and announce a run that could not begin."""
    _note_failure(stored.record, error)
    _store(stored)
    emit(RunEnded(stored.record))


@contextmanager
def _tidying(what: str) -> Iterator[None]:
    """Turn a failure into a note, so that it does not change how the run ended."""
    try:
        yield
    except (TunegateError, OSError) as error:
        note(f"{what} failed: {error}")


def _store(stored: Run) -> None:
    with _tidying("writing the run's record"):  # A full disk must not stop the notifications.
        private_folder("pipelines")
        stored.save()
        write_report(stored)


def _tidy_up(run: RunContext) -> None:
    run.save()  # This raises if the lease is lost, and nothing may be changed then.
    for compute in run.backends.remote_computes if run.record.state == "passed" else ():
        compute.stop_jobs()
    # Without control of every back end, it is not known which runs the releases need.
    if run.record.state in ("passed", "blocked", "failed") and run.backends.is_in_control:
        prune(run)


@contextmanager
def recorded(pipeline: Pipeline, pipeline_file: Path, options: RunOptions) -> Iterator[RunContext]:
    """Open a run and hold the pipeline's lock. However the block ends, the run is recorded and reported."""
    run = RunContext.new(pipeline, pipeline_file, options)
    with run.held:
        try:
            require_own_name(pipeline.name, pipeline_file, options.started_by)
            run.held.enter_context(run.backends.store.locked())
        except TunegateError as error:
            record_refusal(run.stored, error)
            raise
        try:
            run.held.enter_context(run.stored.under_way())
            yield run
            run.record.state = "passed"
        except BaseException as error:
            _note_failure(run.record, error)
            raise
        finally:
            if run.backends.warnings.findings:
                run.record.gates["release"] = run.backends.warnings
            shutil.rmtree(run.examples, ignore_errors=True)
            _store(run.stored)
            close_trackers(run.stored)
            with _tidying("tidying up"):
                _tidy_up(run)
            emit(RunEnded(run.record))


def _close_dead_runs(run: RunContext, others: Sequence[Run]) -> None:
    """Mark the other runs that still count as running as killed. This run holds the pipeline, so they are dead."""
    for dead in others:
        record = dead.record
        if record.state != "running" or record.run_id == run.record.run_id:
            continue
        message = f"The run was killed during {record.stage or 'its start'}, as by a reboot or a lack of memory."
        remedy = "Run it again. Stages that had finished are reused."
        record.state = "interrupted"
        record.failure = StageFailed.of("run.killed", record.run_id, message, remedy).report
        for partial in dead.folder.glob("**/.*.partial"):
            shutil.rmtree(partial, ignore_errors=True)
        write_report(dead)
        run.backends.store.save(dead)
        close_trackers(dead)
        emit(RunFoundDead(record))


def recover_this_machine(run: RunContext) -> None:
    """Stop what killed runs left here, and undo their releases. The caller holds the pipeline's lock."""
    run.backends.local_compute.stop_jobs()
    _close_dead_runs(run, list(run.backends.store.runs(mentioning=["running"])))
    reconcile(run.backends.local_host)


def take_over(run: RunContext) -> None:
    """Take control of the back ends that other machines share, and undo what killed runs left there."""
    run.backends.take_control(run.held)
    _close_dead_runs(run, run.backends.store.catch_up())
    for host in run.backends.remote_hosts:
        reconcile(host)


def clear_up(pipeline: Pipeline, pipeline_file: Path, *, stops_jobs: bool) -> None:
    """Clear up right after a run's process has died. If the next run has already begun, leave it to that run."""
    run = RunContext.new(pipeline, pipeline_file, RunOptions())
    with suppress(InProgress), run.backends.store.locked(), run.held:
        recover_this_machine(run)
        try:
            take_over(run)
        finally:
            for compute in run.backends.remote_computes if stops_jobs else ():
                compute.stop_jobs()


def _released_runs(hosts: Sequence[Host[Any]]) -> set[str]:
    """Return the runs of the live releases, of those that `rollback` can go back to, and of the last one served."""
    kept = [release for host in hosts for release in (host.history.last_served, *host.rollback_targets())]
    return {release.run_id for release in kept if release}


def prune(run: RunContext) -> None:
    if stale := prune_caches():
        note(f"removed {stale} cached things that had not been used for {KEPT_DAYS} days")
    if (count := run.pipeline.keep_runs) is None:
        return
    backends = run.backends
    hosts = [backends.local_host, *backends.remote_hosts]
    if any(host.serves_unknown_model() for host in hosts):
        note("no run is removed while a model is served whose release is not known")
        return
    runs = list(backends.store.runs())
    # Runs that did nothing must not push out the last one with results to reuse, or the last with checkpoints.
    worked = [old for old in runs if old.record.results or old.record.jobs][:1]
    worked += [old for old in runs if old.record.stage == "train"][:1]
    # Without a live release, the next model is compared with the last one that was published.
    worked += [old for old in runs if old.record.published and not old.record.up_to_date_with][:1]
    needed = {run.record.run_id, *_released_runs(hosts), *(old.record.run_id for old in runs[:count] + worked)}
    kept = [old for old in runs if old.record.run_id in needed]
    needed |= backends.store.runs_needed_by(kept)

    removed = 0
    computes = [*backends.remote_computes, backends.local_compute]
    for old in runs:
        if old.record.run_id not in needed and any(compute.remove_outputs(old, kept) for compute in computes):
            backends.store.remove(old)
            removed += 1
    keys = {old.record.training_key for old in kept} | {run.record.training_key}
    keys |= {trial.key for old in kept for trial in old.record.trials}
    for folder in (pipeline_folder(run.record.name) / "checkpoints").glob("*"):
        if folder.name not in keys:
            shutil.rmtree(folder)
    if removed:
        note(f"removed {removed} old {'run' if removed == 1 else 'runs'}")

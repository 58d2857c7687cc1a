"""Runs a SageMaker training job from start to end. The same inputs never have two jobs under way."""

import itertools
import time
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from tunegate.backends.compute import JobStopped
from tunegate.backends.sagemaker.aws.account import (
    BILLING,
    NAME_CHARACTERS,
    ROOT_TAG,
    Account,
    tagged_resources,
    tags_of,
)
from tunegate.backends.sagemaker.aws.client import Aws, Refused, wait_until, with_retries
from tunegate.backends.sagemaker.aws.logs import JobLog
from tunegate.backends.sagemaker.jobs.job_request import CAPACITY_SECONDS, JobSpec, job_request
from tunegate.core import progress
from tunegate.core.errors import Finding, Report, StageFailed, TransientFailure, TunegateError
from tunegate.core.privacy import Quoting, quote
from tunegate.core.reuse import Key, nothing_to_reuse
from tunegate.core.system.workers import LOG_FILE, RESULT_FILE
from tunegate.engines.logs.signatures import MAX_SEARCHED_CHARACTERS, explain_failure
from tunegate.stages.train.job import LOSS_MARK
from tunegate.stages.train.torchrun import forward_losses
from tunegate.store.runs import Run, stored_runs

CLOCK_SLACK = timedelta(minutes=1)
STOP_SECONDS = 600
# The export job evaluates, so its output may quote rows. A training job gets only token ids.
STAGE_WITH_ROWS = "export"
LINES_PER_RECORD = 100
LOST_CONTACT = ("aws.unavailable", "aws.throttled", "aws.credentials")
ENDINGS = {
    "MaxRuntimeExceeded": ("It reached its longest runtime.", "Raise {stage}.max_hours, and run it again."),
    "MaxWaitTimeExceeded": ("SageMaker had no spot capacity in time.", "Run it again, or turn train.spot off."),
    "Stopped": ("It was stopped from outside, or found no capacity in two hours.", "Run it again."),
}


@dataclass(frozen=True)
class JobOutput:
    prefix: str
    """The S3 prefix of what the job left in /opt/ml/model."""
    result: bytes


def describe(aws: Aws, name: str) -> Any:
    return aws.find("sagemaker", "describe_training_job", TrainingJobName=name)


def _output(aws: Aws, job: Any) -> JobOutput | None:
    if job["TrainingJobStatus"] != "Completed" or "ModelArtifacts" not in job:
        return None
    prefix = job["ModelArtifacts"]["S3ModelArtifacts"].removesuffix("/") + "/"
    result = aws.s3.read(prefix + RESULT_FILE)
    return None if result is None else JobOutput(prefix, result)


def _is_untouched(aws: Aws, job: Any) -> bool:
    """Say whether the job has a result, and nothing has been written to its output since it ended."""
    if not (output := _output(aws, job)):
        return False
    written = max(item["LastModified"] for item in aws.s3.objects(output.prefix).values())
    return bool(written <= job["TrainingEndTime"] + CLOCK_SLACK)


def _job_name(account: Account, stage: str, key: str, attempt: int) -> str:
    return f"{account.name[:NAME_CHARACTERS].rstrip('-')}-{stage}-{key}-{attempt}"


def key_in_use(account: Account, stage: str, key: Key) -> str:
    """Return the key that this work's jobs are named for. A job cannot be renamed, so an earlier key stays in use."""
    used = (earlier for earlier in key.earlier if describe(account.aws, _job_name(account, stage, earlier, 1)))
    return next(used, key.current)


def _was_only_blocked(job: str, run: Run) -> bool:
    users = stored_runs(run.record.name, mentioning=[job])
    return run.record.shuns([old.record for old in users if old.folder != run.folder])


def _choose_name(account: Account, spec: JobSpec, run: Run) -> str:
    """Return the name of the newest attempt that is under way or has a result, or else a name for a new attempt.

    An attempt whose result was only ever blocked does not take the place of an earlier one.
    """
    usable = None
    for attempt in itertools.count(1):
        name = _job_name(account, spec.stage, spec.key, attempt)
        if (job := describe(account.aws, name)) is None:
            break
        is_ours = tags_of(account.aws, job["TrainingJobArn"]).get(ROOT_TAG) == account.root
        is_running = job["TrainingJobStatus"] == "InProgress"
        if is_ours and (is_running or (spec.reuse != "never" and _is_untouched(account.aws, job))):
            usable = usable if usable and spec.reuse == "may" and _was_only_blocked(name, run) else name
    if usable is None and spec.reuse == "must":
        raise nothing_to_reuse(spec.stage)
    return usable or name


def start_job(account: Account, spec: JobSpec, run: Run, write_inputs: Callable[[], dict[str, str]]) -> tuple[str, Any]:
    """Create the job unless there is one. Return its name, and its description if it was there already.

    `write_inputs` is called only for a new job. It returns the source of each input channel.
    """
    aws = account.aws
    jobs = run.record.jobs
    slot = spec.slot or spec.stage
    name = jobs[slot] = jobs.get(slot) or _choose_name(account, spec, run)
    run.save()
    job = describe(aws, name)
    if job and job["TrainingJobStatus"] == "Completed":
        return name, job
    stop_others(account, [spec.key, *spec.beside])
    if not job:
        request = job_request(account, spec, name, write_inputs())
        try:
            with_retries(lambda: _create(aws, request))
        except BaseException:
            _stop_or_tell(aws, name)  # The request may have arrived all the same.
            raise
    with _stopped_on_failure(aws, name):
        hardware = f"{spec.demand.count} x {spec.demand.instance}"
        progress.note(f"{'attached to' if job else 'started'} job {name} on {hardware}")
    return name, job


def run_job(account: Account, spec: JobSpec, run: Run, write_inputs: Callable[[], dict[str, str]]) -> JobOutput:
    """Start the job or attach to it, and wait for its output."""
    aws = account.aws
    name, job = start_job(account, spec, run, write_inputs)
    if job and (output := _output(aws, job)):
        progress.note(f"job {name} already did this")
        return output
    log = run.folder / (spec.slot or spec.stage) / LOG_FILE
    with _stopped_on_failure(aws, name):
        job = _follow(aws, name, log)
    if output := with_retries(lambda: _output(aws, job)):
        return output
    raise _failure(spec.stage, job, log)


@contextmanager
def _stopped_on_failure(aws: Aws, name: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if has_lost_contact(error):
            left = f"Job {name} was left running, and may be billing."
            remedy = "Run it again, which attaches to the job. `tunegate down` stops it."
            progress.note(f"{left} {remedy}")
            if isinstance(error, TunegateError):
                error.report += StageFailed.of("aws.job-left", name, left, remedy).report
        else:
            _stop_or_tell(aws, name)
        raise


def _stop_or_tell(aws: Aws, name: str) -> None:
    try:
        stop(aws, name)
    except TunegateError as error:
        progress.note(f"job {name} may still be billing, and `tunegate down` stops it: {error}")


def has_lost_contact(error: BaseException) -> bool:
    """Say whether only this machine is in trouble. Prefect cancels a flow so when it cannot reach its server."""
    if isinstance(error, TunegateError):
        return any(finding.rule in LOST_CONTACT for finding in error.report.errors)
    return isinstance(error, CancelledError)


def _create(aws: Aws, request: dict[str, Any]) -> None:
    try:
        aws.call("sagemaker", "create_training_job", **request)
    except Refused as error:
        # ResourceInUse means that an earlier try arrived, and only its answer was lost.
        if error.code != "ResourceInUse":
            raise


def stop(aws: Aws, name: str) -> None:
    """Stop a job, and return once it no longer bills."""

    def ask() -> None:
        try:
            aws.call("sagemaker", "stop_training_job", TrainingJobName=name)
            progress.note(f"stopping job {name}")
        except Refused as error:
            # A ValidationException means that the job has ended by itself meanwhile.
            if error.code != "ValidationException":
                raise

    def has_ended() -> bool | None:
        try:
            job = describe(aws, name)
        except TransientFailure:
            ask()  # Each call is throttled on its own, so this one may get through.
            raise
        if job and job["TrainingJobStatus"] == "InProgress":
            ask()
        return None if job and job["TrainingJobStatus"] in BILLING else True

    wait_until(has_ended, name, STOP_SECONDS)


def stop_others(account: Account, keys: Sequence[str] = ()) -> None:
    """Stop the pipeline's jobs but those of these keys. The caller holds the lease, so no other run wants them."""
    for job in list(tagged_resources(account.aws, account.name, "job")):
        if job.root == account.root and not any(f"-{key}-" in job.name for key in keys):
            stop(account.aws, job.name)


def _follow(aws: Aws, name: str, log: Path) -> Any:
    remote = JobLog(aws, name)
    last_status = None
    is_over = False
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_bytes(b"")
    deadline = time.monotonic() + CAPACITY_SECONDS

    def ended() -> Any:
        nonlocal last_status, is_over
        job = aws.call("sagemaker", "describe_training_job", TrainingJobName=name)
        with suppress(TunegateError):  # A log that cannot be read is no reason to give up hours of training.
            for lines in remote.new_lines():
                _forward(lines, log)
        if job["SecondaryStatus"] != last_status:
            last_status = job["SecondaryStatus"]
            progress.note(f"job: {last_status}")
        # SageMaker's own limit on waiting does nothing for CPU types. A spot job has a longer one, which works.
        is_waiting = last_status in ("Starting", "Pending") and not job.get("EnableManagedSpotTraining")
        if is_waiting and time.monotonic() > deadline:
            stop(aws, name)
        # CloudWatch can lag, so a failed job's log is read once more.
        was_over = is_over
        is_over = job["TrainingJobStatus"] not in BILLING
        return job if is_over and (was_over or job["TrainingJobStatus"] != "Failed") else None

    return wait_until(ended, name)


def _forward(lines: list[str], log: Path) -> None:
    with log.open("a", encoding="utf-8") as stream:
        stream.writelines(f"{line}\n" for line in lines)
    others = [line for line in lines if LOSS_MARK not in line]
    for start in range(0, len(others), LINES_PER_RECORD):
        text = "\n".join(others[start : start + LINES_PER_RECORD])
        progress.emit(progress.JobOutput(Quoting(text) if log.parent.name == STAGE_WITH_ROWS else text))
    forward_losses(lines)


def _failure(stage: str, job: Any, log: Path) -> StageFailed:
    name = job["TrainingJobName"]
    rule = f"{stage}.failed"
    if job["TrainingJobStatus"] == "Completed":
        message = "The job completed, but saved nothing: its output on S3 holds no result."
        return StageFailed.of(f"{stage}.no-output", name, message, f"Run it again. The log is {log}.")
    if job["TrainingJobStatus"] == "Stopped":
        cause, remedy = ENDINGS.get(job["SecondaryStatus"], ENDINGS["Stopped"])
        return JobStopped.of(rule, name, f"The job did not finish. {cause}", remedy.format(stage=stage))
    reason = job.get("FailureReason") or "SageMaker gave no reason"
    text = log.read_text(encoding="utf-8")[-MAX_SEARCHED_CHARACTERS:]
    failure = explain_failure(rule, name, "The job failed", reason, text, f"The log is {log}.")
    if stage == STAGE_WITH_ROWS:
        quoted = [each.model_dump() | {"message": quote("", each.message)} for each in failure.report.findings]
        failure.report = Report(findings=[Finding(**fields) for fields in quoted])
    return failure

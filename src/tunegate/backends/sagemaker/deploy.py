"""Releases a run's model to SageMaker."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunegate.artifact.digest import listing_digest
from tunegate.backends.sagemaker import hosting
from tunegate.backends.sagemaker.account import Account
from tunegate.backends.sagemaker.endpoints import send
from tunegate.backends.sagemaker.history import History
from tunegate.backends.sagemaker.release import Releaser
from tunegate.config.pipeline import Serve
from tunegate.core import progress
from tunegate.core.errors import TunegateError
from tunegate.engines.plan import ServingPlan
from tunegate.gate.judge import Gate
from tunegate.gate.receipt import require_receipt
from tunegate.smoke.probes import SmokeTest
from tunegate.store.cloud import CloudRelease
from tunegate.store.receipts import Receipt
from tunegate.store.runs import Run


def releaser(account: Account) -> Releaser:
    history = History.of(account)
    history.record.kms_key = account.settings.kms_key
    return Releaser(history, account.tags)


def deploy(
    account: Account,
    run: Run,
    plan: ServingPlan,
    gate: Gate,
    settings: Serve,
    example_request: dict[str, Any],
    smoke_test: SmokeTest,
    approve: Callable[[], None] | None = None,
) -> CloudRelease:
    """The run's artifact is a folder, which is uploaded, or an export job's prefix, which is served where it lies."""
    aws, artifact = account.aws, str(run.record.artifact)
    on_s3 = artifact.startswith("s3://")

    def receipt() -> Receipt:
        return require_receipt(
            run.receipt, artifact, plan, gate, listing_digest(aws.s3.objects(artifact)) if on_s3 else None
        )

    release = CloudRelease(
        run_id=run.record.run_id,
        name=f"{account.name}-{run.record.run_id}",
        model_data=artifact if on_s3 else f"{account.root}/models/{run.record.run_id}/",
        receipt=receipt(),
        release_key=run.record.release_key,
        weights=run.record.weights,
        training_key=run.record.training_key,
        count=settings.count,
        autoscaling=settings.autoscaling,
        example_request=example_request,
    )
    releases = releaser(account)
    releases.record.history.append(release)
    releases.history.save()
    with releases.undone_on_failure(release):
        if not on_s3:
            progress.note(f"uploading to {release.model_data}")
            names = sorted(path.name for path in Path(artifact).iterdir())
            aws.s3.upload_missing(Path(artifact), names, release.model_data, account.settings.kms_key)
            receipt()  # again, for a change during the upload
        stored = aws.s3.objects(release.model_data)
        release.model_data_digest, size_bytes = listing_digest(stored), sum(item["Size"] for item in stored.values())
        send(aws, "create_model", hosting.model_request(account, release))
        send(aws, "create_endpoint_config", hosting.config_request(account, release, size_bytes))
        if settings.candidate:
            releases.try_candidate(release, smoke_test)
        if approve:  # with the candidate gone, so that waiting costs nothing
            approve()
        releases.promote(release, smoke_test, hosting.deployment_config(settings))
    try:
        releases.prune(settings.keep)
    except TunegateError as error:
        progress.note(f"older releases were not removed, which the next release tries again: {error}")
    return release

"""The release that a pipeline serves now, on either back end."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunegate.artifact.checkpoint import read_checkpoint
from tunegate.artifact.files import ModelFiles
from tunegate.artifact.local_copy import open_model
from tunegate.artifact.packing import FLOAT
from tunegate.backends.sagemaker.account import Account
from tunegate.backends.sagemaker.history import History
from tunegate.config.pipeline import Pipeline
from tunegate.core.errors import StageFailed, TransientFailure
from tunegate.facts.tables import NotChecked
from tunegate.store.cloud import CloudRelease
from tunegate.store.releases import Release, Releases


@dataclass(frozen=True)
class Live:
    run_id: str
    model: str
    """A folder or an S3 prefix."""
    release: Release | CloudRelease


@dataclass(frozen=True)
class Rival:
    """The live model that a new one must match."""

    name: str | NotChecked = ""
    files: ModelFiles | None = None


def _history(pipeline: Pipeline, account: Account | None) -> Sequence[Release | CloudRelease]:
    if pipeline.serves_on_sagemaker:
        return History.of(account).record.history if account else []
    return Releases.load(pipeline.name).history if pipeline.serve else []


def find_live(pipeline: Pipeline, account: Account | None) -> Live | None:
    for release in _history(pipeline, account):
        if release.state == "live":
            model = str(release.artifact) if isinstance(release, Release) else release.model_data
            return Live(release.run_id, model, release)
    return None


def was_rolled_back(pipeline: Pipeline, account: Account | None, release_key: str | None) -> bool:
    """Only while the release that was gone back to is still the live one."""
    history = _history(pipeline, account)
    live = next((position for position, release in enumerate(history) if release.state == "live"), len(history))
    return any(release.rolled_back and release.release_key == release_key for release in history[live + 1 :])


def find_rival(pipeline: Pipeline, account: Account | None, weights: str | None) -> Rival:
    live = find_live(pipeline, account) if weights else None
    if live is None or live.release.weights == weights:
        return Rival()
    try:
        files = open_model(live.model, None, loaded=True)
        model = read_checkpoint(files)
    except TransientFailure:
        raise
    except (StageFailed, OSError):
        model = None
    if model and model.weight_files and model.is_causal and model.packing.stored == FLOAT:
        return Rival(live.run_id, files)
    return Rival(NotChecked("held-out loss against the live release (its model is gone, quantized or not causal)"))

"""Finds the live model, which a newly trained one must match."""

from dataclasses import dataclass
from typing import Any

from tunegate.artifact.checkpoint import read_checkpoint
from tunegate.artifact.content import with_digest
from tunegate.artifact.files import ModelFiles
from tunegate.artifact.local_copy import open_model
from tunegate.artifact.packing import FLOAT
from tunegate.backends.base.compute import Trained
from tunegate.backends.base.host import Host, live_release
from tunegate.core.errors import StageFailed, TransientFailure
from tunegate.facts.tables import NotChecked


@dataclass(frozen=True)
class LiveBaseline:
    name: str | NotChecked = ""
    """The live release's run. It is empty if there is nothing to compare with."""
    files: ModelFiles | None = None


def find_baseline(host: Host[Any] | None, trained: Trained | None) -> LiveBaseline:
    live = live_release(host) if host else None
    if live is None or trained is None or live.weights == trained.digest:
        return LiveBaseline()
    try:
        files = open_model(live.model, None, loaded=True)
        model = read_checkpoint(files)
        if model.weight_files and model.is_causal and model.packing.stored == FLOAT:
            return LiveBaseline(live.run_id, with_digest(files))
    except TransientFailure:
        raise
    except (StageFailed, OSError):
        pass
    return LiveBaseline(
        NotChecked("held-out loss against the live release (its model is gone, quantized or not causal)")
    )

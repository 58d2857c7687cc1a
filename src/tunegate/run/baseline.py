"""Finds the live model, which a new one must match."""

from dataclasses import dataclass
from typing import Any

from tunegate.artifact.checkpoint import read_checkpoint
from tunegate.artifact.content import content_of, with_digest
from tunegate.artifact.files import ModelFiles
from tunegate.artifact.local_copy import open_model
from tunegate.artifact.packing import FLOAT
from tunegate.backends.base.compute import Trained
from tunegate.backends.base.host import Host, live_release
from tunegate.core.errors import StageFailed, TransientFailure
from tunegate.facts.tables import NotChecked
from tunegate.run.planning import Plan


@dataclass(frozen=True)
class LiveBaseline:
    name: str | NotChecked = ""
    """The live release's run. It is empty if there is nothing to compare with."""
    files: ModelFiles | None = None


def find_baseline(host: Host[Any] | None, plan: Plan, trained: Trained | None) -> LiveBaseline:
    live = live_release(host) if host else None
    if live is None or not (plan.evaluation.held_out.rows or plan.evaluation.live.rows):
        return LiveBaseline()
    if trained:
        is_same_model = live.weights == trained.digest
    else:
        models = {part: content_of(files) for part, files in plan.model.inputs.items()}
        is_same_model = not live.weights and bool(plan.live and plan.live.evidence.models == models)
    if is_same_model:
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
    return LiveBaseline(NotChecked("quality against the live release (its model is gone, quantized or not causal)"))

"""What training did, from the trainer's record and from the adapter as it lies on disk."""

from pathlib import Path

from tunegate.artifact import values
from tunegate.artifact.files import open_folder
from tunegate.artifact.headers import Tensor, read_header
from tunegate.facts.tables import AdapterSummary, Facts, TrainingRank, TrainingStep
from tunegate.train.job import ADAPTER_WEIGHTS, TrainResult


def measure_training(result: TrainResult, adapter: Path, requested_ranks: int) -> Facts:
    files = open_folder(adapter)
    saved: tuple[Tensor, ...] = ()
    if ADAPTER_WEIGHTS in files.sizes:
        with files.open(ADAPTER_WEIGHTS) as stream:
            saved = read_header(ADAPTER_WEIGHTS, stream).tensors
    nonfinite = sum(values.summarise(files, t).nonfinite_values for t in saved if t.dtype in values.FLOAT_DTYPES)
    ranks = [
        TrainingRank(
            rank.rank,
            len(result.ranks),
            requested_ranks,
            rank.parameters,
            rank.unsharded_parameters,
            rank.held_elements / rank.total_elements,
        )
        for rank in result.ranks
    ]
    return Facts(
        "training",
        {
            "steps": [TrainingStep(step.step, step.loss) for step in result.losses],
            "ranks": ranks,
            "adapter": [
                AdapterSummary(str(adapter), len(saved), result.trained_tensors, result.largest_change, nonfinite)
            ],
        },
        {"ranks": requested_ranks},
    )

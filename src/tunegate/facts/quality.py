"""The tuned model against its base, on rows that it was not trained on."""

import math

from tunegate.evaluate.job import Evaluation
from tunegate.facts import tables
from tunegate.facts.tables import Facts, HeldOutLoss


def measure_quality(evaluation: Evaluation | None) -> Facts:
    if evaluation is None:
        return Facts("quality", tables.unmeasured("quality", "held-out loss (the pipeline has no data)"))
    base, tuned = evaluation.base_loss, evaluation.tuned_loss
    ratio = tuned / base if base else math.inf
    return Facts(
        "quality", {"losses": [HeldOutLoss("held_out", evaluation.rows, evaluation.tokens, base, tuned, ratio)]}
    )

"""Compares the export with its base, the live release, the user's cases and the model that was trained."""

import math

from tunegate.config.pipeline import Quality
from tunegate.data.calls import read_call
from tunegate.evaluate.job import Evaluation, LiveLoss, Reproduction
from tunegate.facts import tables
from tunegate.facts.answers import compare, judged_text
from tunegate.facts.tables import AgainstLive, CaseResult, Facts, HeldOutLoss, NotChecked, PassRate, Reproduced, Table

NO_DATA = "quality and identity (the pipeline has no data)"
# Only the base's noise can be measured, so it is doubled to stand for the tuned model's.
NOISE_FACTOR = 2
# Rounding the merged weights to this many bits can change a log-probability by this much.
ROUNDING = {16: 0.08, 32: 0.002}


def _ratio(loss: float, other: float) -> float:
    return loss / other if other else math.inf if loss else 1.0


def _against_live(live: LiveLoss | None, release: str) -> Table:
    if live is None:
        return []
    if not live.rows:
        return NotChecked("held-out loss against the live release (no row fits both models)")
    return [AgainstLive(release, live.rows, live.live_loss, live.tuned_loss, _ratio(live.tuned_loss, live.live_loss))]


def _reproduced(name: str, measured: Reproduction) -> Reproduced:
    allowance = NOISE_FACTOR * measured.noise + ROUNDING.get(measured.weight_bits, ROUNDING[16])
    excess = max(measured.drift - allowance, 0)  # With the arguments in this order, max() keeps a NaN.
    scale = max(measured.separation, allowance)
    return Reproduced(
        model=name,
        drift=measured.drift,
        allowance=allowance,
        separation=measured.separation,
        excess_share=excess / scale,
        allowance_share=allowance / scale,
        noise=measured.noise,
        weight_bits=measured.weight_bits,
        drift_beyond_noise=measured.drift - NOISE_FACTOR * measured.noise,
    )


def _reproductions(evaluation: Evaluation) -> Table:
    if evaluation.reproduction is None:
        return NotChecked("identity (no held-out prompt leaves room for an answer)")
    named = {"export": evaluation.reproduction, "merge": evaluation.merge}
    return [_reproduced(name, measured) for name, measured in named.items() if measured]


def measure_quality(
    evaluation: Evaluation | None, settings: Quality | None = None, live: str | NotChecked = ""
) -> Facts:
    """Build the quality tables. `live` names the release that was compared, or says why none could be."""
    if evaluation is None:
        return Facts("quality", tables.unmeasured("quality", NO_DATA))
    settings = settings or Quality()
    base = evaluation.base_loss
    tuned = evaluation.tuned_loss
    cases = []
    for case, text in zip(settings.cases, evaluation.case_answers, strict=True):
        answer = judged_text(case, text)
        call = read_call(answer, case.tools) if case.tools else None
        mismatches = [mismatch for _, found in compare(case, answer, call) for mismatch in found]
        cases.append(CaseResult(case.prompt, answer, len(mismatches), "; ".join(mismatches)))
    passed = sum(not case.mismatches for case in cases)
    rates = [PassRate("quality.cases", passed, len(cases), passed / len(cases), settings.pass_rate)] if cases else []
    return Facts(
        "quality",
        {
            "losses": [HeldOutLoss("held_out", evaluation.rows, evaluation.tokens, base, tuned, _ratio(tuned, base))],
            "against_live": live if isinstance(live, NotChecked) else _against_live(evaluation.live, live),
            "cases": cases,
            "pass_rate": rates,
            "reproduced": _reproductions(evaluation),
        },
    )

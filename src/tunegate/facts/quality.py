"""Compares the export with its base, the live release, the user's cases and the model that was trained."""

import math
from collections.abc import Sequence

from tunegate.config.pipeline import Quality, SmokeCase
from tunegate.data.calls import read_call
from tunegate.data.cases import Case, read_cases
from tunegate.evaluate.job import Evaluation, LiveLoss, Reproduction
from tunegate.facts import tables
from tunegate.facts.answers import compare, judged_text
from tunegate.facts.scores import answers_decide, measure_scores
from tunegate.facts.tables import (
    AgainstLive,
    CaseResult,
    CutAnswers,
    Facts,
    HeldOutLoss,
    Margin,
    NotChecked,
    PassRate,
    Reproduced,
    Situation,
    Table,
)
from tunegate.scoring.statistics import p_value_of_higher_loss
from tunegate.store.scores import Scorecard, ScoreLine

NO_DATA = "quality and identity (the pipeline has no data)"
NOT_TRAINED = NotChecked("identity and the fall in loss (nothing was trained)")
# Only the base's noise can be measured, so it is doubled to stand for the tuned model's.
NOISE_FACTOR = 2
# Rounding the merged weights to this many bits can change a log-probability by this much.
ROUNDING = {8: 0.5, 16: 0.08, 32: 0.002}


def _ratio(loss: float, other: float) -> float:
    return loss / other if other else math.inf if loss else 1.0


def _against_live(live: LiveLoss | None, release: str) -> Table:
    if live is None:
        return []
    if not live.rows:
        return NotChecked("held-out loss against the live release (no row fits both models)")
    ratio, p_value = _ratio(live.tuned_loss, live.live_loss), p_value_of_higher_loss(live.differences)
    return [AgainstLive(release, live.rows, live.live_loss, live.tuned_loss, ratio, p_value)]


def _loss_decides(lines: Sequence[ScoreLine], situation: Situation) -> bool:
    # DPO often makes the chosen answers less likely too, so where there are pairs their loss says nothing against it.
    has_preference = situation.objective == "dpo" and any(line.score == "preference" for line in lines)
    return not has_preference and not answers_decide(lines)


def _losses(evaluation: Evaluation) -> Table:
    base, tuned = evaluation.base_loss, evaluation.tuned_loss
    assert base is not None, "a model that was trained has a base"
    return [HeldOutLoss("held_out", evaluation.rows, evaluation.tokens, base, tuned, _ratio(tuned, base))]


def _margins(evaluation: Evaluation) -> list[Margin]:
    results = evaluation.results
    pairs = [(result.margin, results["tuned"][key].margin) for key, result in results.get("base", {}).items()]
    if not (known := [(base, tuned) for base, tuned in pairs if base is not None and tuned is not None]):
        return []
    base, tuned = (sum(side) / len(known) for side in zip(*known, strict=True))
    return [Margin("held_out", len(known), base, tuned, tuned - base)]


def _cut_answers(evaluation: Evaluation) -> list[CutAnswers]:
    ended = [result.has_ended for result in evaluation.results.get("tuned", {}).values()]
    cut = ended.count(False)
    return [CutAnswers("quality.max_new_tokens", len(ended), cut, cut / len(ended))] if ended else []


def _case_result(case: SmokeCase, text: str) -> CaseResult:
    answer = judged_text(case, text)
    call = read_call(answer, case.tools) if case.tools else None
    mismatches = [mismatch for _, found in compare(case, answer, call) for mismatch in found]
    return CaseResult(case.prompt, answer, len(mismatches), "; ".join(mismatches))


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
    evaluation: Evaluation | None,
    settings: Quality | None = None,
    live: str | NotChecked = "",
    card: Scorecard | None = None,
    cases: Sequence[Case] | None = None,
    situation: Situation | None = None,
) -> Facts:
    """Build the quality tables. `live` names the release that was compared, or says why none could be."""
    if evaluation is None:
        return Facts("quality", tables.unmeasured("quality", live.reason if isinstance(live, NotChecked) else NO_DATA))
    settings, card, situation = settings or Quality(), card or Scorecard(), situation or Situation()
    answered = zip(read_cases(settings.cases, None) if cases is None else cases, evaluation.case_answers, strict=True)
    results = [_case_result(case.expected, text) for case, text in answered]
    passed, count = sum(not result.mismatches for result in results), len(results)
    is_trained = situation.objective != "none"
    on_live_rows = evaluation.on_live_rows if _loss_decides(card.of("live"), situation) else None
    measured: dict[str, Table] = {
        "losses": _losses(evaluation) if is_trained else NOT_TRAINED,
        "reproduced": _reproductions(evaluation) if is_trained else NOT_TRAINED,
        "margins": _margins(evaluation),
        "against_live": live if isinstance(live, NotChecked) else _against_live(evaluation.live, live),
        "loss_on_live_rows": _against_live(on_live_rows, str(live)),
        "cases": results,
        "pass_rate": [PassRate("quality.cases", passed, count, passed / count, settings.pass_rate)] if count else [],
        "cut_answers": _cut_answers(evaluation),
        **measure_scores(card, settings.min),
    }
    decided_by = "loss" if _loss_decides(card.of("held_out"), situation) else "answers"
    return Facts("quality", measured, {"decided_by": decided_by, **situation._asdict()})

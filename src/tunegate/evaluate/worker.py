"""The evaluation process. `main` takes the job's folder as its argument, and holds one model at a time."""

import gc
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tunegate.artifact.checkpoint import read_checkpoint
from tunegate.artifact.files import open_folder
from tunegate.artifact.headers import DTYPE_BYTES
from tunegate.artifact.values import FLOAT_DTYPES
from tunegate.core import workers
from tunegate.data.calls import REASONING_END, read_call, without_reasoning
from tunegate.data.encode import IGNORED, EncodedRow, encode_rows, load_tokenizer, prompt_ids
from tunegate.data.rows import Row
from tunegate.evaluate.job import EvaluateJob, Evaluation, LiveLoss, ProbeAnswers, Reproduction
from tunegate.train.job import TrainedProbe
from tunegate.train.loading import load_model
from tunegate.train.scoring import new_token_limit, score

# A token counts as certain if its log-probability exceeds that of every other token by at least this much.
CERTAIN_MARGIN = 1.0

Scores = tuple[list[float], list[float]]
"""A model's log-probabilities for the tokens of the base model's answers, and for those of the tuned model's."""


class RowLoss(NamedTuple):
    total: float
    tokens: int
    is_untruncated: bool


def _load(folder: Path) -> Any:
    gc.collect()
    torch.cuda.empty_cache()
    # Most CPUs only emulate bfloat16.
    placement = {"device_map": "auto", "dtype": "auto"} if torch.cuda.is_available() else {"dtype": torch.float32}
    return load_model(folder, **placement)


def _adapted(model: Any, adapter: Path) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(model, adapter)


def _row_loss(model: Any, row: EncodedRow | ValueError) -> RowLoss:
    if isinstance(row, ValueError) or any(new_token_limit(model, e.input_ids[1:], 1) < 1 for e in row.examples):
        return RowLoss(0, 0, False)
    total = 0.0
    for example in row.examples:
        logits = model(torch.tensor([example.input_ids], device=model.device), use_cache=False).logits[0, :-1]
        labels = torch.tensor(example.labels[1:], device=logits.device, dtype=torch.long)
        trained = labels != IGNORED
        total += float(torch.nn.functional.cross_entropy(logits[trained].float(), labels[trained], reduction="sum"))
    return RowLoss(total, row.answer_tokens, not row.cut_answer_tokens)


def _losses(model: Any, tokenizer: Any, rows: Sequence[Row], max_length: int | None) -> list[RowLoss]:
    return [_row_loss(model, row) for row in encode_rows(rows, tokenizer, max_length)]


def _mean(losses: Sequence[RowLoss], counted: Sequence[RowLoss]) -> float:
    """Divide the sum of `losses` by the number of tokens in `counted`."""
    tokens = sum(loss.tokens for loss in counted)
    return sum(loss.total for loss in losses) / tokens if tokens else math.nan


def _generate(model: Any, prompt: list[int], max_tokens: int) -> list[int]:
    """Generate greedily with the export's own stop tokens and repetition penalty, as a server would."""
    if not (limit := new_token_limit(model, prompt, max_tokens)):
        return []
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=limit)
    return list(output[0, len(prompt) :].tolist())


def _scores(model: Any, probes: Sequence[TrainedProbe]) -> Scores:
    return (
        [value for probe in probes for value in score(model, probe.prompt, probe.base.tokens)[0]],
        [value for probe in probes for value in score(model, probe.prompt, probe.tuned.tokens)[0]],
    )


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return sum(abs(a - b) for a, b in zip(first, second, strict=True)) / max(1, len(first))


def _reproductions(
    job: EvaluateJob, base: Scores, export: Scores, adapted: Scores | None
) -> tuple[Reproduction, Reproduction | None]:
    """Compare the export with the trainer's tuned model, and with PEFT's adapted model if there is one.

    A tuned model stays confident in its own answers even when the adapter is merged at a wrong scale, so the base
    model's answers are scored as well.
    """
    stored = Counter(copies[0].dtype for copies in read_checkpoint(open_folder(job.tuned)).tensors.values())
    bits = 8 * DTYPE_BYTES[max(FLOAT_DTYPES, key=stored.__getitem__)]

    def against(wanted: list[float], noise: float) -> Reproduction:
        drift, separation = (_distance(scores[0] + scores[1], wanted) for scores in (export, base))
        return Reproduction(drift=drift, noise=noise, separation=separation, weight_bits=bits)

    trained = [value for probe in job.probes for value in probe.tuned_on_base]
    trained += [value for probe in job.probes for value in probe.tuned.log_probabilities]
    noise = _distance(base[0], [value for probe in job.probes for value in probe.base.log_probabilities])
    return against(trained, noise), against(adapted[0] + adapted[1], 0) if adapted else None


def _answers(model: Any, tokenizer: Any, probe: TrainedProbe, stops: Sequence[int]) -> ProbeAnswers:
    tuned = probe.tuned.tokens
    served = _generate(model, probe.prompt, len(tuned))
    _, margins = score(model, probe.prompt, tuned)
    agreed = 0
    while agreed < len(served) and served[agreed] == tuned[agreed] and margins[agreed] >= CERTAIN_MARGIN:
        agreed += 1
    fields: dict[str, Any] = {}
    for name, tokens in {"base": probe.base.tokens, "tuned": served, "certain": tuned[:agreed]}.items():
        fields[name] = tokenizer.decode(tokens, skip_special_tokens=True).strip().rstrip("\ufffd")
        fields[f"{name}_ended"] = bool(tokens) and tokens[-1] in stops
    return ProbeAnswers(**fields)


def _case_answer(model: Any, tokenizer: Any, job: EvaluateJob, number: int) -> str:
    tools = job.case_tools.get(number)
    tokens = _generate(model, prompt_ids(job.case_prompts[number], tokenizer, tools), job.case_tokens)
    text, plain = (str(tokenizer.decode(tokens, skip_special_tokens=skips)) for skips in (False, True))
    # Special tokens may mark a call or the end of the reasoning, which would be lost with them.
    if tools and read_call(without_reasoning(text), tools):
        return text.strip()
    if REASONING_END.search(text) and not REASONING_END.search(plain):
        rest = tokenizer(without_reasoning(text), add_special_tokens=False)["input_ids"]
        plain = tokenizer.decode(rest, skip_special_tokens=True)
    return plain.strip()


def _against_live(job: EvaluateJob, folder: Path, tuned: Sequence[RowLoss]) -> LiveLoss:
    """Compare losses with the live model, which reads the rows with its own tokenizer and template, as it does in
    service.
    """
    rows = [row if loss.is_untruncated else None for row, loss in zip(job.rows, tuned, strict=True)]
    live = _losses(_load(folder), load_tokenizer(folder, str(folder)), list(filter(None, rows)), None)
    pairs = [
        pair
        for pair in zip(live, (loss for loss in tuned if loss.is_untruncated), strict=True)
        if pair[0].is_untruncated
    ]
    live_losses = [pair[0] for pair in pairs]
    tuned_losses = [pair[1] for pair in pairs]
    return LiveLoss(
        rows=len(pairs), live_loss=_mean(live_losses, tuned_losses), tuned_loss=_mean(tuned_losses, tuned_losses)
    )


@torch.inference_mode()
def compare(job: EvaluateJob, _folder: Path) -> Evaluation:
    """Evaluate the base model, the export and the live model, one after another."""
    tokenizer = load_tokenizer(job.base, str(job.base), job.chat_template)
    model = _load(job.base)
    base_losses = _losses(model, tokenizer, job.rows, job.max_length)
    base_scores = _scores(model, job.probes)
    adapted_scores = _scores(_adapted(model, job.adapter), job.probes) if job.adapter else None
    del model

    model = _load(job.tuned)
    tuned_losses = _losses(model, tokenizer, job.rows, job.max_length)
    export_scores = _scores(model, job.probes)
    stops = model.generation_config.eos_token_id
    answers = [_answers(model, tokenizer, probe, stops if isinstance(stops, list) else [stops]) for probe in job.probes]
    cases = [_case_answer(model, tokenizer, job, number) for number in range(len(job.case_prompts))]
    del model

    reproduction, merge = _reproductions(job, base_scores, export_scores, adapted_scores)
    return Evaluation(
        rows=len(job.rows),
        tokens=sum(loss.tokens for loss in tuned_losses),
        base_loss=_mean(base_losses, base_losses),
        tuned_loss=_mean(tuned_losses, tuned_losses),
        live=_against_live(job, job.live, tuned_losses) if job.live else None,
        reproduction=reproduction if export_scores[1] else None,
        merge=merge,
        answers=answers,
        case_answers=cases,
    )


def main() -> None:
    workers.work(EvaluateJob, compare)

"""The evaluation process, which gets the answers and the losses of one model at a time."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunegate.core.errors import StageFailed
from tunegate.core.records import read_record, write_record
from tunegate.core.system import workers
from tunegate.model.checkpoint import read_checkpoint
from tunegate.model.storage.files import open_folder
from tunegate.model.weights.headers import DTYPE_BYTES
from tunegate.model.weights.values import FLOAT_DTYPES
from tunegate.stages.data.encode.token_ids import EncodedRow, Example, encode_rows, load_tokenizer, prompt_ids
from tunegate.stages.data.rows import REASONING_END, Message, Row, questions_of, without_reasoning
from tunegate.stages.data.split import conversation_numbers
from tunegate.stages.data.tool_calls import read_call
from tunegate.stages.evaluate.cpu_linears import pack_linears
from tunegate.stages.evaluate.generation import Generator, Reply, Request, stop_tokens
from tunegate.stages.evaluate.job import (
    EvaluateJob,
    Evaluation,
    LiveLoss,
    OnBase,
    ProbeAnswers,
    Reproduction,
    Results,
    Role,
    RowResult,
    SavedAnswers,
    TurnAnswer,
    mean_loss,
    row_key,
)
from tunegate.stages.evaluate.unmerged import adapted
from tunegate.stages.train.job import TrainedProbe
from tunegate.stages.train.worker.base_loading import load_model
from tunegate.stages.train.worker.inference import answered, new_token_limit
from tunegate.stages.train.worker.tree_decoding import Generated, Scored

# A token counts as certain if its log-probability exceeds that of every other token by at least this much.
CERTAIN_MARGIN = 1.0


def decode_answer(tokenizer: Any, answer: Generated, tools: Sequence[Any] | None) -> str:
    tokens = answer.tokens[: -1 if answer.has_ended else None]
    text = str(tokenizer.decode(answer.tokens, skip_special_tokens=False))
    plain = str(tokenizer.decode(tokens, skip_special_tokens=True))
    # Special tokens may mark a call or the end of the reasoning, which would be lost with them.
    if tools and read_call(without_reasoning(text), tools):
        return text.strip()
    if REASONING_END.search(text) and not REASONING_END.search(plain):
        rest = tokenizer(without_reasoning(text), add_special_tokens=False)["input_ids"]
        plain = tokenizer.decode(rest, skip_special_tokens=True)
    return plain.strip()


Scores = tuple[list[float], list[float]]
"""A model's log-probabilities for the tokens of the base model's answers, and for those of the tuned model's."""


def load_weights(folder: Path) -> Any:
    gc.collect()
    torch.cuda.empty_cache()
    # Most CPUs only emulate bfloat16.
    placement = {"device_map": "auto", "dtype": "auto"} if torch.cuda.is_available() else {"dtype": torch.float32}
    model = load_model(folder, **placement)
    if not torch.cuda.is_available():
        pack_linears(model)
    return model


def _load(folder: Path, chat_template: str | None = None) -> tuple[Generator, Any]:
    """Load a model and its tokenizer."""
    model = load_weights(folder)
    tokenizer = load_tokenizer(folder, str(folder), chat_template)
    return Generator(model, stop_tokens(model, tokenizer)), tokenizer


def _with_peft(base: Generator, adapter: Path) -> Generator:
    from peft import PeftModel

    return Generator(PeftModel.from_pretrained(base.model, adapter), base.stops)


def _examples(model: Any, row: EncodedRow | ValueError) -> list[Example]:
    """List a row's examples, with a pair's rejected side last. There are none if the model cannot read one."""
    examples = [] if isinstance(row, ValueError) else [*row.examples, *filter(None, [row.rejected])]
    return examples if all(new_token_limit(model, example.input_ids[1:], 1) for example in examples) else []


def _likelihood(row: EncodedRow | ValueError, scored: Sequence[Scored]) -> RowResult:
    if isinstance(row, ValueError) or not scored:
        return RowResult()
    losses = [-sum(each.log_probabilities) for each in scored]
    loss = sum(losses[: len(row.examples)])
    return RowResult(
        loss=loss,
        tokens=row.answer_tokens,
        is_untruncated=not row.cut_answer_tokens,
        row_tokens=row.full_tokens,
        margin=losses[-1] - loss if row.rejected else None,
    )


def _prompt(messages: Sequence[Message], tokenizer: Any, tools: Sequence[Any] | None) -> list[int]:
    try:
        return prompt_ids(messages, tokenizer, tools)
    except ValueError:  # The model's template refuses it, and so would its endpoint.
        return []


def _answer_rows(generator: Generator, tokenizer: Any, job: EvaluateJob, rows: dict[str, Row]) -> Iterator[Results]:
    """Yield the results of the rows that each batch finishes."""
    encoded = dict(zip(rows, encode_rows(list(rows.values()), tokenizer, job.max_length), strict=True))
    requests: list[Request] = []
    prompts: dict[tuple[int, ...], int] = {}  # Conversations often begin alike.
    waiting: dict[str, list[int]] = {}
    for key, row in rows.items():
        examples = _examples(generator.model, encoded[key])
        waiting[key] = list(range(len(requests), len(requests) + len(examples)))
        requests += examples
        for question in questions_of(row):
            tokens = _prompt(question.messages, tokenizer, question.tools)
            waiting[key].append(prompts.setdefault(tuple(tokens), len(requests)))
            requests += [generator.prompt(tokens, job.answer_tokens)] * (waiting[key][-1] == len(requests))
    replies: dict[int, Reply] = {}
    for batch in generator.replies(requests):
        replies |= batch
        results = {}
        for key in [key for key, numbers in waiting.items() if all(number in replies for number in numbers)]:
            own = [replies[number] for number in waiting.pop(key)]
            results[key] = _likelihood(encoded[key], [each for each in own if isinstance(each, Scored)])
            answers = (each for each in own if isinstance(each, Generated))
            for question, answer in zip(questions_of(rows[key]), answers, strict=True):
                text = decode_answer(tokenizer, answer, question.known_tools)
                results[key].turns.append(TurnAnswer(text=text, has_ended=answer.has_ended))
        yield results


def _saved(job: EvaluateJob, role: Role) -> Results:
    """Read what a stopped attempt left. SageMaker may have copied a file only in part."""
    results: Results = {}
    for path in sorted(job.saved_answers.glob(f"{role}-*.json")) if job.saved_answers else ():
        with suppress(StageFailed):
            results |= read_record(path, SavedAnswers).results
    return results


def _results(generator: Generator, tokenizer: Any, job: EvaluateJob, role: Role) -> Results:
    rows = job.unanswered(role)
    results = {key: result for key, result in _saved(job, role).items() if key in rows}
    if results:
        print(f"The {role} model goes on after the {len(results):,} rows that it has answered.", flush=True)
    for finished in _answer_rows(generator, tokenizer, job, {k: row for k, row in rows.items() if k not in results}):
        results |= finished
        if finished and job.saved_answers:
            write_record(job.saved_answers / f"{role}-{min(finished)}.json", SavedAnswers(role=role, results=finished))
    return job.known.get(role, {}) | {key: results[key] for key in rows}


def results_on_base(base: Any, model: OnBase, job: EvaluateJob, role: Role) -> Results | None:
    """Return None if the model's adapter cannot be applied without merging it."""
    tokenizer = load_tokenizer(model.settings, str(model.settings))
    with adapted(base, model.adapter, model.settings) as is_applied:
        generator = Generator(base, stop_tokens(base, tokenizer))
        return _results(generator, tokenizer, job, role) if is_applied else None


def _probe_examples(probes: Sequence[TrainedProbe]) -> list[Example]:
    """List the base model's answers, and then the tuned model's."""
    return [answered(probe.prompt, getattr(probe, side).tokens) for side in ("base", "tuned") for probe in probes]


def _scores(scored: Sequence[Scored]) -> Scores:
    base, tuned = scored[: len(scored) // 2], scored[len(scored) // 2 :]
    return (
        [value for each in base for value in each.log_probabilities],
        [value for each in tuned for value in each.log_probabilities],
    )


def _probe_scores(generator: Generator, probes: Sequence[TrainedProbe]) -> Scores:
    return _scores(generator.answer_and_score([], 0, _probe_examples(probes))[1])


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return sum(abs(a - b) for a, b in zip(first, second, strict=True)) / max(1, len(first))


def _reproductions(
    job: EvaluateJob, base: Scores, export: Scores, by_peft: Scores | None
) -> tuple[Reproduction, Reproduction | None]:
    """Compare the export with the trainer's tuned model, and with PEFT's adapted model if there is one.

    A tuned model stays confident in its own answers even when the adapter is merged at a wrong scale, so the base
    model's answers are scored as well.
    """
    exported = read_checkpoint(open_folder(job.tuned))
    stored = Counter(copies[0].dtype for copies in exported.tensors.values())
    bits = 8 if exported.packing.has_fp8 else 8 * DTYPE_BYTES[max(FLOAT_DTYPES, key=stored.__getitem__)]

    def against(wanted: list[float], noise: float) -> Reproduction:
        drift, separation = (_distance(scores[0] + scores[1], wanted) for scores in (export, base))
        return Reproduction(drift=drift, noise=noise, separation=separation, weight_bits=bits)

    trained = [value for probe in job.probes for value in probe.tuned_on_base]
    trained += [value for probe in job.probes for value in probe.tuned.log_probabilities]
    noise = _distance(base[0], [value for probe in job.probes for value in probe.base.log_probabilities])
    return against(trained, noise), against(by_peft[0] + by_peft[1], 0) if by_peft else None


def _answers(
    tokenizer: Any, stops: Sequence[int], probe: TrainedProbe, generated: Generated, margins: Sequence[float]
) -> ProbeAnswers:
    tuned = probe.tuned.tokens
    served = generated.tokens[: len(tuned)]
    agreed = 0
    while agreed < len(served) and served[agreed] == tuned[agreed] and margins[agreed] >= CERTAIN_MARGIN:
        agreed += 1
    fields: dict[str, Any] = {}
    for name, tokens in {"base": probe.base.tokens, "tuned": served, "certain": tuned[:agreed]}.items():
        fields[name] = tokenizer.decode(tokens, skip_special_tokens=True).strip().rstrip("\ufffd")
        fields[f"{name}_ended"] = bool(tokens) and tokens[-1] in stops
    return ProbeAnswers(**fields)


def _probe(generator: Generator, tokenizer: Any, probes: Sequence[TrainedProbe]) -> tuple[Scores, list[ProbeAnswers]]:
    longest = max((len(probe.tuned.tokens) for probe in probes), default=0)
    generated, scored = generator.answer_and_score([probe.prompt for probe in probes], longest, _probe_examples(probes))
    return _scores(scored), [
        _answers(tokenizer, generator.stops, probe, answer, own.margins)
        for probe, answer, own in zip(probes, generated, scored[len(probes) :], strict=True)
    ]


def _case_answers(generator: Generator, tokenizer: Any, job: EvaluateJob) -> list[str]:
    prompts = [_prompt(turns, tokenizer, job.case_tools.get(number)) for number, turns in enumerate(job.case_prompts)]
    answers, _ = generator.answer_and_score(prompts, job.case_tokens)
    return [decode_answer(tokenizer, answer, job.case_tools.get(number)) for number, answer in enumerate(answers)]


def _against_live(rows: Sequence[Row], results: dict[str, Results]) -> LiveLoss:
    whole = [row for row in rows if all(results[role][row_key(row)].is_untruncated for role in ("live", "tuned"))]
    theirs, ours = ([results[role][row_key(row)] for row in whole] for role in ("live", "tuned"))
    by_row = [new.loss - old.loss for old, new in zip(theirs, ours, strict=True)]
    differences = np.bincount(conversation_numbers(whole), by_row).tolist() if whole else []
    return LiveLoss(
        rows=len(whole), live_loss=mean_loss(theirs, ours), tuned_loss=mean_loss(ours, ours), differences=differences
    )


@torch.inference_mode()
def compare(job: EvaluateJob, _folder: Path) -> Evaluation:
    """Evaluate the base model, the export and the live model, one after another.

    Each reads the rows with its own tokenizer and template, as it does in service.
    """
    results: dict[str, Results] = {role: known for role, known in job.known.items()}  # noqa: C416 (it widens the keys)
    base_scores: Scores = ([], [])
    adapted_scores = live = None
    if job.loads("base"):
        generator, tokenizer = _load(job.base, job.chat_template)
        results["base"] = _results(generator, tokenizer, job, "base")
        base_scores = _probe_scores(generator, job.probes)
        if "live" in job.on_base and job.loads("live"):
            live = results_on_base(generator.model, job.on_base["live"], job, "live")
        adapted_scores = _probe_scores(_with_peft(generator, job.adapter), job.probes) if job.adapter else None
        del generator

    generator, tokenizer = _load(job.tuned)
    results["tuned"] = _results(generator, tokenizer, job, "tuned")
    export_scores, answers = _probe(generator, tokenizer, job.probes)
    cases = _case_answers(generator, tokenizer, job)
    del generator

    if job.live and job.loads("live"):
        results["live"] = live or _results(*_load(job.live), job, "live")

    keys = list(map(row_key, job.rows))
    held_out = {role: [by_key[key] for key in keys] for role, by_key in results.items() if role != "live"}
    tuned = held_out["tuned"]
    reproduction, merge = (
        _reproductions(job, base_scores, export_scores, adapted_scores) if export_scores[1] else (None, None)
    )
    return Evaluation(
        rows=len(keys),
        tokens=sum(result.tokens for result in tuned),
        base_loss=mean_loss(held_out["base"], held_out["base"]) if "base" in results else None,
        tuned_loss=mean_loss(tuned, tuned),
        results=results,
        live=_against_live(job.shared_rows, results) if "live" in results and job.shared_rows else None,
        on_live_rows=_against_live(job.live_rows, results) if job.live_rows else None,
        reproduction=reproduction,
        merge=merge,
        answers=answers,
        case_answers=cases,
    )


def main() -> None:
    workers.work(EvaluateJob, compare)

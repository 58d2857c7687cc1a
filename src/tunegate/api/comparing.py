"""Compares any models by their answers to the same rows: folders, adapters, Hub names and endpoints."""

import heapq
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import PydanticCustomError

from tunegate.api.local_models import Answered, LocalModels
from tunegate.config.commands import CompareOptions
from tunegate.config.pipeline import Quality
from tunegate.config.problems import Problem, raise_problems
from tunegate.config.quality import api_address
from tunegate.core.errors import ConfigError, StageFailed, TunegateError
from tunegate.core.privacy import mask
from tunegate.core.progress import note
from tunegate.core.system.libraries import require_train_extra
from tunegate.engines.client.completions import ChatApi, Reply, in_parallel, refusal
from tunegate.model.storage.sources import HUB_URL, open_source
from tunegate.stages.data.read import data_files
from tunegate.stages.data.read.reader import read_rows
from tunegate.stages.data.rows import Question, Row, questions_of
from tunegate.stages.data.split import stable_hash
from tunegate.stages.data.tables import LeftOut, Unreadable
from tunegate.stages.evaluate import job
from tunegate.stages.evaluate.endpoint_answers import answer_in, as_sent, is_too_long
from tunegate.stages.evaluate.scoring.metric_choice import choose_metrics, load_metrics, unusable_scores
from tunegate.stages.evaluate.scoring.scorecard import NEW, Scored, score_lines, score_model
from tunegate.stages.evaluate.scoring.scores import ScoreLine
from tunegate.stages.export.plan import gather

SAGEMAKER = "sagemaker://"
KEY_VARIABLE = "TUNEGATE_ENDPOINT_KEY"

Ask = Callable[[dict[str, Any]], Reply]
ROW_REMEDY = "Correct it, or name the columns with --column prompt=NAME --column completion=NAME."


Answerer = Callable[[Sequence[Row], int], Answered]
"""A function that takes the rows and the token limit of an answer."""


def _is_endpoint(address: str) -> bool:
    return address.lower().startswith(("http://", "https://")) and not HUB_URL.fullmatch(address)


def open_models(addresses: Sequence[str]) -> list[Answerer]:
    """Open each model. A key goes only to the server that it is meant for."""
    servers = {address.lower().partition("#")[0].split("/")[2] for address in filter(_is_endpoint, addresses)}
    if len(servers) > 1 and os.environ.get(KEY_VARIABLE):
        message = "It is set, and would be sent to several servers."
        remedy = f"Unset it, and put the key of the second model, for example, in {KEY_VARIABLE}_2."
        raise ConfigError.of("config.invalid", KEY_VARIABLE, message, remedy)
    local = LocalModels()
    return [
        _open(address, next(filter(os.environ.get, (f"{KEY_VARIABLE}_{number}", KEY_VARIABLE)), None), local)
        for number, address in enumerate(addresses, start=1)
    ]


def _open(address: str, key_variable: str | None, local: LocalModels) -> Answerer:
    """Find the model and read its headers, so that a mistyped name is reported before any model has answered."""
    if address.startswith(SAGEMAKER):
        from tunegate.backends.sagemaker.aws import client
        from tunegate.backends.sagemaker.endpoints import endpoint_config, invoke, transitions

        aws = client.Aws(None)
        name = address.removeprefix(SAGEMAKER)
        found = None
        with suppress(TunegateError):  # A caller may be able to ask an endpoint, and not to describe it.
            found = transitions.describe(aws, name)
        component = bool(found and endpoint_config.hosts_component(found["EndpointConfigName"]))
        return partial(_ask_endpoint, address, partial(invoke.ask, aws, name, component=component))
    if _is_endpoint(address):
        url, _, model = address.partition("#")
        try:
            api = ChatApi(api_address(url), model or None, key_variable)
        except PydanticCustomError as error:
            words = error.context or {}
            raise ConfigError.of("config.invalid", "an endpoint's address", words["cause"], words["remedy"]) from None
        return partial(_ask_endpoint, api.url, api.ask)
    source = gather(open_source(address))
    if not source.checkpoint.is_causal:
        message = "It is not a causal language model that transformers knows."
        raise StageFailed.of("model.type", address, message, "Serve it, and give the endpoint's address.")
    return partial(local.answer, local.add(source))


def _chat(question: Question) -> dict[str, Any]:
    return {"messages": list(map(as_sent, question.messages))} | ({"tools": question.tools} if question.tools else {})


def _completion(question: Question) -> dict[str, Any]:
    return {"prompt": "\n\n".join(turn["content"] for turn in question.messages)}


def _ask_endpoint(address: str, ask: Ask, rows: Sequence[Row], answer_tokens: int) -> Answered:
    by_key = {job.row_key(row): questions_of(row) for row in rows}
    questions = [question for own in by_key.values() for question in own]
    settings = {"max_tokens": answer_tokens, "temperature": 0}
    shortest = min(questions, key=lambda question: len(str(question.messages)))
    form = _chat
    trial = ask(_chat(shortest) | settings)
    if trial.status != 200:
        # A model without a chat template takes only plain prompts.
        if "template" not in trial.detail.lower() or ask(_completion(shortest) | settings).status != 200:
            raise refusal(address, trial)
        form = _completion

    def reply_to(question: Question) -> Reply:
        reply = ask(form(question) | settings)
        # A prompt that is too long for a model counts against it. Any other refusal says nothing of the model.
        if reply.status != 200 and not is_too_long(reply):
            raise refusal(address, reply)
        return reply

    replies = in_parallel(reply_to, questions)
    if refused := [reply for reply in replies if reply.status != 200]:
        note(f"{len(refused):,} prompts are too long for it, and count as wrong answers: {refused[0].detail}")
    answers = map(answer_in, replies)
    return Answered({key: job.RowResult(turns=list(islice(answers, len(own)))) for key, own in by_key.items()}, None)


@dataclass(frozen=True)
class Comparison:
    models: list[str]
    losses: list[float | None]
    cut_answers: list[int]
    lines: list[ScoreLine]
    """The figures are under each model's position, from "1". So are the changes from the first model."""

    def _model(self, position: int) -> dict[str, Any]:
        key = str(position + 1)
        figures = {line.score: line.figures[key] for line in self.lines if key in line.figures}
        return {
            "model": self.models[position],
            "loss": self.losses[position],
            "answers": {score: figure.value for score, figure in figures.items()},
            "intervals": {score: [figure.low, figure.high] for score, figure in figures.items()},
            "changes": {line.score: line.changes[key].model_dump() for line in self.lines if key in line.changes},
            "cut_answers": self.cut_answers[position],
        }

    def to_dict(self) -> dict[str, Any]:
        rows = max((line.rows for line in self.lines), default=0)
        return {"format": 1, "rows": rows, "models": list(map(self._model, range(len(self.models))))}


def _rows(options: CompareOptions) -> Iterator[Row]:
    marked = 0
    with data_files.find_files(data_files.Source(options.data, held_out=True)) as listing:
        for file in listing.files:
            columns = options.columns.mapping
            system = options.system
            for row in read_rows(file.fetch(), file.label, columns, held_out=True, system=system, wants_pairs=True):
                if isinstance(row, Unreadable):
                    raise StageFailed.of("data.readable", row.place, f"Cannot be used: {row.cause}.", ROW_REMEDY)
                if isinstance(row, Row):
                    yield row
                marked += isinstance(row, LeftOut)
    if marked:
        note(f"leaving out the rows that are marked as bad examples: {marked:,}")


def _lines(scored: Sequence[Scored]) -> list[ScoreLine]:
    merged: dict[str, ScoreLine] = {}
    for position, model in enumerate(scored, start=1):
        models = {NEW: model, "first": scored[0]} if position > 1 else {NEW: model}
        for line in score_lines({"held_out": models}):
            own = merged.setdefault(line.score, ScoreLine(score=line.score, rows=line.rows, figures={}))
            own.figures[str(position)] = line.figures[NEW]
            own.changes |= {str(position): change for change in line.changes.values()}
    return list(merged.values())


def compare(models: Sequence[str], options: CompareOptions) -> Comparison:
    require_train_extra()
    # A pipeline samples its held-out rows by the same hash.
    rows = heapq.nlargest(options.max_rows, _rows(options), key=lambda row: stable_hash(row.content_key))
    if not (questions := questions_of(*rows)):
        raise StageFailed.of("data.readable", options.data, "It has no row with a prompt and an answer.", ROW_REMEDY)
    settings = Quality(metrics=options.metric, judge=options.judge)
    problems = [problem._replace(key="metric") for problem in unusable_scores(settings, questions)]
    if "judge" in options.metric and not options.judge:
        problems.append(Problem("judge", "The metric judge needs a model to ask.", "Add --judge url=ADDRESS."))
    raise_problems("compare", problems)
    metrics = load_metrics(choose_metrics(settings, questions), settings, Path.cwd())
    opened = open_models(models)
    # The models' tokenizers differ, and none makes more tokens than a text has bytes.
    longest = max(len(f"{question.reference}{question.calls or ''}".encode()) for question in questions)
    limit = job.answer_token_limit(longest // 2) if options.max_new_tokens == "auto" else options.max_new_tokens

    names = list(map(mask, models))
    answered = list[Answered]()
    for name, answer in zip(names, opened, strict=True):
        note(f"asking {name} about {len(set(map(job.row_key, rows))):,} different rows")
        answered.append(answer(rows, limit))
    # Only a model that is run here has likelihoods, from which a preference is read.
    scored = [
        score_model(rows, results, {n: m for n, m in metrics.items() if n != "preference" or loss is not None}, ())
        for results, loss in answered
    ]
    return Comparison(
        names,
        [loss if loss is not None and math.isfinite(loss) else None for _, loss in answered],
        [sum(not each.given.has_ended for row in model.attempts.values() for each in row) for model in scored],
        _lines(scored),
    )

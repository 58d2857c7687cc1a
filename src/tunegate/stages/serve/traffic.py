"""Asks a candidate what the live model's clients asked, and counts the faults that show without a reference."""

import heapq
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tunegate.engines.client.completions import Reply, in_parallel
from tunegate.gate.facts import NotChecked
from tunegate.model.tokenizer.chat_format import Call
from tunegate.stages.data.read.captured import Captured
from tunegate.stages.data.rows import Row, read_json, without_reasoning
from tunegate.stages.data.split import stable_hash
from tunegate.stages.data.tool_calls import call_problems, read_calls
from tunegate.stages.evaluate.endpoint_answers import as_sent
from tunegate.stages.evaluate.scoring.scores import p_values_of_harm
from tunegate.stages.serve.served_scores import MOST_SECONDS
from tunegate.stages.serve.tables import TrafficFault

SAMPLED_REQUESTS = 200
RECENT_REQUESTS = 20_000
SHOWN_ANSWERS = 10
SHOWN_CHARACTERS = 1000
FAULTS = ("errors", "blank answers", "cut-off answers", "answers in invalid JSON", "invalid tool calls")
NO_TRAFFIC = NotChecked("the live release's traffic (none is captured)")


class Replayed(NamedTuple):
    asked: Captured
    reply: Reply

    @property
    def recorded(self) -> Reply:
        answer = self.asked.row.messages[-1]
        calls = [Call(each["function"]["name"], each["function"]["arguments"]) for each in answer.get("tool_calls", ())]
        return Reply(200, text=answer["content"], finish_reason=self.asked.capture.finish_reason, calls=calls)


def sample_of(captured: Iterable[Captured]) -> list[Captured]:
    """Draw among the recent prompts. One that is asked again and again is one piece of evidence."""
    by_prompt = {stable_hash(each.row.prompt_key): each for each in reversed(list(islice(captured, RECENT_REQUESTS)))}
    return [by_prompt[key] for key in heapq.nsmallest(SAMPLED_REQUESTS, by_prompt)]


def _request(asked: Captured, most_tokens: int) -> dict[str, Any]:
    row = asked.row
    options = {"max_tokens": most_tokens} | asked.capture.options
    if "max_completion_tokens" in options:  # TGI takes the two names for one field, and refuses it twice.
        options["max_tokens"] = options.pop("max_completion_tokens")
    if row.form == "prompt and completion":
        return {"prompt": row.messages[-2]["content"], **options}
    return {"messages": list(map(as_sent, row.messages[:-1])), **options} | ({"tools": row.tools} if row.tools else {})


def replay(
    sample: Sequence[Captured], ask: Callable[[dict[str, Any]], Reply], room: Callable[[Row], int], at_once: int
) -> list[Replayed]:
    """Ask until the time is up. `room` gives the token limit for a request that set none."""
    deadline = time.monotonic() + MOST_SECONDS
    requests = [(each, _request(each, room(each.row))) for each in sample]

    def replayed(work: tuple[Captured, dict[str, Any]]) -> Replayed | None:
        return None if time.monotonic() > deadline else Replayed(work[0], ask(work[1]))

    return [each for each in in_parallel(replayed, requests, at_once) if each]


def _has_invalid_call(row: Row, reply: Reply) -> bool:
    if not (row.tools and reply.calls):
        return bool(row.tools and read_calls(reply.text, row.tools))
    calls = [{"function": call._asdict()} for call in reply.calls]
    answered = replace(row, messages=[*row.messages[:-1], {"role": "assistant", "content": "", "tool_calls": calls}])
    is_no_object = any(not isinstance(call.arguments, dict) for call in reply.calls)
    return is_no_object or any(problem.kind in ("undeclared", "arguments") for problem in call_problems(answered))


def _faults(each: Replayed) -> list[list[bool]]:
    """Say which of FAULTS the live model's answer has, and then the candidate's."""
    replies = (each.recorded, each.reply)
    texts = [without_reasoning(reply.text) for reply in replies]
    # Prose may begin with a bracket, so an answer must be JSON only if the live model's was, or the request says so.
    is_json_asked = "json" in str(each.asked.capture.options.get("response_format"))
    wants_json = is_json_asked or isinstance(read_json(texts[0]), dict | list)
    found = []
    for reply, text in zip(replies, texts, strict=True):
        is_answer = reply.status == 200
        is_text = is_answer and not reply.calls
        is_invalid = bool(wants_json and is_text and text and read_json(text) is None)
        is_cut = reply.finish_reason == "length"
        found.append(
            [not is_answer, is_text and not text, is_cut, is_invalid, _has_invalid_call(each.asked.row, reply)]
        )
    return found


def _shown(reply: Reply) -> str:
    text = "\n".join(map(str, reply.calls)) or reply.text if reply.status == 200 else f"{reply.status}: {reply.detail}"
    return text[:SHOWN_CHARACTERS] if text.strip() else "(blank)"


def count_faults(replayed: Sequence[Replayed]) -> list[TrafficFault]:
    if not replayed:
        return []
    live, new = np.array(list(map(_faults, replayed)), float).transpose(1, 0, 2)
    p_values = p_values_of_harm(live - new)
    rows = []
    for number, fault in enumerate(FAULTS):
        example = _shown(replayed[(new - live)[:, number].argmax()].reply)
        counts = (int(answers[:, number].sum()) for answers in (live, new))
        rows.append(TrafficFault(fault, len(replayed), next(counts), next(counts), p_values[number], example))
    return rows


def most_changed(replayed: Sequence[Replayed]) -> list[tuple[str, str, str]]:
    """Return some prompts, each with the live model's answer and the candidate's."""
    shown = [
        (each.asked.row.messages[-2]["content"][:SHOWN_CHARACTERS], _shown(each.recorded), _shown(each.reply))
        for each in replayed
    ]
    changed = (texts for texts in shown if texts[1].strip() != texts[2].strip())
    return heapq.nsmallest(SHOWN_ANSWERS, changed, key=lambda texts: SequenceMatcher(None, *texts[1:]).ratio())

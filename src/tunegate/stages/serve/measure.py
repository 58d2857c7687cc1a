"""Measures an endpoint's answers in the smoke test, and whether they are those of the tuned model or of its base."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from tunegate.config.pipeline import Load
from tunegate.engines.client.completions import Reply
from tunegate.gate.facts import Facts, NotChecked, Table
from tunegate.stages.data.tool_calls import read_call
from tunegate.stages.evaluate.expected_answers import compare, judged_text
from tunegate.stages.evaluate.job import ProbeAnswers
from tunegate.stages.evaluate.measure import NO_DATA
from tunegate.stages.serve.probes import SmokePlan
from tunegate.stages.serve.sizing.forecasts import LoadResult
from tunegate.stages.serve.tables import Comparison, Generation, Likeness, Repetition, Response, ToolRequests, UnderLoad

END = "\0"  # This marks the end of an answer, so that stopping counts as a difference.
# Engines differ in the white space that they keep, and some take the reasoning out of its tags.
IGNORED = re.compile(r"</?think>|\s")
# The names of a model's channels remain in decoded text, and an engine that parses the channels drops them.
CHANNEL_NAMES = re.compile(r"^(analysis|final|thought)+|assistant(final)*")
# The `generations` table counts loops of this many copies. The `repetitions` table lets a rule choose the number.
LOOP_COPIES = 4
NO_ANSWERS = NotChecked("answers (the endpoint gave none)")


def _comparable(text: str, has_ended: bool) -> str:
    return CHANNEL_NAMES.sub("", IGNORED.sub("", text)) + END * has_ended


def _first_difference(answers: ProbeAnswers) -> tuple[str, str] | None:
    """Cut the tuned and the base answer just after the first character in which they differ.

    Return None if they do not differ within the part of its answer that the tuned model is certain of.
    """
    tuned = _comparable(answers.certain, answers.certain_ended)
    base = _comparable(answers.base, answers.base_ended)
    differing = (end for end, (ours, theirs) in enumerate(zip(tuned, base, strict=False), start=1) if ours != theirs)
    return next(((tuned[:end], base[:end]) for end in differing), None)


def tells_apart(answers: ProbeAnswers) -> bool:
    return _first_difference(answers) is not None


def measure_likeness(known: Sequence[ProbeAnswers], replies: Sequence[Reply]) -> Table:
    """Count the replies that follow each model.

    A probe that the engine refused, such as a long one, is skipped. So is one whose text it turned into a tool call.
    """
    tuned = base = asked = 0
    example = ("", "")
    for answers, reply in zip(known, replies, strict=True):
        if reply.status == 200 and not reply.call and (prefixes := _first_difference(answers)):
            text = _comparable(reply.reasoning + reply.text, reply.finish_reason == "stop")
            asked += 1
            tuned += text.startswith(prefixes[0])
            base += text.startswith(prefixes[1])
            example = example if text.startswith(prefixes[0]) else (reply.text.strip(), answers.tuned)
    if not asked:
        return NotChecked("the endpoint's identity (the probes cannot tell the tuned model from its base)")
    return [Likeness("endpoint", asked, tuned, base, *example, (tuned - base) / asked)]


def _total(replies: Sequence[ToolRequests]) -> list[ToolRequests]:
    """Add up the counts of single replies, and show the answer that says most about a fault."""
    if not replies:
        return []
    expected = sum(reply.expected_calls for reply in replies)
    parsed = sum(reply.parsed_calls for reply in replies)
    unparsed = sum(reply.unparsed_calls for reply in replies)
    shown = max(replies, key=lambda reply: (reply.unparsed_calls, reply.expected_calls))
    return [ToolRequests("endpoint", expected, parsed, unparsed, shown.answer)]


def _under_load(load: Load, result: LoadResult) -> UnderLoad:
    wait = result.first_token_ms or 0
    speed = result.tokens_per_second or 0
    return UnderLoad(
        load=str(load),
        requests=result.requests,
        errors=result.errors,
        first_error=result.first_error,
        first_token_ms=wait,
        slow_first_token_ms=result.slow_first_token_ms or 0,
        most_first_token_ms=load.first_token_ms or 0,
        first_token_share=wait / (load.first_token_ms or math.inf),
        tokens_per_second=speed,
        least_tokens_per_second=load.tokens_per_second or 0,
        slowness_share=(load.tokens_per_second or 0) / (speed or math.inf),
        total_tokens_per_second=result.total_tokens_per_second,
        mean_output_tokens=result.mean_output_tokens,
        output_share=result.mean_output_tokens / load.output_tokens,
    )


def measure_smoke(
    smoke: SmokePlan,
    replies: Sequence[Reply],
    tested: tuple[Load, LoadResult] | None = None,
    others: Mapping[str, Table] | None = None,
) -> Facts:
    """Build the smoke tables, beside the `others` that are measured once. `replies` follow `smoke.requests`."""
    identifying = replies[len(smoke.probes) :]
    taught = [looped_shares(answer) for answer in smoke.taught_answers]

    def taught_share(copies: int) -> float:
        return max((shares.get(copies, 0.0) for shares in taught), default=0.0)

    responses = []
    generations = []
    repetitions = []
    comparisons = []
    tool_replies = []
    for number, (probe, reply) in enumerate(zip(smoke.probes, replies[: len(smoke.probes)], strict=True), start=1):
        place = f"smoke request {number}"
        responses.append(Response(probe.prompt, reply.status, reply.detail, place))
        if reply.status != 200:
            continue
        text = judged_text(probe.case, reply.text)
        call = reply.call
        written = read_call(text, probe.tools) if probe.tools and not call else None
        call = call or (None if smoke.parses_calls else written)
        answer = str(call) if call and not text else text
        if probe.tools:
            tool_replies.append(ToolRequests(place, probe.expects_call, bool(call), bool(written and not call), answer))
        shares = looped_shares(answer)
        generations.append(
            Generation(
                prompt=probe.prompt,
                answer=answer,
                characters=len(answer),
                tokens=reply.tokens,
                finish_reason=reply.finish_reason,
                looped_share=shares.get(LOOP_COPIES, 0.0),
                taught_looped_share=taught_share(LOOP_COPIES),
                place=place,
            )
        )
        for copies, share in shares.items():
            row = Repetition(probe.prompt, answer, len(answer), copies, share, taught_share(copies), place)
            repetitions.append(row)
        for check, mismatches in compare(probe.case, text, call) if probe.case else ():
            comparisons.append(Comparison(probe.prompt, answer, check, len(mismatches), "; ".join(mismatches), place))
    return Facts(
        "smoke",
        {
            "responses": responses,
            "generations": generations or NO_ANSWERS,
            "repetitions": repetitions if generations else NO_ANSWERS,
            "comparisons": comparisons or NotChecked("what the answers say (no smoke case expects anything)"),
            "likeness": NotChecked(NO_DATA)
            if smoke.identity_answers is None
            else measure_likeness(smoke.identity_answers, identifying),
            "tool_requests": _total(tool_replies),
            "load": [_under_load(*tested)] if tested else [],
            **{name: [] for name in ("adapter_likeness", "served_scores", "served_overlap", "traffic")},
            **(others or {}),
        },
        {"max_new_tokens": smoke.max_new_tokens, "taught_to_stop": smoke.taught_to_stop},
        ["the speed under load (no answer had two tokens)"] if tested and not tested[1].tokens_per_second else [],
    )


def looped_shares(text: str) -> dict[int, float]:
    """Return the share of the text that its longest loop takes, by the number of copies that a loop must have.

    A loop is a stretch that says one thing several times in a row. The counts run from 2 to the most that occur.
    """
    codes = np.array([ord(character) for character in text])
    longest: dict[int, int] = {}
    for period in range(1, len(text) // 2 + 1):
        differs = codes[period:] != codes[:-period]
        if len(differs) - np.count_nonzero(differs) < period:
            continue  # Too few characters recur at this distance to make two copies.
        breaks = np.flatnonzero(np.concatenate(([True], differs, [True])))
        stretch = int(np.diff(breaks).max()) - 1 + period
        for copies in range(2, stretch // period + 1):
            longest[copies] = max(longest.get(copies, 0), stretch)
    return {copies: stretch / len(text) for copies, stretch in longest.items()}

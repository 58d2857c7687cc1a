"""Measures whether an endpoint's answers are those of the tuned model or of its base."""

import re
from collections.abc import Sequence

from tunegate.evaluate.job import ProbeAnswers
from tunegate.facts.tables import Likeness, NotChecked, Table
from tunegate.smoke.client import Reply

END = "\0"  # This marks the end of an answer, so that stopping counts as a difference.
# Engines differ in the white space that they keep, and some take the reasoning out of its tags.
IGNORED = re.compile(r"</?think>|\s")
# The names of a model's channels remain in decoded text, and an engine that parses the channels drops them.
CHANNEL_NAMES = re.compile(r"^(analysis|final|thought)+|assistant(final)*")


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

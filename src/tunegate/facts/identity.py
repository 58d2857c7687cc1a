"""Whether an endpoint's answers are the tuned model's or the base's."""

import re
from collections.abc import Sequence

from tunegate.evaluate.job import ProbeAnswers
from tunegate.facts.tables import Likeness, NotChecked, Table
from tunegate.smoke.client import Reply

END = "\0"
# Engines differ in the white space that they keep, and some take the reasoning out of its tags.
IGNORED = re.compile(r"</?think>|\s")


def _plain(text: str, has_ended: bool) -> str:
    return IGNORED.sub("", text) + END * has_ended


def _parting(answers: ProbeAnswers) -> tuple[str, str] | None:
    """The tuned and the base answer up to where they differ, if the tuned one is certain that far."""
    tuned, base = _plain(answers.certain, answers.certain_ended), _plain(answers.base, answers.base_ended)
    differing = (end for end, (ours, theirs) in enumerate(zip(tuned, base, strict=False), start=1) if ours != theirs)
    return next(((tuned[:end], base[:end]) for end in differing), None)


def tells_apart(answers: ProbeAnswers) -> bool:
    return _parting(answers) is not None


def measure_likeness(known: Sequence[ProbeAnswers], replies: Sequence[Reply]) -> Table:
    """`known` are probes that tell the two apart. One that the engine refused, as for its length, says nothing."""
    tuned = base = asked = 0
    example = ("", "")
    for answers, reply in zip(known, replies, strict=True):
        if reply.status == 200 and (parting := _parting(answers)):
            text = _plain(reply.reasoning + reply.text, reply.finish_reason == "stop")
            asked, tuned, base = asked + 1, tuned + text.startswith(parting[0]), base + text.startswith(parting[1])
            example = example if text.startswith(parting[0]) else (reply.text.strip(), answers.tuned)
    if not asked:
        return NotChecked("the endpoint's identity (the probes cannot tell the tuned model from its base)")
    return [Likeness("endpoint", asked, tuned, base, *example, (tuned - base) / asked)]

"""The requests of the smoke test."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunegate.artifact.checkpoint import Checkpoint
from tunegate.config.pipeline import Smoke, SmokeCase
from tunegate.data.encode import EncodedRow
from tunegate.data.rows import Message

FALLBACK_CASE = SmokeCase(prompt="Say hello in one short sentence.")
LEAST_NEW_TOKENS = 256


@dataclass(frozen=True)
class Probe:
    messages: Sequence[Message]
    case: SmokeCase | None = None

    @property
    def prompt(self) -> str:
        return self.messages[-1]["content"]


@dataclass(frozen=True)
class SmokePlan:
    probes: Sequence[Probe]
    max_new_tokens: int
    chat: bool
    taught_to_stop: bool
    """False for a plain language model that was not tuned: it only continues text."""


def plan_smoke(smoke: Smoke, model: Checkpoint, samples: Sequence[EncodedRow], longest_answer_tokens: int) -> SmokePlan:
    """The configured cases, or else held-out prompts, or else a greeting."""
    probes = [_probe(case) for case in smoke.cases] or [Probe(row.row.messages[:-1]) for row in samples]
    if smoke.max_new_tokens == "auto":
        # Room for twice the longest answer that was trained, within the model's context.
        limit = max(LEAST_NEW_TOKENS, 2 * longest_answer_tokens)
        if model.layout and model.layout.positions:
            limit = min(limit, max(model.layout.positions // 2, longest_answer_tokens + 1))
    else:
        limit = smoke.max_new_tokens
    chat = bool(model.chat_template)
    return SmokePlan(probes or [_probe(FALLBACK_CASE)], limit, chat, taught_to_stop=chat or bool(samples))


def _probe(case: SmokeCase) -> Probe:
    system: list[Message] = [{"role": "system", "content": case.system}] if case.system else []
    return Probe([*system, {"role": "user", "content": case.prompt}], case)

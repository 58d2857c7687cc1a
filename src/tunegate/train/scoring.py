"""Computes a model's greedy answers and log-probabilities. For a sharded model, all ranks must call these together."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist


def _device(model: Any) -> Any:
    return model.get_input_embeddings().weight.device


def new_token_limit(model: Any, prompt: Sequence[int], max_tokens: int) -> int:
    """Return how many tokens, up to `max_tokens`, fit after the prompt in the model's context."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return max(0, min(max_tokens, positions - len(prompt))) if positions else max_tokens


@torch.no_grad()
def greedy(model: Any, prompt: list[int], stops: Collection[int], max_tokens: int) -> list[int]:
    """Generate an answer greedily.

    This does not use `generate`, which would bypass FSDP's hooks on a PEFT model and apply the model's sampling
    settings.
    """
    answer: list[int] = []
    cache = None
    while len(answer) < new_token_limit(model, prompt, max_tokens) and not (answer and answer[-1] in stops):
        unread = prompt + answer if cache is None else answer[-1:]
        output = model(input_ids=torch.tensor([unread], device=_device(model)), past_key_values=cache, use_cache=True)
        cache = output.get("past_key_values")
        token = output.logits[0, -1].argmax().cpu()
        if dist.is_initialized():
            dist.broadcast(token, 0)  # A rank that stopped alone would leave the others waiting.
        answer.append(int(token))
    return answer


@torch.no_grad()
def score(model: Any, prompt: list[int], answer: list[int]) -> tuple[list[float], list[float]]:
    """Return each answer token's log-probability, and its margin over the most likely other token."""
    if not answer:
        return [], []
    ids = torch.tensor([prompt + answer[:-1]], device=_device(model))
    scores = model(input_ids=ids, use_cache=False).logits[0, -len(answer) :].float().log_softmax(-1)
    chosen = torch.tensor(answer, device=scores.device)[:, None]
    own = scores.gather(1, chosen)[:, 0]
    best_other = scores.scatter(1, chosen, -torch.inf).amax(1)
    return own.tolist(), (own - best_other).tolist()

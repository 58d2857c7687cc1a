"""A model's greedy answers and log-probabilities. The trainer's ranks call these together, on a sharded model too."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist


def _device(model: Any) -> Any:
    return model.get_input_embeddings().weight.device


def room_for(model: Any, prompt: Sequence[int], most_tokens: int) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return max(0, min(most_tokens, positions - len(prompt))) if positions else most_tokens


@torch.no_grad()
def greedy(model: Any, prompt: list[int], stops: Collection[int], most_tokens: int) -> list[int]:
    """`generate` would bypass FSDP's hooks on an adapter's model, and apply the model's sampling settings."""
    answer: list[int] = []
    cache = None
    while len(answer) < room_for(model, prompt, most_tokens) and not (answer and answer[-1] in stops):
        unread = prompt + answer if cache is None else answer[-1:]
        output = model(input_ids=torch.tensor([unread], device=_device(model)), past_key_values=cache, use_cache=True)
        cache, token = output.get("past_key_values"), output.logits[0, -1].argmax().cpu()
        if dist.is_initialized():
            dist.broadcast(token, 0)  # a rank that stopped alone would leave the others waiting
        answer.append(int(token))
    return answer


@torch.no_grad()
def score(model: Any, prompt: list[int], answer: list[int]) -> tuple[list[float], list[float]]:
    """Each token's log-probability, and its lead over the likeliest other token."""
    if not answer:
        return [], []
    ids = torch.tensor([prompt + answer[:-1]], device=_device(model))
    scores = model(input_ids=ids, use_cache=False).logits[0, -len(answer) :].float().log_softmax(-1)
    chosen = torch.tensor(answer, device=scores.device)[:, None]
    own, best_other = scores.gather(1, chosen)[:, 0], scores.scatter(1, chosen, -torch.inf).amax(1)
    return own.tolist(), (own - best_other).tolist()

"""Records the model's answers before and after training. They later show that the tuned model is the one served."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pydantic import Field
from torch.distributed.fsdp import FSDPModule

from tunegate.train.job import PROBE_TOKENS, Answer, TrainedProbe, TrainJob, WorkerMessage
from tunegate.train.scoring import greedy, score


class BaseAnswers(WorkerMessage):
    """The base model's answers. They are saved with the checkpoints, because a resumed run no longer has that model."""

    prompts: list[list[int]]
    answers: list[Answer] = Field(default_factory=list)


def base_answers_file(job: TrainJob) -> Path:
    return job.checkpoints / "base-answers.json"


@contextmanager
def _eval_mode(model: Any) -> Iterator[None]:
    model.eval()
    yield
    model.train()
    for module in model.modules():
        if isinstance(module, FSDPModule):  # Without a backward pass, some modules stay gathered.
            module.reshard()


def _answer(model: Any, prompt: list[int], job: TrainJob) -> Answer:
    tokens = greedy(model, prompt, job.stop_tokens, PROBE_TOKENS)
    return Answer(tokens=tokens, log_probabilities=score(model, prompt, tokens)[0])


def probe_base(model: Any, job: TrainJob) -> BaseAnswers:
    """Record the base model's answers. Call it before the first step, while a new adapter still has no effect."""
    if job.earlier_adapter:
        # FSDP notes in its first pass which parameters are trained, and none is while the adapter is off.
        with _eval_mode(model):
            score(model, [0], [0])
    with model.disable_adapter() if job.earlier_adapter else nullcontext(), _eval_mode(model):
        return BaseAnswers(prompts=job.probes, answers=[_answer(model, prompt, job) for prompt in job.probes])


def probe_tuned(model: Any, job: TrainJob, before: BaseAnswers) -> list[TrainedProbe]:
    with _eval_mode(model):
        return [
            TrainedProbe(
                prompt=prompt,
                base=base,
                tuned=_answer(model, prompt, job),
                tuned_on_base=score(model, prompt, base.tokens)[0],
            )
            for prompt, base in zip(before.prompts, before.answers, strict=True)
        ]

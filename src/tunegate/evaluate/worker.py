"""The evaluation process: `python -m tunegate.evaluate.worker FOLDER`."""

import gc
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tunegate import workers
from tunegate.data.encode import IGNORED, Example
from tunegate.data.prepare import load_tokenizer, read_examples
from tunegate.evaluate.job import EvaluateJob, Evaluation


def answer_tokens(examples: Sequence[Example]) -> int:
    return sum(label != IGNORED for example in examples for label in example.labels[1:])


def held_out_loss(model: Any, examples: Sequence[Example]) -> float:
    """Mean cross-entropy for each answer token."""
    total = 0.0
    for example in examples:
        logits = model(torch.tensor([example.input_ids], device=model.device)).logits[0, :-1].float()
        labels = torch.tensor(example.labels[1:], device=logits.device, dtype=torch.long)
        total += float(torch.nn.functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum"))
    tokens = answer_tokens(examples)
    return total / tokens if tokens else math.nan


def greedy_answer(model: Any, tokenizer: Any, prompt: list[int], most_tokens: int) -> str:
    room = getattr(model.config, "max_position_embeddings", math.inf) - len(prompt)
    if room < 1:
        return ""
    ids = torch.tensor([prompt], device=model.device)
    limit = min(most_tokens, room)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=limit)
    answer = output[0, len(prompt) :]
    return str(tokenizer.decode(answer, skip_special_tokens=True)).strip() + (" ..." if len(answer) == limit else "")


@torch.inference_mode()
def measure(folder: Path, job: EvaluateJob, examples: Sequence[Example]) -> tuple[float, list[str]]:
    # Most CPUs only emulate bfloat16.
    placement = {"device_map": "auto", "dtype": "auto"} if torch.cuda.is_available() else {"dtype": torch.float32}
    model = AutoModelForCausalLM.from_pretrained(folder, use_safetensors=True, trust_remote_code=False, **placement)
    tokenizer = load_tokenizer(folder, str(folder))
    answers = [greedy_answer(model, tokenizer, prompt, job.sample_tokens) for prompt in job.sample_prompts]
    return held_out_loss(model, examples), answers


def compare(job: EvaluateJob, _folder: Path) -> Evaluation:
    examples = read_examples(job.held_out_examples)
    base_loss, base_answers = measure(job.base, job, examples)
    gc.collect()
    torch.cuda.empty_cache()
    tuned_loss, tuned_answers = measure(job.tuned, job, examples)
    return Evaluation(
        rows=len(examples),
        tokens=answer_tokens(examples),
        base_loss=base_loss,
        tuned_loss=tuned_loss,
        base_answers=base_answers,
        tuned_answers=tuned_answers,
    )


if __name__ == "__main__":
    workers.work(EvaluateJob, compare)

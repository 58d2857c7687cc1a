"""The process in which `compare` has a base and its adapters answer the same rows."""

from pathlib import Path

import torch

from tunegate.core.system import workers
from tunegate.stages.evaluate.job import Answers, EvaluateJob
from tunegate.stages.evaluate.worker import load_weights, results_on_base


@torch.inference_mode()
def answer(job: EvaluateJob, _folder: Path) -> Answers:
    base = load_weights(job.base)
    found = {name: results_on_base(base, model, job, "tuned") for name, model in job.on_base.items()}
    return Answers(results={name: results for name, results in found.items() if results is not None})


def main() -> None:
    workers.work(EvaluateJob, answer)

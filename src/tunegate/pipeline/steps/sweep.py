"""Trains the trials of `train.sweep` round by round, and chooses one on the validation rows."""

import errno
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tunegate.backends.compute import JobStopped, TrainingRequest
from tunegate.core.errors import StageFailed
from tunegate.core.progress import note
from tunegate.core.reuse import Key, digest_of
from tunegate.pipeline.context import RunContext
from tunegate.pipeline.trackers import as_trial
from tunegate.stages.train.halving import rounds_of
from tunegate.stages.train.job import TrainResult
from tunegate.store.runs import Trial

TrainTrial = Callable[[RunContext, TrainingRequest, str], TrainResult]


def train_trial(run: RunContext, request: TrainingRequest, label: str) -> TrainResult:
    """Train one trial through one round. The flow makes this a task."""
    note(label)
    return run.backends.trainer.fit(run.stored, request)


def _is_own_failure(run: RunContext, trial: Trial, error: StageFailed) -> bool:
    """Say whether a trial failed by itself. If the account or the disk did, ranking it last could lose the best one."""
    rules = {finding.rule for finding in error.report.errors}
    if "run.start-from" in rules:  # A trial that failed has left no result to start from.
        earlier = (old for stored in run.backends.store.runs(mentioning=[trial.key]) for old in stored.record.trials)
        return any(old.key == trial.key and old.failure for old in earlier)
    is_outside = (
        isinstance(error, JobStopped) or "diagnose.capacity" in rules or os.strerror(errno.ENOSPC) in str(error)
    )
    return bool(rules & {"train.failed", "train.no-output"}) and not is_outside


@dataclass
class _Entrant:
    number: int
    trial: Trial
    whole: TrainingRequest
    """The request of an ordinary training with the trial's options."""
    last: TrainingRequest | None = None
    result: TrainResult | None = None
    error: StageFailed | None = None

    @property
    def is_finished(self) -> bool:
        return bool(self.result and not self.result.is_paused)

    @property
    def standing(self) -> tuple[float, float]:
        """Sort first by how far it got, as scores from different rounds do not compare."""
        if self.error or not self.result or self.result.score is None:
            return math.inf, math.inf
        return -self.trial.share, self.result.score * (-1 if self.result.greater_is_better else 1)

    def key(self, share: float) -> Key:
        return self.whole.key if share == 1 else Key(digest_of(self.whole.key.current, share))

    def request(self, run: RunContext, share: float, beside: Sequence[str]) -> TrainingRequest:
        job = as_trial(self.whole.job, run.record, f"trial-{self.number}-to-{100 * share:.0f}")
        job = job.model_copy(update={"pause_at": share if share < 1 else None})
        key = self.key(share)
        return replace(
            self.whole, key=key, job=job, slot=f"trials/{self.whole.key.current}-{100 * share:.0f}", beside=beside
        )

    def train(self, run: RunContext, request: TrainingRequest, share: float, train: TrainTrial) -> None:
        try:
            self.result = result = train(run, request, f"trial {self.number} ({self.trial.label}) to {share:.0%}")
            if result.score is None or not all(math.isfinite(logged.loss) for logged in result.losses):
                remedy = "Try lower learning rates."
                raise StageFailed.of("train.failed", self.trial.label, "Its loss is not finite.", remedy)
        except StageFailed as error:
            if not _is_own_failure(run, self.trial, error):
                raise
            self.error = error
            self.trial.score = None
            self.trial.failure = error.report.errors[0].message
            note(f"trial {self.number} failed: {self.trial.failure}")
            return
        self.last = request
        self.trial.score = result.score
        self.trial.steps = result.losses[-1].step
        note(f"trial {self.number} scores {result.score:.4g} after {self.trial.steps:,} steps")


def _train_round(
    run: RunContext, entrants: Sequence[_Entrant], share: float, beside: Sequence[str], train: TrainTrial
) -> None:
    waiting = [(each, each.request(run, share, beside)) for each in entrants if not each.is_finished]
    started = 0
    for position, (entrant, request) in enumerate(waiting):
        started = max(started, position)
        while started < len(waiting) and run.backends.trainer.start_early(run.stored, waiting[started][1]):
            started += 1
        entrant.train(run, request, share, train)
    for entrant in entrants:
        entrant.trial.share = entrant.trial.share if entrant.error else share


def choose_trial(run: RunContext, requests: Sequence[TrainingRequest], train: TrainTrial) -> TrainingRequest:
    """Return the request by which the best trial's result is found. `requests` has one for each of the record's."""
    pairs = zip(run.record.trials, requests, strict=True)
    entrants = [_Entrant(number, *pair) for number, pair in enumerate(pairs, start=1)]
    rounds = rounds_of(len(entrants))
    beside = [each.key(share).current for each in entrants for share, _ in rounds]
    compute = run.backends.trainer
    with compute.side_by_side():
        for share, count in rounds:
            # A checkpoint of full training is many times the model. If training is to be repeated, none is wanted.
            is_repeated = share == rounds[0].share and requests[0].reuse == "never"
            for entrant in entrants[0 if is_repeated else count :]:
                compute.drop_checkpoints(entrant.whole)
            chosen = entrants[:count]
            while chosen:
                _train_round(run, [each for each in chosen if not each.error], share, beside, train)
                # If they all failed, the best of those that were dropped gets its turn.
                spare = [each for each in entrants if not each.error][:1]
                chosen = spare if all(each.error for each in chosen) else []
            entrants.sort(key=lambda each: each.standing)
            run.record.trials = [each.trial for each in entrants]
            run.save()
    best = entrants[0]
    if best.error:
        raise best.error
    for entrant in entrants:
        compute.drop_checkpoints(entrant.whole)
    assert best.last is not None
    best.trial.chosen = True
    note(f"trial {best.number} ({best.trial.label}) did best on the validation rows")
    run.record.training_key = best.whole.key.current
    run.record.earlier_training_keys = []
    return replace(best.last, slot="train", reuse="must" if best.last.reuse == "never" else best.last.reuse)

"""Estimates how often a model's drafts are accepted, for each sequence and for the whole engine."""

from dataclasses import dataclass

from ..scheduler.sequence import Sequence

FIRST_GUESS, FIRST_GUESS_TRIALS = 0.7, 2
ENGINE_TRIALS = 24  # what the engine's rate is worth, beside a sequence's own trials
ENGINE_HALF_LIFE, SEQUENCE_HALF_LIFE = 300, 30  # in steps
FEW_TRIALS, ENOUGH_TRIALS = 1, 24


@dataclass
class _Trials:
    """Old trials fade, so that a drafter which was given up on is tried again."""

    half_life: int
    hits: float = 0.0
    count: float = 0.0
    step: int = 0

    def at(self, step: int) -> "_Trials":
        kept = 0.5 ** ((step - self.step) / self.half_life)
        self.hits, self.count, self.step = self.hits * kept, self.count * kept, step
        return self

    def rate(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.count + weight)


class Acceptance:
    """A trial is a draft that was reached. Those after a rejected one say nothing."""

    def __init__(self) -> None:
        self.step = 0
        self._engine = _Trials(ENGINE_HALF_LIFE)
        self._sequences: dict[Sequence, _Trials] = {}
        self._learning = True

    @property
    def needs_trials(self) -> bool:
        """It is true at first, and again after some thousand steps with no drafts."""
        enough = ENOUGH_TRIALS if self._learning else FEW_TRIALS
        self._learning = self._engine.at(self.step).count < enough
        return self._learning

    def chances(self, sequence: Sequence, count: int) -> list[float]:
        rate = self._engine.at(self.step).rate(FIRST_GUESS, FIRST_GUESS_TRIALS)
        if own := self._sequences.get(sequence):
            rate = own.at(self.step).rate(rate, ENGINE_TRIALS)
        return [rate ** (1 + depth) for depth in range(count)]

    def record(self, sequence: Sequence, accepted: int, missed: bool) -> None:
        own = self._sequences.setdefault(sequence, _Trials(SEQUENCE_HALF_LIFE))
        for trials in own, self._engine:
            trials.at(self.step).hits += accepted
            trials.count += accepted + missed

    def forget(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence, None)

"""The drafter that runs on the host: n-gram lookup, and text that a grammar forces."""

from itertools import accumulate
from operator import mul

from ..runner.model_runner import ModelRunner
from ..scheduler.scheduler import Chunk
from ..scheduler.sequence import Sequence
from .drafter import Drafter, Offer
from .guesser import Guesser


class HostDrafter(Drafter):
    """The host has not seen the tokens in flight, so it guesses those too, and then the drafts."""

    def __init__(self, runner: ModelRunner, guesser: Guesser) -> None:
        self._runner, self._guesser = runner, guesser
        self._offered: dict[Sequence, list[int]] = {}

    def offer(self, sequence: Sequence, most: int) -> Offer | None:
        tokens, chances = self._guesser.guess(sequence, sequence.in_flight + most)
        if len(tokens) <= sequence.in_flight:
            return None
        self._offered[sequence] = tokens
        return Offer([*accumulate(chances, mul)][sequence.in_flight :])

    def draft(self, chunks: list[Chunk]) -> None:
        if chunks:
            self._runner.guess([(each.sequence, self._offered[each.sequence]) for each in chunks])
        self._offered.clear()

    def release(self, sequence: Sequence) -> None:
        if sequence.finished:
            self._guesser.forget(sequence)

"""The drafter that runs on the host: n-gram lookup, and text that a grammar forces."""

import logging
import math
import time
from concurrent.futures import Future, wait
from functools import partial
from itertools import accumulate
from operator import mul

from ...sampling.grammar.threads import DaemonThreadPool
from ..runner.model_runner import ModelRunner
from ..scheduler.chunks import Chunk
from ..scheduler.sequence import Sequence
from .drafter import Drafter, Offer
from .guesser import Guess, Guesser

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 0.01  # for one guess under a grammar
SAVED_STEPS = 8  # so many steps' unused allowance is kept, for a guess that costs more than usual


class HostDrafter(Drafter):
    """The host has not seen the tokens in flight, so it guesses those too, and then the drafts.

    Guessing takes `allowance` seconds of a step on average, and the rows beyond that get no guess.
    Nothing bounds one call to xgrammar, so a guess under a grammar is made on another thread. While
    that thread is stuck, no grammar has guesses, and no request waits for it.
    """

    def __init__(self, runner: ModelRunner, guesser: Guesser, allowance: float = math.inf) -> None:
        self._runner, self._guesser = runner, guesser
        self._allowance = self._credit = allowance
        self._offered: dict[Sequence, list[int]] = {}
        self._thread = DaemonThreadPool(1, "tokenloom-guess")
        self._stuck: tuple[Sequence, Future[Guess]] | None = None
        self._has_failed = False

    def offer(self, sequence: Sequence, most: int) -> Offer | None:
        if self._credit <= 0:
            return None
        started = time.perf_counter()
        tokens, chances = self._guess(sequence, sequence.in_flight + most)
        self._credit -= time.perf_counter() - started
        if len(tokens) <= sequence.in_flight:
            return None
        self._offered[sequence] = tokens
        return Offer([*accumulate(chances, mul)][sequence.in_flight :])

    def draft(self, chunks: list[Chunk]) -> None:
        if chunks:
            self._runner.guess([(each.sequence, self._offered[each.sequence]) for each in chunks])
        self._offered.clear()
        self._credit = min(self._credit + self._allowance, SAVED_STEPS * self._allowance)
        if self._stuck and self._stuck[1].done():
            sequence, self._stuck = self._stuck[0], None
            self.release(sequence)  # if it ended meanwhile, the guess may have outlived it

    def release(self, sequence: Sequence) -> None:
        if sequence.finished:
            self._guesser.forget(sequence)

    def close(self) -> None:
        self._thread.close()

    def _guess(self, sequence: Sequence, count: int) -> Guess:
        if sequence.request.grammar is None:
            return self._guess_safely(sequence, count)
        if self._stuck is None:
            job = self._thread.submit(partial(self._guess_safely, sequence, count))
            if wait([job], PATIENCE_SECONDS).done:
                return job.result()
            self._stuck = sequence, job
        return Guess([], [])

    def _guess_safely(self, sequence: Sequence, count: int) -> Guess:
        try:
            return self._guesser.guess(sequence, count)
        except Exception:  # a reply needs no guess, so nobody's may fail for one
            if not self._has_failed:
                logger.warning(
                    "A guess at drafts failed; later failures are not logged", exc_info=True
                )
            self._has_failed = True
            return Guess([], [])

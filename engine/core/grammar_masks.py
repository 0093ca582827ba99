"""Fills grammar masks on other threads while the device runs, so a slow one delays only itself."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial

from ...sampling.grammar.matcher import GrammarMatcher
from ...sampling.grammar.threads import DaemonThreadPool

SLOW_SECONDS = 0.002
POLL_SECONDS = 0.001
LOOKAHEAD_PATIENCE = 0.002  # for so long, masks for drafts are worth an idle device


class GrammarMaskFiller:
    """Handing work to a thread costs more than most masks do, so the quick ones go as one job."""

    def __init__(self, slots: int) -> None:
        self._pool = DaemonThreadPool(2 * slots, "tokenloom-mask")

    def look_ahead(
        self, drafts: Mapping[GrammarMatcher, list[int]], device_is_idle: Callable[[], bool]
    ) -> None:
        """Adds masks for drafts, while there is time, to matchers that have their own already."""
        deadline = time.monotonic() + LOOKAHEAD_PATIENCE

        def must_hurry(grace: float = 0) -> bool:
            return time.monotonic() > deadline + grace and device_is_idle()

        for matcher, tokens in drafts.items():
            matcher.expect(tokens, must_hurry)
        # A mask that was begun in time may finish, or its row would lose the step.
        self.fill(list(drafts), partial(must_hurry, grace=2 * SLOW_SECONDS))

    def fill(self, matchers: Sequence[GrammarMatcher], device_is_idle: Callable[[], bool]) -> None:
        """Returns when every matcher has its mask, or the device is idle and the rest are slow."""
        needed = [matcher for matcher in matchers if matcher.wants_fill]
        for matcher in needed:
            matcher.wants_fill = False
        quick = deque(matcher for matcher in needed if matcher.fill_seconds < SLOW_SECONDS)
        jobs = {
            self._pool.submit(matcher.fill)
            for matcher in needed
            if matcher.fill_seconds >= SLOW_SECONDS
        }
        if quick:
            jobs.add(self._pool.submit(partial(self._drain, quick)))
        left, since = len(quick), time.monotonic()
        while jobs := wait(jobs, POLL_SECONDS).not_done:
            if len(quick) < left:
                left, since = len(quick), time.monotonic()
            elif time.monotonic() - since > SLOW_SECONDS:
                if not quick and device_is_idle():
                    return
                if quick:  # one of them has turned slow, and the rest must not wait behind it
                    jobs.add(self._pool.submit(partial(self._drain, quick)))
                    since = time.monotonic()

    def close(self) -> None:
        self._pool.close()

    def _drain(self, matchers: deque[GrammarMatcher]) -> None:
        while True:
            try:
                matcher = matchers.popleft()
            except IndexError:
                return
            matcher.fill()

"""Fills grammar masks on other threads while the device runs, so a slow one delays only itself."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from ..sampling.grammar.guide import Guide

SLOW_SECONDS = 0.002
POLL_SECONDS = 0.001


class MaskFiller:
    """A hand-over to a thread costs more than most masks do, so the quick ones go as one batch."""

    def __init__(self, slots: int) -> None:
        self._pool = ThreadPoolExecutor(2 * slots, "tokenloom-mask")
        self._taken: set[Guide] = set()  # queued or being filled

    def fill(self, guides: Sequence[Guide], device_is_idle: Callable[[], bool]) -> None:
        """Return when every guide has its mask, or once the device waits only for slow ones."""
        needed = [guide for guide in guides if guide not in self._taken and guide.mask is None]
        self._taken.update(needed)
        quick = deque(guide for guide in needed if guide.fill_seconds < SLOW_SECONDS)
        jobs = {
            self._pool.submit(self._drain, deque([guide]))
            for guide in needed
            if guide.fill_seconds >= SLOW_SECONDS
        }
        if quick:
            jobs.add(self._pool.submit(self._drain, quick))
        left, since = len(quick), time.monotonic()
        while jobs := wait(jobs, POLL_SECONDS).not_done:
            if len(quick) < left:
                left, since = len(quick), time.monotonic()
            elif time.monotonic() - since > SLOW_SECONDS:
                if not quick and device_is_idle():
                    return
                if quick:  # one of them has turned slow, and the rest must not wait behind it
                    jobs.add(self._pool.submit(self._drain, quick))
                    since = time.monotonic()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _drain(self, guides: deque[Guide]) -> None:
        while True:
            try:
                guide = guides.popleft()
            except IndexError:
                return
            guide.fill()
            self._taken.discard(guide)

"""Keeps long work off the event loop, on threads where it delays only work of its own size."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from .limits import LARGE_BODY_BYTES

T = TypeVar("T")


def on_thread(threads: ThreadPoolExecutor | None, work: Callable[[], T]) -> Awaitable[T]:
    context = copy_context()  # it holds the log's request id
    return asyncio.get_running_loop().run_in_executor(threads, lambda: context.run(work))


class Lanes:
    """They have few threads, since each makes the event loop wait longer for the interpreter."""

    def __init__(self, name: str, small: int, medium: int) -> None:
        self.small, self._medium = small, medium
        self._threads = [ThreadPoolExecutor(count, f"tokenloom-{name}") for count in (2, 1)]

    def threads_for(self, size: int) -> ThreadPoolExecutor | None:
        return None if size <= self.small else self._threads[size > self._medium]

    async def run(self, work: Callable[[], T], size: int) -> T:
        """Small work is done at once."""
        return await on_thread(threads, work) if (threads := self.threads_for(size)) else work()


BODIES = Lanes("body", LARGE_BODY_BYTES, 2**20)  # by bytes
REPLIES = Lanes("reply", 4096, 2**17)  # by tokens and logprobs

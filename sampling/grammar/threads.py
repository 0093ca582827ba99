"""A pool of daemon threads, and chained futures.

The standard executor refuses work once the main thread has ended, and is joined at exit. An engine
must go on serving other threads, and must not wait for a grammar when the process ends.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThreadPool:
    def __init__(self, max_workers: int, name: str) -> None:
        self._max_workers, self._name = max_workers, name
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._started = self._unfinished = 0

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._jobs.put((future, job))
            self._unfinished += 1
            if self._started < min(self._unfinished, self._max_workers):
                self._started += 1
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
        return future

    def close(self) -> None:
        """The threads end once the jobs already submitted are done."""
        with self._lock:
            for _ in range(self._started):
                self._jobs.put(None)
            self._started = 0

    def _work(self) -> None:
        while item := self._jobs.get():
            try:
                item[0].set_result(item[1]())
            except Exception as error:
                item[0].set_exception(error)
            del item
            with self._lock:
                self._unfinished -= 1


def then(first: Future[Any], finish: Callable[[Future[Any]], T]) -> Future[T]:
    """A future for `finish(first)`, once `first` is done. Cancelling it leaves `first` alone."""
    second: Future[T] = Future()

    def resolve(_: object) -> None:
        if second.set_running_or_notify_cancel():
            try:
                second.set_result(finish(first))
            except Exception as error:
                second.set_exception(error)

    first.add_done_callback(resolve)
    return second

"""The engine's one thread. Everyone else talks to it through a queue."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from ..errors import EngineStoppedError
from ..scheduler.sequence import Event, Request, Sink
from .step import EngineCore

logger = logging.getLogger(__name__)


class EngineLoop:
    """Every submitted choice gets exactly one event with a finish reason, unless it is cancelled.

    The list of who is waiting is kept here and not in the stepper, so that any thread can answer
    them all, even while the engine's is stuck in the device.
    """

    def __init__(self, core: EngineCore, step_timeout: int) -> None:
        self.core: EngineCore | None = core  # dropped on stopping, with the device's memory
        self.failure: str | None = None  # why it stopped, if nobody asked it to
        self._inbox: SimpleQueue[Callable[[EngineCore], None]] = SimpleQueue()
        self._lock = threading.RLock()
        self._open: dict[Request, tuple[Sink, set[int]]] = {}  # with the unfinished choices
        self.open_choices = 0
        self._stop_reason: str | None = None
        self._seconds_in_step: int | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tokenloom-engine", daemon=True)
        self._thread.start()
        self._watchdog = threading.Thread(target=self._watch, args=[step_timeout], daemon=True)
        self._watchdog.start()

    @property
    def alive(self) -> bool:
        return self._stop_reason is None

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        def add_all(core: EngineCore) -> None:
            for request in requests:
                core.add(request)

        with self._lock:
            if self._stop_reason is not None:
                raise EngineStoppedError(self._stop_reason)
            self._open |= {request: (sink, set(range(request.params.n))) for request in requests}
            self.open_choices += sum(request.params.n for request in requests)
            self._inbox.put(add_all)

    def cancel(self, requests: Sequence[Request]) -> None:
        def cancel_all(core: EngineCore) -> None:
            for request in requests:
                core.cancel(request)

        with self._lock:
            for request in requests:
                self.open_choices -= len(self._open.pop(request, (None, ()))[1])
            self._inbox.put(cancel_all)

    def close(self) -> None:
        self.stop("the engine is closed")
        if threading.current_thread() not in (self._thread, self._watchdog):
            self._watchdog.join()  # it ends with the engine's thread, or on a failure
            if not self.failure:  # a failed one may never end
                self._thread.join()

    def stop(self, reason: str) -> None:
        """Fail all requests, now and later, with `reason`. It does not wait."""
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            error = EngineStoppedError(self._stop_reason)
            self._deliver(
                [
                    Event(request, choice, finish_reason="error", error=error)
                    for request, (_, choices) in self._open.items()
                    for choice in sorted(choices)
                ]
            )
            self._inbox.put(lambda core: None)  # wakes an idle loop

    def fail(self, reason: str) -> None:
        logger.error("The engine has stopped: %s", reason)
        self.failure = self.failure or reason
        self.stop(reason)

    def _deliver(self, events: list[Event]) -> None:
        by_sink: defaultdict[Sink, list[Event]] = defaultdict(list)
        with self._lock:
            for event in events:
                if (waiting := self._open.get(event.request)) is None:
                    continue
                by_sink[waiting[0]].append(event)
                if event.finish_reason:
                    waiting[1].remove(event.choice)
                    self.open_choices -= 1
                    if not waiting[1]:
                        del self._open[event.request]
            for sink, own in by_sink.items():
                sink(own)

    def _run(self) -> None:
        core = self.core
        assert core is not None
        try:
            while self.alive:
                if not core.busy:
                    self._seconds_in_step = None
                    self._inbox.get()(core)
                self._seconds_in_step = 0
                for _ in range(self._inbox.qsize()):
                    self._inbox.get()(core)
                core.step(self._deliver)
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            logger.exception("The engine's step failed")
            self.fail(f"the engine's step failed ({type(error).__name__})")
        finally:
            core.close()
            self.core = None
            self._ended.set()

    def _watch(self, timeout: int) -> None:
        # Ticks are counted, not read off a clock, so a suspended process does not look stalled.
        while not self._ended.wait(1) and not self.failure:
            if (seconds := self._seconds_in_step) is not None:
                self._seconds_in_step = seconds + 1
                if seconds >= timeout:
                    self.fail(f"a step has taken over {timeout} s (--step-timeout)")

"""The engine's one thread. Everyone else talks to it through a queue."""

import logging
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from .errors import EngineStoppedError
from .request import Request, Sink
from .stepper import Stepper

logger = logging.getLogger(__name__)


class EngineLoop:
    """Every submitted choice gets an event with a finish reason, unless it is cancelled."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper: Stepper | None = stepper  # dropped on stopping, with the device's memory
        self._inbox: SimpleQueue[Callable[[Stepper], None]] = SimpleQueue()
        self._lock = threading.Lock()  # so that nothing is queued after the last drain
        self._stop_reason: str | None = None
        self._thread = threading.Thread(target=self._run, name="tokenloom-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._stop_reason is None

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        def add_all(stepper: Stepper) -> None:
            for request in requests:
                stepper.add(request, sink)

        with self._lock:
            if self._stop_reason is not None:
                raise EngineStoppedError(self._stop_reason)
            self._inbox.put(add_all)

    def cancel(self, requests: Sequence[Request]) -> None:
        def cancel_all(stepper: Stepper) -> None:
            for request in requests:
                stepper.cancel(request)

        self._inbox.put(cancel_all)

    def close(self) -> None:
        self.stop("the engine is closed")
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def stop(self, reason: str) -> None:
        """Fail all requests, now and later, with `reason`. It does not wait."""
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            self._inbox.put(lambda stepper: None)  # wakes an idle loop

    def _run(self) -> None:
        stepper = self.stepper
        assert stepper is not None
        try:
            while self.alive:
                if not stepper.busy:
                    self._inbox.get()(stepper)
                self._drain(stepper)
                stepper.step()
        except Exception as error:
            logger.exception("The engine's step failed")
            self.stop(f"the engine's step failed ({type(error).__name__})")
        try:
            self._drain(stepper)
        finally:
            stepper.fail_all(EngineStoppedError(self._stop_reason))
            self.stepper = None

    def _drain(self, stepper: Stepper) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()(stepper)

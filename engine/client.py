"""The one interface through which the server and the Python API reach an engine."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Protocol

from .messages import Call, EngineInfo, EngineOutput, EngineRequest, RequestId
from .stats import EngineStats

# Receives all of one step's outputs for its requests, on any thread. It must not block.
Sink = Callable[[list[EngineOutput]], None]


class EngineClient(Protocol):
    """Any thread may call these methods, and none of them waits for the engine."""

    def submit(self, requests: Sequence[EngineRequest], sink: Sink) -> None:
        """Starts requests, or raises `EngineStoppedError` or `EngineUnavailableError`.

        Each choice gets exactly one output with an ending, unless its request is aborted. The
        requests of one call are a group, which gets one share of the engine.
        """
        ...

    def abort(self, request_ids: Sequence[RequestId]) -> None:
        """Stops requests, which get no further output. Ids that have finished are ignored."""
        ...

    def call(self, message: Call) -> Future[Any]:
        """Asks for anything but generation. Cancelling abandons work that has not begun."""
        ...

    def info(self) -> EngineInfo: ...

    def stats(self) -> EngineStats:
        """A copy of the engine's counters and health."""
        ...


def settle(answer: Future[Any], result: Any) -> None:
    """Gives an answer its result or error, unless it was cancelled or the engine has stopped."""
    with suppress(InvalidStateError):
        if isinstance(result, Exception):
            answer.set_exception(result)
        else:
            answer.set_result(result)

"""Carries outputs from the engine to an asyncio task."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from .client import EngineClient
from .errors import GenerationError
from .events import Event, RequestState
from .messages import EngineOutput, EngineRequest, RequestId

BATCH_EVENTS = 256

_streams: WeakValueDictionary[RequestId, "EventStream"] = WeakValueDictionary()


@dataclass(frozen=True)
class _EventLoopSink:
    """All the streams of one event loop have equal sinks, so a step wakes that loop only once."""

    event_loop: asyncio.AbstractEventLoop

    def __call__(self, outputs: list[EngineOutput]) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            self.event_loop.call_soon_threadsafe(_dispatch, outputs)


def _dispatch(outputs: list[EngineOutput]) -> None:
    for output in outputs:
        if (stream := _streams.get(output.request_id)) is not None:
            stream.receive(output)


class EventStream:
    """The events of some requests. Entering it submits them, and leaving it aborts the rest."""

    def __init__(self, client: EngineClient, requests: Sequence[EngineRequest]) -> None:
        self._client, self._messages = client, requests
        self.requests = [RequestState(request) for request in requests]
        self._unfinished = {request.id: request for request in self.requests}
        self._unread: list[Event] = []
        self._wake = asyncio.Event()
        self.max_unread = math.inf  # with more unread events, the work stops and the stream fails

    def __enter__(self) -> "EventStream":
        _streams.update(dict.fromkeys(self._unfinished, self))
        self._client.submit(self._messages, _EventLoopSink(asyncio.get_running_loop()))
        return self

    def __exit__(self, *_: object) -> None:
        for request in self.requests:
            _streams.pop(request.id, None)
        if self._unfinished:
            self._client.abort(list(self._unfinished))

    def receive(self, output: EngineOutput) -> None:
        request = self._unfinished[output.request_id]
        self._unread += request.to_events(output)
        if output.request_finished:
            del self._unfinished[request.id]
        if len(self._unread) > self.max_unread:
            self.__exit__()
            self._unfinished.clear()
            error = GenerationError(f"the client fell {self.max_unread:,} tokens behind its stream")
            self._unread = [Event(request, output.choice, finish_reason="error", error=error)]
        self._wake.set()

    async def batches(self) -> AsyncIterator[list[Event]]:
        """Yields the events that arrived since the last batch, until every choice has finished.

        A backlog comes in parts, so that the event loop's other tasks run while it is formatted.
        """
        while self._unread or self._unfinished:
            await self._wake.wait()
            events = self._unread[:BATCH_EVENTS]
            del self._unread[:BATCH_EVENTS]
            if not (backlog := bool(self._unread)):
                self._wake.clear()
            yield events
            if backlog:
                await asyncio.sleep(0)

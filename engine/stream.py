"""Carries outputs from the engine to an asyncio task."""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from functools import lru_cache

from .client import EngineClient, Sink
from .errors import GenerationError
from .events import Event, RequestState
from .messages import EngineOutput, EngineRequest, RequestId

BATCH_EVENTS = 256

_streams: dict[RequestId, "EventStream"] = {}


@lru_cache(16)
def _sink_of(event_loop: asyncio.AbstractEventLoop) -> Sink:
    """All the streams of one event loop share a sink, so a step wakes that loop only once."""

    def sink(outputs: list[EngineOutput]) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            event_loop.call_soon_threadsafe(_dispatch, outputs)

    return sink


def _dispatch(outputs: list[EngineOutput]) -> None:
    for output in outputs:
        if stream := _streams.get(output.request_id):
            stream.receive(output)


class EventStream:
    """The events of some requests. Entering it submits them, and leaving it aborts the rest."""

    def __init__(self, client: EngineClient, requests: Sequence[EngineRequest]) -> None:
        self._client, self._messages = client, requests
        self.requests = [RequestState(request) for request in requests]
        self._unfinished = {request.id: request for request in self.requests}
        self._unread: list[Event] = []
        self._waiter: asyncio.Future[None] | None = None
        self._due = 1  # the unread events that are worth a read
        self.interval = 1  # a batch waits for this many events, unless one starts or ends a choice
        self.max_unread = math.inf  # with more unread events, the work stops and the stream fails

    def __enter__(self) -> "EventStream":
        self._loop = asyncio.get_running_loop()
        self._client.submit(self._messages, _sink_of(self._loop))
        _streams.update(dict.fromkeys(self._unfinished, self))
        return self

    def __exit__(self, *_: object) -> None:
        for request in self.requests:
            _streams.pop(request.id, None)
        if self._unfinished:
            self._client.abort(list(self._unfinished))

    def receive(self, output: EngineOutput) -> None:
        request = self._unfinished[output.request_id]
        self._unread.append(event := request.to_event(output))
        if event.finish_reason or not event.offset:
            self._due = 1
            if not request.unfinished_choices:
                del self._unfinished[request.id]
        if (unread := len(self._unread)) > self.max_unread:
            self.__exit__()
            self._unfinished.clear()
            error = GenerationError(f"the client fell {self.max_unread:,} tokens behind its stream")
            self._unread = [Event(request, event.choice, finish_reason="error", error=error)]
            self._due = 1
        if unread >= self._due and self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def read(self) -> list[Event]:
        """The events that arrived since the last read, or none once every choice has finished.

        A backlog comes in parts, so that the event loop's other tasks run while it is formatted.
        """
        if len(self._unread) >= self._due:
            await asyncio.sleep(0)
        elif self._unfinished:
            self._waiter = self._loop.create_future()
            await self._waiter
        events = self._unread
        if len(events) > BATCH_EVENTS:
            events, self._unread, self._due = events[:BATCH_EVENTS], events[BATCH_EVENTS:], 1
        else:
            self._unread, self._due = [], self.interval
        return events

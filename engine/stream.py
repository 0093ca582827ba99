"""Carries outputs from the engine to an asyncio task."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import attrgetter

from .client import EngineClient, Sink
from .errors import GenerationError
from .events import Event, RequestState
from .messages import EngineOutput, EngineRequest, RequestId

BATCH_EVENTS = 256
# One turn of the event loop is given about this much to format: enough to join each stream's tokens
# into one write. A token counts 1, and so do each `LOGPROB_BYTES` of its logprobs.
WORK_OF_A_STREAM, MOST_WORK, LOGPROB_BYTES = 16, 4096, 32

_streams: dict[RequestId, tuple["EventStream", RequestState]] = {}
_entered: set["EventStream"] = set()
_in_transit: dict[int, tuple[asyncio.AbstractEventLoop, int]] = {}
_packed_logprobs = attrgetter("packed_logprobs")


@lru_cache(16)
def _sink_of(event_loop: asyncio.AbstractEventLoop) -> Sink:
    """All the streams of one event loop share a sink, so a step wakes that loop only once."""

    def sink(outputs: list[EngineOutput]) -> None:
        logprobs = sum(map(len, map(_packed_logprobs, outputs)))
        _in_transit[id(outputs)] = event_loop, len(outputs) + logprobs // LOGPROB_BYTES
        try:
            event_loop.call_soon_threadsafe(_dispatch, outputs)
        except RuntimeError:  # the event loop has closed
            del _in_transit[id(outputs)]

    return sink


def is_backed_up() -> bool:
    """Whether the engines are outrunning an event loop, which must then be let catch up."""
    waiting = sum(work for loop, work in list(_in_transit.values()) if loop.is_running())
    return waiting > min(WORK_OF_A_STREAM * max(len(_entered), 16), MOST_WORK)


def _dispatch(outputs: list[EngineOutput]) -> None:
    _in_transit.pop(id(outputs), None)
    for output in outputs:
        if found := _streams.get(output.request_id):
            found[0].receive(found[1].to_event(output))


class EventStream:
    """The events of some requests. Entering it submits them, and leaving it aborts the rest."""

    __slots__ = (
        *("_unread", "_due", "_waiter", "_unfinished", "interval", "max_unread", "_excused"),
        *("_loop", "_client", "_messages", "requests"),
    )

    def __init__(self, client: EngineClient, requests: Sequence[EngineRequest]) -> None:
        self._client, self._messages = client, requests
        self.requests = [RequestState(request, index) for index, request in enumerate(requests)]
        self._unfinished = len(requests)
        self._unread: list[Event] = []
        self._waiter: asyncio.Future[None] | None = None
        self._due = 1  # the unread events that are worth a read
        self.interval = 1  # a batch waits for this many events, unless one starts or ends a choice
        self.max_unread = math.inf  # with more unread events, the work stops and the stream fails
        self._excused = 0

    def __enter__(self) -> "EventStream":
        self._loop = asyncio.get_running_loop()
        self._client.submit(self._messages, _sink_of(self._loop))
        _entered.add(self)
        _streams.update((request.id, (self, request)) for request in self.requests)
        return self

    def __exit__(self, *_: object) -> None:
        _entered.discard(self)
        for request in self.requests:
            _streams.pop(request.id, None)
        if self._unfinished:
            self._client.abort([each.id for each in self.requests if each.unfinished_choices])

    def receive(self, event: Event) -> None:
        request = event.request
        self._unread.append(event)
        if event.finish_reason or not event.offset:
            self._due = 1
            self._unfinished -= not request.unfinished_choices
        if (unread := len(self._unread)) > self.max_unread + self._excused:
            self.__exit__()
            self._unfinished = 0
            error = GenerationError(f"the client fell {self.max_unread:,} tokens behind its stream")
            self._unread = [Event(request, event.choice, finish_reason="error", error=error)]
            self._due = 1
        if unread >= self._due and self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    @contextmanager
    def excusing(self) -> Iterator[None]:
        """Events that arrive meanwhile wait for the server, and do not count against the reader."""
        limit, before, self.max_unread = self.max_unread, len(self._unread), math.inf
        try:
            yield
        finally:
            self._excused += len(self._unread) - before
            self.max_unread = limit

    async def read(self, most: int = BATCH_EVENTS) -> list[Event]:
        """The events that arrived since the last read, or none once every choice has finished.

        A backlog comes in parts, so that the event loop's other tasks run while it is formatted.
        """
        if len(self._unread) >= self._due:
            await asyncio.sleep(0)
        elif self._unfinished:
            self._waiter = self._loop.create_future()
            await self._waiter
        events = self._unread
        if len(events) > most:
            events, self._unread, self._due = events[:most], events[most:], 1
            self._excused = max(self._excused - most, 0)
        else:
            self._unread, self._due, self._excused = [], self.interval, 0
        return events

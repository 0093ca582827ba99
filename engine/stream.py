"""Carries events from the engine's thread to an asyncio task."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from .core.loop import EngineLoop
from .errors import GenerationError
from .scheduler.sequence import Event, Request

BATCH_EVENTS = 256

_streams: WeakValueDictionary[Request, "EventStream"] = WeakValueDictionary()


@dataclass(frozen=True)
class _Courier:
    """Equal for all the streams of an event loop, so a step wakes it only once."""

    event_loop: asyncio.AbstractEventLoop

    def __call__(self, events: list[Event]) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            self.event_loop.call_soon_threadsafe(_hand_out, events)


def _hand_out(events: list[Event]) -> None:
    for event in events:
        if (stream := _streams.get(event.request)) is not None:
            stream.receive(event)


class EventStream:
    """The events of some requests. Entering it starts them; leaving it cancels what remains."""

    def __init__(self, loop: EngineLoop, requests: Sequence[Request]) -> None:
        self._loop = loop
        self.requests = requests
        self._unfinished = sum(request.params.n for request in requests)
        self._arrived: list[Event] = []
        self._wake = asyncio.Event()
        self.most_unread = math.inf  # events; past that the work stops, and the stream fails

    def __enter__(self) -> "EventStream":
        _streams.update(dict.fromkeys(self.requests, self))
        self._loop.submit(self.requests, _Courier(asyncio.get_running_loop()))
        return self

    def __exit__(self, *_: object) -> None:
        for request in self.requests:
            _streams.pop(request, None)
        if self._unfinished:
            self._loop.cancel(self.requests)

    def receive(self, event: Event) -> None:
        self._arrived.append(event)
        self._unfinished -= event.finish_reason is not None
        if len(self._arrived) > self.most_unread:
            self.__exit__()
            error = GenerationError(
                f"the client fell {self.most_unread:,} tokens behind its stream"
            )
            self._arrived = [Event(event.request, event.choice, finish_reason="error", error=error)]
            self._unfinished = 0
        self._wake.set()

    async def batches(self) -> AsyncIterator[list[Event]]:
        """What has arrived since the last batch, until every choice has finished.

        A backlog comes in parts, so that the event loop's other tasks run while it is formatted.
        """
        while self._arrived or self._unfinished:
            await self._wake.wait()
            events = self._arrived[:BATCH_EVENTS]
            del self._arrived[:BATCH_EVENTS]
            if not (backlog := bool(self._arrived)):
                self._wake.clear()
            yield events
            if backlog:
                await asyncio.sleep(0)

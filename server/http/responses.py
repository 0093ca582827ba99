"""Sends a job's events over HTTP, as one body or as server-sent events."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, Protocol, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ...engine.errors import GenerationError
from ...engine.events import Event
from ...engine.messages import logprob_bytes
from ...engine.stream import BATCH_EVENTS, LOGPROB_BYTES, MOST_WORK, EventStream
from ...sampling.errors import InvalidRequestError
from .encoding import to_json, to_parts
from .errors import ApiError, HungUpError, to_api_error
from .event_log import EventLog
from .limits import MAX_UNREAD_TOKENS, check_reply_size
from .threads import REPLIES

logger = logging.getLogger(__name__)

T = TypeVar("T")

DONE = b"data: [DONE]\n\n"
LOGPROB_FLOOR = -9999.0  # JSON has no infinity
INLINE_SECONDS = 0.1  # after a batch that took longer to format, the next goes to a thread
WRITE_BYTES = 2**20
# The scope's key for the server's own `send`. A body needs none of the layers that wrap it.
SEND_BODY = "tokenloom.send_body"


def data_frame(content: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % to_json(content)


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


class Writer(Protocol):
    """Writes one reply in one protocol's form. It is never given an event with an error."""

    def body(self, log: EventLog) -> Any:
        """The whole reply."""
        ...

    def frames(self, events: list[Event]) -> Iterator[bytes]:
        """A generator, which may be run on another thread."""
        ...

    def closing_frames(self) -> Iterable[bytes]: ...

    def error_frames(self, error: ApiError) -> Iterable[bytes]: ...


class Reply(Response):
    """Submits its requests only when it is sent, and aborts them however that ends."""

    def __init__(
        self, events: EventStream, writer: Writer, *, stream: bool, headers: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._events, self._writer, self._stream = events, writer, stream
        self._extra_headers = headers
        params, tokens = events.requests[0].params, sum(len(r.prompt) for r in events.requests)
        self._entries_of_a_token = 1 + (params.top_logprobs or 0)
        # A read takes more than a turn of the loop brings, so only a slow client falls behind.
        self._batch = 2 * MOST_WORK // (1 + logprob_bytes(params.top_logprobs) // LOGPROB_BYTES)
        self._prompt_entries = (
            0 if params.prompt_logprobs is None else tokens * (1 + params.prompt_logprobs)
        )
        if stream:
            events.max_unread = MAX_UNREAD_TOKENS
        else:
            events.interval = BATCH_EVENTS
            check_reply_size(self._prompt_entries)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._events, suppress(HungUpError):
            sending = self._send_frames if self._stream else self._send_body
            await while_connected(sending(send, scope.get(SEND_BODY, send)), receive)

    async def _start(self, send: Send, headers: Mapping[str, str]) -> None:
        pairs = {**headers, **self._extra_headers}.items()
        raw_headers = [(name.encode(), value.encode()) for name, value in pairs]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})

    async def _send_body(self, send: Send, send_body: Send) -> None:
        log, entries = EventLog(self._events.requests), self._prompt_entries
        while batch := await self._events.read(self._batch):
            if error := next((event.error for event in batch if event.error), None):
                raise error
            check_reply_size(entries := entries + len(batch) * self._entries_of_a_token)
            log.add(batch)
        parts = await REPLIES.run(lambda: to_parts(self._writer.body(log)), entries)
        length = str(sum(map(len, parts)))
        await self._start(send, {"content-length": length, "content-type": "application/json"})
        parts.reverse()
        while parts:
            body = bytearray()
            while parts and len(body) < WRITE_BYTES:
                body += parts.pop()
            await send_body(_part(bytes(body), more=bool(parts)))
            await asyncio.sleep(0)

    async def _send_frames(self, send: Send, send_body: Send) -> None:
        """All the frames that are ready go in one write."""
        kind = {"content-type": "text/event-stream; charset=utf-8"}
        await self._start(send, kind | {"cache-control": "no-cache", "x-accel-buffering": "no"})
        writer, read, tokens, was_slow = self._writer, self._events.read, 0, False
        choices = len(self._events.requests) * self._events.requests[0].params.n
        share = self._entries_of_a_token / choices  # of a token, in the mean choice's entries
        try:
            while batch := await read(self._batch):
                error, ends = None, False
                for index, event in enumerate(batch):
                    if event.finish_reason:
                        ends = True
                        if error := event.error:
                            del batch[index:]
                tokens, frames = tokens + len(batch), partial(_join, writer.frames(batch))
                # A first frame may hold the prompt's logprobs, and a last one all of its choice.
                size = self._prompt_entries + (int(tokens * share) if ends else 0)
                if (size := size + was_slow * 2 * REPLIES.small) > REPLIES.small:
                    with self._events.excusing():
                        body, was_slow = await REPLIES.run(frames, size)
                else:
                    body, was_slow = frames()
                await send_body({"type": "http.response.body", "body": body, "more_body": True})
                if error:
                    raise error
            last = await REPLIES.run(lambda: b"".join(writer.closing_frames()), int(tokens * share))
        except Exception as error:
            if isinstance(error, GenerationError):
                logger.warning("A stream failed: %s", error.summary)
            elif not isinstance(error, InvalidRequestError):
                logger.exception("A stream failed")
            last = b"".join(writer.error_frames(to_api_error(error)))
        await send_body(_part(last, more=False))


def _part(body: bytes, *, more: bool) -> dict[str, Any]:
    return {"type": "http.response.body", "body": body, "more_body": more}


def _join(frames: Iterator[bytes]) -> tuple[bytes, bool]:
    """Also returns whether they were slow to format."""
    started = perf_counter()
    return b"".join(frames), perf_counter() - started > INLINE_SECONDS


async def while_connected(work: Awaitable[T], receive: Receive) -> T:
    """Awaits `work`. If the client hangs up first, it cancels that and raises `HungUpError`."""
    task, hang_up = asyncio.ensure_future(work), asyncio.create_task(_hang_up(receive))
    try:
        done, _ = await asyncio.wait((task, hang_up), return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        hang_up.cancel()
    if task not in done:
        raise HungUpError
    return task.result()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

"""Sends a job's events over HTTP, as one body or as server-sent events."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ...engine.errors import GenerationError
from ...engine.events import Event
from ...engine.stream import EventStream
from ...sampling.errors import InvalidRequestError
from .errors import ApiError, HungUpError, to_api_error
from .limits import MAX_UNREAD_TOKENS

logger = logging.getLogger(__name__)

T = TypeVar("T")

# ASCII only: some clients split a stream at U+2028 and other Unicode line breaks.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
DONE = "data: [DONE]\n\n"
LOGPROB_FLOOR = -9999.0  # JSON has no infinity


def data_frame(content: dict[str, Any]) -> str:
    return f"data: {to_json(content)}\n\n"


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


class Writer(Protocol):
    """Writes one reply in one protocol's form. It is never given an event with an error."""

    def body(self, events: list[Event]) -> Any:
        """The whole reply."""
        ...

    def frames(self, events: list[Event]) -> Iterable[str]: ...

    def closing_frames(self) -> Iterable[str]: ...

    def error_frames(self, error: ApiError) -> Iterable[str]: ...


class Reply(Response):
    """Submits its requests only when it is sent, and aborts them however that ends."""

    def __init__(
        self, events: EventStream, writer: Writer, *, stream: bool, headers: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._events, self._writer, self._stream = events, writer, stream
        self._extra_headers = headers
        if stream:
            events.max_unread = MAX_UNREAD_TOKENS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._events, suppress(HungUpError):
            sending = (
                self._send_frames(send) if self._stream else self._send_body(scope, receive, send)
            )
            await while_connected(sending, receive)

    async def _send_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = []
        while batch := await self._events.read():
            if error := next((event.error for event in batch if event.error), None):
                raise error
            events += batch
        # Thousands of logprobs take a while to format, and other streams must go on meanwhile.
        response = await asyncio.to_thread(
            lambda: json_response(self._writer.body(events), headers=self._extra_headers)
        )
        await response(scope, receive, send)

    async def _send_frames(self, send: Send) -> None:
        async def write(frames: Iterable[str], more: bool = True) -> None:
            body = "".join(frames).encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        headers = {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
            **self._extra_headers,
        }
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        try:
            while batch := await self._events.read():
                good = next((i for i, event in enumerate(batch) if event.error), len(batch))
                await write(self._writer.frames(batch[:good]))
                if good < len(batch) and (error := batch[good].error):
                    raise error
            last = list(self._writer.closing_frames())
        except Exception as error:
            if isinstance(error, GenerationError):
                logger.warning("A stream failed: %s", error.summary)
            elif not isinstance(error, InvalidRequestError):
                logger.exception("A stream failed")
            last = self._writer.error_frames(to_api_error(error))
        await write(last, more=False)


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

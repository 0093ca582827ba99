"""Runs before every route: it gives a request its id, and checks the key, draining and size."""

import asyncio
import hashlib
import hmac
import logging
import re
import uuid
from collections.abc import Callable, Sequence

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..http.errors import ApiError
from ..http.limits import LARGE_BODY_BYTES, check_json_size
from ..http.responses import SEND_BODY
from ..http.threads import BODIES
from ..logs import request_id

logger = logging.getLogger(__name__)

OPEN_PATHS = re.compile(r"/(health|metrics|docs|openapi\.json|playground/[\w.]+)?")
BODY_SILENCE_SECONDS = 60
BODIES_AT_ONCE = 32  # all bodies together may hold this many times --max-body-bytes
SHUTTING_DOWN = "the server is shutting down"
_SAFE_ID = re.compile(r"[A-Za-z0-9_.:=-]{1,128}")


class AdmissionMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        refuse: Callable[[str, ApiError], Response],
        *,
        api_keys: Sequence[str],
        max_body_bytes: int,
    ) -> None:
        """`refuse` gives an error the shape of a path's protocol."""
        self._app, self._refuse, self._max_body_bytes = app, refuse, max_body_bytes
        self._keys = [_digest(key.encode()) for key in api_keys]
        self._held_bytes = 0
        self.active = 0  # POSTs that were let in and have not ended
        self.draining = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        own_id = given if _SAFE_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}"
        request_id.set(own_id)

        started, scope[SEND_BODY] = False, send

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                # The anthropic SDK reads the second name.
                ids = [(name, own_id.encode()) for name in (b"x-request-id", b"request-id")]
                message = {**message, "headers": [*message["headers"], *ids]}
            await send(message)

        try:
            # A POST's body takes memory whatever its path, so that always needs the key.
            if self._keys and (
                scope["method"] == "POST" or not OPEN_PATHS.fullmatch(scope["path"])
            ):
                self._check_key(headers)
            if self.draining and (scope["method"] == "POST" or scope["path"] == "/health"):
                raise ApiError(503, SHUTTING_DOWN)
            if scope["method"] == "POST":
                await self._with_body(scope, headers, receive, send_with_id)
            else:  # no route reads a body there
                await self._app(scope, receive, send_with_id)
        except ApiError as error:
            await self._refuse(scope["path"], error)(scope, receive, send_with_id)
        except asyncio.CancelledError:
            if not self.draining:
                raise
            if not started:  # it outlasted the drain before reaching the engine
                await self._refuse(scope["path"], ApiError(503, SHUTTING_DOWN))(
                    scope, receive, send_with_id
                )
        except Exception:  # the app has sent its 500 already
            logger.exception("A request failed")

    def _check_key(self, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), token.strip() * (scheme.lower() == "bearer")]
        # Digests have one length, and every pair is compared, so timing reveals nothing.
        digests = [_digest(key.encode("latin-1")) for key in offered]
        if not sum(hmac.compare_digest(given, key) for given in digests for key in self._keys):
            message = "the API key is missing or wrong; send it as a Bearer token or in x-api-key"
            raise ApiError(401, message, code="invalid_api_key")

    async def _with_body(
        self, scope: Scope, headers: Headers, receive: Receive, send: Send
    ) -> None:
        """The body is read here, so that its size is known before anything is made of it."""
        self._check_size(int(headers.get("content-length", 0)))
        chunks, size, more = [], 0, True
        self.active += 1
        try:
            while more:
                if (message := await _next_part(receive))["type"] == "http.disconnect":
                    return
                chunks.append(message.get("body", b""))
                size, more = size + len(chunks[-1]), message.get("more_body", False)
                self._held_bytes += len(chunks[-1])
                self._check_size(size)
            chunks = [b"".join(chunks)]
            await BODIES.run(lambda: check_json_size(chunks[0]), size)

            async def replay() -> Message:
                return {"type": "http.request", "body": chunks.pop()} if chunks else await receive()

            await self._app(scope, replay, send)
        finally:
            self.active -= 1
            self._held_bytes -= size

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise ApiError(
                413, f"the body is over {self._max_body_bytes:,} bytes (--max-body-bytes)"
            )
        # Small bodies get twice the room, so that large ones cannot crowd them out.
        room = BODIES_AT_ONCE * self._max_body_bytes * (1 if size > LARGE_BODY_BYTES else 2)
        if self._held_bytes > room:
            raise ApiError(429, "the server holds too many bytes of requests; try again shortly")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


async def _next_part(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(BODY_SILENCE_SECONDS):
            return await receive()
    except TimeoutError:
        raise ApiError(408, f"no part of the body came for {BODY_SILENCE_SECONDS} s") from None

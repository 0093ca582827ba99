"""Reads a large body on another thread, in steps that let other clients be served between them."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError

from .errors import ApiError
from .limits import LARGE_BODY_BYTES

T = TypeVar("T")

# Large bodies and large replies each have one, so they delay only their own kind. More threads
# would gain nothing, and each makes the event loop wait longer for the interpreter.
BODY_THREAD = ThreadPoolExecutor(1, "tokenloom-body")
REPLY_THREAD = ThreadPoolExecutor(1, "tokenloom-reply")


def on_thread(threads: ThreadPoolExecutor | None, work: Callable[[], T]) -> Awaitable[T]:
    context = copy_context()  # it holds the log's request id
    return asyncio.get_running_loop().run_in_executor(threads, lambda: context.run(work))


async def is_large(client: Request) -> bool:
    return len(await client.body()) > LARGE_BODY_BYTES


async def read_off_loop(work: Callable[[], T], client: Request) -> T:
    """Runs work that takes as long as the client's body is large."""
    return await on_thread(BODY_THREAD, work) if await is_large(client) else work()


class _ReadRequest(Request):
    """FastAPI takes its `json` for the body, and passes a model on as it is."""

    content: bytes
    model: Any

    async def body(self) -> bytes:
        return self.content

    async def json(self) -> Any:
        return self.model


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, field = super().get_route_handler(), self.body_field

        async def read_first(client: Request) -> Response:
            is_json = "json" in client.headers.get("content-type", "")
            if field and is_json and await is_large(client):
                content, kind = await client.body(), field.field_info.annotation
                client = _ReadRequest(client.scope, client.receive)
                client.content = content
                client.model = await on_thread(BODY_THREAD, lambda: _read(content, kind))
            return await handle(client)

        return read_first


def _read(content: bytes, kind: Any) -> Any:
    """The hooks change nothing. Another thread can run only where a C call comes back to Python."""
    try:
        value = json.loads(
            content,
            parse_int=lambda text: int(text),
            parse_float=lambda text: float(text),
            object_hook=lambda members: members,
        )
    except json.JSONDecodeError as error:
        problem = {"type": "json_invalid", "loc": ("body", error.pos), "ctx": {"error": error.msg}}
        raise RequestValidationError([problem]) from None
    except ValueError:
        raise ApiError(400, "There was an error parsing the body") from None
    try:
        model = TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
        located = [problem | {"loc": ("body", *problem["loc"])} for problem in problems]
        raise RequestValidationError(located, body=value) from None
    getattr(model, "undeclared", None)  # it is cached
    return model

"""Reads a large body on another thread, in steps that let other clients be served between them."""

import json
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError

from .errors import ApiError
from .limits import LARGE_BODY_BYTES
from .threads import BODIES

T = TypeVar("T")


async def read_off_loop(work: Callable[[], T], client: Request) -> T:
    """Runs work that takes as long as the client's body is large."""
    return await BODIES.run(work, len(await client.body()))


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
            if field and is_json and len(await client.body()) > LARGE_BODY_BYTES:
                content, kind = await client.body(), field.field_info.annotation
                client = _ReadRequest(client.scope, client.receive)
                client.content = content
                client.model = await BODIES.run(lambda: _read(content, kind), len(content))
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

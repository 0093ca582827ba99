"""POST /v1/responses, and GET and DELETE of a stored one."""

from typing import Annotated

import fastapi
from fastapi import APIRouter, Depends, Response

from .....sampling.errors import ContextLengthError, InvalidRequestError
from ....http.bodies import JsonRoute, read_off_loop
from ....http.errors import to_api_error
from ....http.responses import json_response
from ....service import CurrentService
from .body import ResponsesBody
from .store import ResponseStore
from .writer import ResponsesWriter, refusal_stream

router = APIRouter(route_class=JsonRoute)


async def _store_of(request: fastapi.Request) -> ResponseStore:
    state = request.app.state
    if not hasattr(state, "responses"):
        state.responses = ResponseStore()
    return state.responses


CurrentStore = Annotated[ResponseStore, Depends(_store_of)]


@router.post("/responses")
async def create_response(
    body: ResponsesBody, client: fastapi.Request, service: CurrentService, store: CurrentStore
) -> Response:
    """OpenAI's Responses."""
    history = await read_off_loop(lambda: body.history(store), client)
    body = body.updated_by(history)
    try:
        job = await read_off_loop(lambda: body.to_job(history), client)
        accepted = await service.accept(job, client)
    except ContextLengthError as cause:
        if not (body.stream and _is_codex(client)):
            raise
        error = to_api_error(cause)
        client.app.state.refusals.record(client.scope["path"], error)
        return refusal_stream(error)
    effort = service.renderer.ignored_effort_field("reasoning.effort", body.effort)
    ignored = [*history.ignored, *effort, *body.ignored_includes]
    return ResponsesWriter(body, accepted, service, history).reply(body, ignored)


def _is_codex(client: fastapi.Request) -> bool:
    """Codex knows a full context only as a stream that fails. Every other client wants a 400."""
    named = client.headers.get("originator", "").lower().startswith("codex")
    return named or any(name.startswith("x-codex-") for name in client.headers)


@router.get("/responses/{response_id}")
async def get_response(response_id: str, store: CurrentStore, stream: bool = False) -> Response:
    """A stored response. Its events are not kept, so `stream` is refused."""
    if stream:
        raise InvalidRequestError("stream", "stream is not supported for a stored response")
    return Response(store.get(response_id, "response_id").body, media_type="application/json")


@router.delete("/responses/{response_id}")
async def delete_response(response_id: str, store: CurrentStore) -> Response:
    """Forget a stored response. Those that followed it keep their history."""
    store.delete(response_id)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

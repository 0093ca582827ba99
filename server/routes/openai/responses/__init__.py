"""POST /v1/responses, and GET and DELETE of a stored one."""

from typing import Annotated

import fastapi
from fastapi import APIRouter, Depends, Response

from .....sampling.errors import InvalidRequestError
from ....http.responses import json_response
from ....service import CurrentService
from .body import ResponsesBody
from .store import ResponseStore
from .writer import ResponsesWriter

router = APIRouter()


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
    previous = body.previous_response_id
    earlier = store.get(previous, "previous_response_id").history if previous is not None else ()
    history = (*earlier, *body.new_messages())
    accepted = await service.accept(body.to_job(history), client)
    writer = ResponsesWriter(body, accepted, service, store, history)
    return writer.reply(
        body, service.renderer.ignored_effort_field("reasoning.effort", body.effort)
    )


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

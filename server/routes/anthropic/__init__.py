"""Anthropic's protocol: POST /v1/messages and /v1/messages/count_tokens."""

import fastapi
from fastapi import APIRouter, Response

from ...http.bodies import JsonRoute, read_off_loop
from ...http.responses import json_response
from ...protocol.base import report_ignored
from ...service import CurrentService
from .body import CountBody, MessagesBody
from .writer import MessagesWriter
from .writer import error_body as error_body

PREFIX = "/v1/messages"
router = APIRouter(prefix=PREFIX, route_class=JsonRoute)


@router.post("")
async def create_message(
    body: MessagesBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """Anthropic's Messages."""
    job = await read_off_loop(body.to_job, client)
    writer = MessagesWriter(body, await service.accept(job, client), service)
    unread = service.renderer.ignored_effort_field("output_config.effort", body.effort)
    if body.thinking and body.thinking.type == "disabled":
        unread += service.renderer.ignored_effort_field("thinking", "none")
    return writer.reply(body, [*body.hosted_tools, *unread])


@router.post("/count_tokens")
async def count_tokens(
    body: CountBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """The size of the prompt that these messages make."""
    tokens = await service.tokenize(await read_off_loop(body.to_job, client), client)
    headers = report_ignored(body, body.hosted_tools)
    return json_response({"input_tokens": len(tokens)}, headers=headers)

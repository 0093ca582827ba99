"""POST /generate, as RL frameworks use it: in LMDeploy's flat form and SGLang's nested one."""

import fastapi
from fastapi import APIRouter, Response

from ...http.bodies import JsonRoute, read_off_loop
from ...http.responses import Reply
from ...protocol.base import report_ignored
from ...service import CurrentService
from .body import GenerateBody
from .writer import GenerateWriter

router = APIRouter(route_class=JsonRoute)


@router.post("/generate")
async def generate(
    body: GenerateBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """Token ids in and out, with logprobs. `text` or `sampling_params` selects SGLang's form."""
    events = (await service.accept(await read_off_loop(body.to_job, client), client)).events
    writer = GenerateWriter(body, events.requests)
    return Reply(events, writer, stream=bool(body.stream), headers=report_ignored(body))

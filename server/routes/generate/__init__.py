"""POST /generate, as RL frameworks use it: in LMDeploy's flat form and SGLang's nested one."""

import fastapi
from fastapi import APIRouter, Response

from ...http.responses import Reply
from ...protocol.base import report_ignored
from ...service import CurrentService
from .body import GenerateBody
from .writer import GenerateWriter

router = APIRouter()


@router.post("/generate")
async def generate(
    body: GenerateBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """Token ids in and out, with logprobs. `text` or `sampling_params` selects SGLang's form."""
    events = (await service.accept(body.to_job(), client)).events
    writer = GenerateWriter(body, events.requests)
    return Reply(events, writer, stream=bool(body.stream), headers=report_ignored(body))

"""The one path from any protocol to the engine."""

import asyncio
import reprlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import fastapi

from ..engine.request import Request
from ..engine.startup import Engine
from ..engine.stream import EventStream
from ..sampling.errors import InvalidRequestError
from ..sampling.params import SamplingParams
from .chat import Conversation, render
from .errors import ApiError


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a route asks for, in no protocol's form."""

    model: str | None
    prompts: Sequence[str | list[int] | Conversation]
    options: Mapping[str, Any]  # fields of `SamplingParams`
    add_special_tokens: bool = True
    usual_max_tokens: int | None = None
    wire_names: Mapping[str, str] = field(default_factory=dict)  # where the route's names differ


class Service:
    def __init__(self, engine: Engine, names: Sequence[str]) -> None:
        self.engine = engine
        self.names = list(dict.fromkeys(names))
        self.tokenizer = engine.intake.tokenizer
        self.started = int(time.time())

    def model_name(self, asked: str | None) -> str:
        if asked is not None and asked not in self.names:
            message = f"the model {reprlib.repr(asked)} is not served here; try {self.names[0]!r}"
            raise ApiError(404, message, "model", "model_not_found")
        return asked or self.names[0]

    async def accept(self, job: Job) -> EventStream:
        """The job's events, not yet started. Bad input is refused before any header is sent."""
        self.model_name(job.model)
        try:
            requests = await asyncio.to_thread(self._prepare, job)
            await self.engine.intake.attach_grammars_async(requests)
        except InvalidRequestError as error:
            name = job.wire_names.get(error.field, error.field)
            raise ApiError(400, error.message.replace(error.field, name, 1), name) from None
        return EventStream(self.engine.loop, requests)

    def _prepare(self, job: Job) -> list[Request]:
        params, requests = SamplingParams(**job.options), []
        for index, prompt in enumerate(job.prompts):
            is_chat = isinstance(prompt, Conversation)
            try:
                request = self.engine.intake.prepare(
                    render(prompt, self.tokenizer) if is_chat else prompt,
                    params,
                    add_special_tokens=job.add_special_tokens and not is_chat,
                    usual_max_tokens=job.usual_max_tokens,
                )
            except InvalidRequestError as error:
                if len(job.prompts) > 1 and error.message.startswith("prompt "):
                    error.message = error.message.replace("prompt", f"prompt[{index}]", 1)
                raise
            request.recipe.check_first_token()
            requests.append(request)
        return requests


async def _service_of(request: fastapi.Request) -> Service:
    return request.app.state.service


CurrentService = Annotated[Service, fastapi.Depends(_service_of)]

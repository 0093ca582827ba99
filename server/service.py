"""The one path from any protocol to the engine."""

import asyncio
import json
import reprlib
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import fastapi

from ..engine.request import Request
from ..engine.startup import Engine
from ..engine.stream import EventStream
from ..sampling.errors import InvalidRequestError
from ..sampling.grammar.spec import Frame, check_structured_outputs
from ..sampling.params import SamplingParams
from .chat import Renderer
from .conversation import Conversation
from .errors import ApiError
from .parsing import Expectation
from .replies import while_connected

Prompt = str | list[int] | Conversation


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a route asks for, in no protocol's form."""

    model: str | None
    prompts: Sequence[Prompt]  # a conversation comes alone
    options: Mapping[str, Any] = field(default_factory=dict)  # fields of `SamplingParams`
    add_special_tokens: bool = True
    usual_max_tokens: int | None = None
    clamp_max_tokens: bool = False  # to the room left, where it would be refused
    wire_names: Mapping[str, str] = field(default_factory=dict)  # where the route's names differ


class Accepted(NamedTuple):
    events: EventStream  # not yet started
    expected: Expectation


class Service:
    def __init__(self, engine: Engine, names: Sequence[str], renderer: Renderer) -> None:
        self.engine = engine
        self.names = list(dict.fromkeys(names))
        self.renderer = renderer
        self.tokenizer = engine.intake.tokenizer
        self.started = int(time.time())

    def model_name(self, asked: str | None) -> str:
        if asked is not None and asked not in self.names:
            message = f"the model {reprlib.repr(asked)} is not served here; try {self.names[0]!r}"
            raise ApiError(404, message, "model", "model_not_found")
        return asked or self.names[0]

    async def accept(self, job: Job, client: fastapi.Request) -> Accepted:
        """Bad input is refused here, before any header is sent."""
        self.model_name(job.model)
        with _under_wire_names(job):
            requests, expected = await asyncio.to_thread(self._prepare, job)
            if requests[0].params.structured_outputs:
                compiling = self.engine.intake.attach_grammars_async(requests)
                if not await while_connected(compiling, client.receive):
                    raise ApiError(499, "the client hung up")
        return Accepted(EventStream(self.engine.loop, requests), expected)

    async def tokenize(self, job: Job) -> list[int]:
        """The ids that the job's one prompt would have, however many there are."""

        def run() -> list[int]:
            (prompt,) = job.prompts
            if isinstance(prompt, Conversation):
                return self.engine.intake.token_ids(self.renderer.render(prompt)[0], False)
            return self.engine.intake.token_ids(prompt, job.add_special_tokens)

        self.model_name(job.model)
        with _under_wire_names(job):
            return await asyncio.to_thread(run)

    def _prepare(self, job: Job) -> tuple[list[Request], Expectation]:
        prompts, options, special = job.prompts, dict(job.options), job.add_special_tokens
        expected, frame = Expectation(), None
        if isinstance(conversation := prompts[0], Conversation):
            text, expected = self.renderer.render(conversation)
            prompts, special = [text], False
            frame = self._constrain_calls(conversation, expected, options)
        params, requests = SamplingParams(**options), []
        for index, prompt in enumerate(prompts):
            try:
                request = self.engine.intake.prepare(
                    prompt,
                    params,
                    add_special_tokens=special,
                    usual_max_tokens=job.usual_max_tokens,
                    clamp_max_tokens=job.clamp_max_tokens,
                )
            except InvalidRequestError as error:
                if len(prompts) > 1 and error.message.startswith("prompt "):
                    error.message = error.message.replace("prompt", f"prompt[{index}]", 1)
                raise
            request.recipe.check_first_token()
            request.frame = frame or request.frame
            request.shows_markers = expected.calls is not None or expected.thinking != "no"
            requests.append(request)
        return requests, expected

    def _constrain_calls(
        self, conversation: Conversation, expected: Expectation, options: dict[str, Any]
    ) -> Frame:
        """A request's own constraint is for its text, so calls go beside it or in its place."""
        if (form := expected.calls) is None:
            return Frame(expected.thinking)
        use = self.renderer.settle_tools(conversation.tools)
        own = check_structured_outputs(
            "structured_outputs", options.get("structured_outputs") or {}
        )
        if own and use.mode == "auto":
            return Frame(expected.thinking, json.dumps(form.calls_grammar(use)), form.prefix)
        if use.enforced:
            options["structured_outputs"] = {"structural_tag": {"format": form.reply_grammar(use)}}
        return Frame(expected.thinking)


@contextmanager
def _under_wire_names(job: Job) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        names = dict(job.wire_names)
        if isinstance(first := job.prompts[0], Conversation):
            names.setdefault("messages", names.get("prompt", "messages"))
            from_tools = first.tools.mode == "required" or not job.options.get("structured_outputs")
            if from_tools or (first.tools.active and "in the tag" in error.message):
                names["structured_outputs"] = "tools"
        name = names.get(error.field, error.field)
        raise ApiError(400, error.message.replace(error.field, name, 1), name) from None


async def _service_of(request: fastapi.Request) -> Service:
    return request.app.state.service


CurrentService = Annotated[Service, fastapi.Depends(_service_of)]

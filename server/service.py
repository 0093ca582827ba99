"""The one path from any protocol to the engine."""

import asyncio
import json
import reprlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypeVar

import fastapi

from ..engine.chat.conversation import Conversation
from ..engine.chat.parser import ReplyFormat
from ..engine.chat.renderer import Renderer
from ..engine.engine import Engine
from ..engine.scheduler.sequence import Request
from ..engine.stream import EventStream
from ..sampling.checks import check_integer
from ..sampling.errors import InvalidRequestError
from ..sampling.grammar.spec import ReplyStructure, check_structured_outputs
from ..sampling.params import MAX_CHOICES, SamplingParams
from .http.errors import ApiError
from .http.limits import LARGE_BODY_BYTES, MAX_COUNTED_TOKENS, MAX_PROMPTS, check_prompts_size
from .http.responses import while_connected

Prompt = str | list[int] | Conversation
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a route asks for, in no protocol's form."""

    model: str | None
    prompts: Sequence[Prompt]  # a conversation comes alone
    options: Mapping[str, Any] = field(default_factory=dict)  # fields of `SamplingParams`
    add_special_tokens: bool = True
    default_max_tokens: int | None = None
    clamp_max_tokens: bool = False  # to the room left, where it would be refused
    wire_names: Mapping[str, str] = field(default_factory=dict)  # where the route's names differ


class Accepted(NamedTuple):
    events: EventStream  # not yet started
    expected: ReplyFormat


class Service:
    def __init__(
        self, engine: Engine, names: Sequence[str], renderer: Renderer, most_waiting: int
    ) -> None:
        self.engine = engine
        self.names = list(dict.fromkeys(names))
        self.renderer = renderer
        self.tokenizer = engine.intake.tokenizer
        self.started = int(time.time())
        self._capacity = engine.limits.max_num_seqs + most_waiting  # in choices
        self._preparing = 0
        self._large_threads = ThreadPoolExecutor(2, "tokenloom-large")

    def model_name(self, asked: str | None) -> str:
        if asked is not None and asked not in self.names:
            message = f"the model {reprlib.repr(asked)} is not served here; try {self.names[0]!r}"
            raise ApiError(404, message, "model", "model_not_found")
        return asked or self.names[0]

    async def accept(self, job: Job, client: fastapi.Request) -> Accepted:
        """Bad input is refused here, before any header is sent."""
        self.model_name(job.model)
        with _under_wire_names(job), self.place_in_queue(job):
            requests, expected = await self.off_loop(lambda: self._prepare(job), client)
            if requests[0].params.structured_outputs:
                compiling = self.engine.intake.attach_grammars_async(requests)
                await while_connected(compiling, client.receive)
        return Accepted(EventStream(self.engine.loop, requests), expected)

    async def tokenize(self, job: Job, client: fastapi.Request) -> list[int]:
        """The ids that the job's one prompt would have, whether or not they fit the context."""

        def run() -> list[int]:
            (prompt,), special, intake = job.prompts, job.add_special_tokens, self.engine.intake
            if isinstance(prompt, Conversation):
                prompt, special = self.renderer.render(prompt)[0], False
            return intake.token_ids(prompt, special, max(MAX_COUNTED_TOKENS, intake.context))

        self.model_name(job.model)
        with _under_wire_names(job):
            return await self.off_loop(run, client)

    async def off_loop(self, work: Callable[[], T], client: fastapi.Request) -> T:
        """Large bodies have their own threads, so that they delay only each other."""
        threads = self._large_threads if len(await client.body()) > LARGE_BODY_BYTES else None
        context, loop = copy_context(), asyncio.get_running_loop()  # with the request's id
        run = loop.run_in_executor(threads, lambda: context.run(work))
        return await while_connected(run, client.receive)

    @contextmanager
    def place_in_queue(self, job: Job) -> Iterator[None]:
        """Held while the job is prepared, after which the engine counts it."""
        if (prompts := len(job.prompts)) > MAX_PROMPTS:
            message = f"prompt has {prompts:,} entries; the limit is {MAX_PROMPTS:,}"
            raise InvalidRequestError("prompt", message)
        each = job.options.get("n")
        choices = prompts * (1 if each is None else check_integer("n", each, 1, MAX_CHOICES))
        if choices > self._capacity:
            message = f"n times the prompts is {choices:,}; the queue holds {self._capacity:,}"
            raise InvalidRequestError("n", message)
        if self.engine.loop.open_choices + self._preparing + choices > self._capacity:
            raise ApiError(429, "the queue is full; try again shortly", code="rate_limit_exceeded")
        self._preparing += choices
        try:
            yield
        finally:
            self._preparing -= choices

    def _prepare(self, job: Job) -> tuple[list[Request], ReplyFormat]:
        prompts, options, special = job.prompts, dict(job.options), job.add_special_tokens
        expected, frame = ReplyFormat(), None
        if isinstance(conversation := prompts[0], Conversation):
            text, expected = self.renderer.render(conversation)
            prompts, special = [text], False
            frame = self._constrain_calls(conversation, expected, options)
        params, requests, tokens = SamplingParams(**options), [], 0
        for index, prompt in enumerate(prompts):
            try:
                request = self.engine.intake.prepare(
                    prompt,
                    params,
                    add_special_tokens=special,
                    default_max_tokens=job.default_max_tokens,
                    clamp_max_tokens=job.clamp_max_tokens,
                    like=requests[0] if requests else None,
                )
            except InvalidRequestError as error:
                if len(prompts) > 1 and error.message.startswith("prompt "):
                    error.message = error.message.replace("prompt", f"prompt[{index}]", 1)
                raise
            tokens += len(request.prompt)
            repeated = None if frame else params.prompt_logprobs  # chat gives them only once
            check_prompts_size(tokens, request.params.n, repeated)
            if not requests:
                request.prepared.check_first_token()
            request.frame = frame or request.frame
            request.shows_markers = expected.calls is not None or expected.thinking != "no"
            requests.append(request)
        return requests, expected

    def _constrain_calls(
        self, conversation: Conversation, expected: ReplyFormat, options: dict[str, Any]
    ) -> ReplyStructure:
        """A request's own constraint is for its text, so calls go beside it or in its place."""
        if (form := expected.calls) is None:
            return ReplyStructure(expected.thinking)
        use = self.renderer.settle_tools(conversation.tools)
        own = check_structured_outputs(
            "structured_outputs", options.get("structured_outputs") or {}
        )
        if own and use.mode == "auto":
            return ReplyStructure(
                expected.thinking, json.dumps(form.calls_grammar(use)), form.prefix
            )
        if use.enforced:
            options["structured_outputs"] = {"structural_tag": {"format": form.reply_grammar(use)}}
        return ReplyStructure(expected.thinking)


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

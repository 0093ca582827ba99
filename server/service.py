"""The one path from any protocol to the engine."""

import logging
import reprlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import fastapi

from ..engine.chat.conversation import Conversation
from ..engine.chat.parser import ReplyFormat
from ..engine.chat.renderer import Renderer
from ..engine.chat.truncation import drop_oldest_turns
from ..engine.client import EngineClient
from ..engine.errors import StartupError, warn_of_lost_logprobs
from ..engine.events import RequestState
from ..engine.inputs.processor import InputOptions, InputProcessor
from ..engine.messages import EngineRequest, RequestId
from ..engine.stats import EngineStats
from ..engine.stream import EventStream
from ..engine.tokenizer.tokenizer import Tokenizer
from ..sampling.errors import InvalidRequestError, invalid, rename_fields
from ..sampling.params import OPTIONS, SamplingParams
from .config import ServerConfig
from .http.errors import ApiError
from .http.limits import (
    FEW_CHOICES,
    LARGE_REQUESTS_AT_ONCE,
    MAX_COUNTED_TOKENS,
    MAX_PROMPTS,
    MAX_WAITING_CHOICES,
    check_prompts_size,
)
from .http.responses import while_connected
from .http.threads import BODIES, on_thread
from .logs import request_id

logger = logging.getLogger(__name__)

Prompt = str | list[int] | Conversation
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a route asks for, in no protocol's form."""

    model: str | None
    prompts: Sequence[Prompt]  # a conversation must be the only one
    options: Mapping[str, Any] = field(default_factory=dict)  # fields of `SamplingParams`
    inputs: InputOptions = field(default_factory=InputOptions)
    # The route's own names for the prompt and the options, which its errors must use.
    wire_names: Mapping[str, str] = field(default_factory=dict)
    adapters: Sequence[str | None] = ()  # for each prompt, in place of `model`
    rids: Sequence[Sequence[str]] = ()  # the client's own names for each prompt's request


class Accepted(NamedTuple):
    events: EventStream  # not yet submitted
    expected: ReplyFormat
    unenforced: tuple[str, ...] = ()  # keywords of tools that are not strict, for x-ignored-fields


class Service:
    def __init__(
        self, engine: EngineClient, tokenizer: Tokenizer | None, model: str, flags: ServerConfig
    ) -> None:
        self.engine, self.info, self.tokenizer = engine, engine.info(), tokenizer
        self.flags = flags
        self.names = list(dict.fromkeys(flags.served_model_name or [model]))
        for name in set(self.names) & set(engine.stats().adapters):
            raise StartupError(f"--lora-modules: {name!r} is the name of the base model")
        self.renderer = Renderer(
            tokenizer, flags.tool_call_parser, flags.reasoning_parser, flags.allow_special_tokens
        )
        logger.info("%s", self.renderer.describe())
        self.started = int(time.time())
        self._inputs = InputProcessor(engine, tokenizer)
        self._capacity = self.info.max_num_seqs + flags.max_waiting_requests  # in requests
        self._most_choices = max(self._capacity, self.info.max_num_seqs + MAX_WAITING_CHOICES)
        # Requests, and their choices, that hold a place in the queue but are not yet submitted.
        self._preparing = self._preparing_choices = 0
        self._logprob_failures = 0
        # What /abort_request may call each request. It is kept only where that route is served.
        self._rids = WeakKeyDictionary[RequestState, set[str | None]]()

    @property
    def adapters(self) -> tuple[str, ...]:
        return self.engine.stats().adapters

    def requests_named(self, rid: str) -> list[RequestId]:
        return [request.id for request, rids in list(self._rids.items()) if rid in rids]

    def model_name(self, asked: str | None) -> str:
        if asked is not None and asked not in self.names and asked not in self.adapters:
            message = f"the model {reprlib.repr(asked)} is not served here; try {self.names[0]!r}"
            raise ApiError(404, message, "model", "model_not_found")
        return asked or self.names[0]

    def _adapter_named(self, name: str | None) -> str | None:
        return name if name and name not in self.names else None

    async def accept(self, job: Job, client: fastapi.Request) -> Accepted:
        """Bad input is refused here, before any header is sent."""
        model = self.model_name(job.model)
        for name in filter(None, dict.fromkeys(job.adapters)):
            self.model_name(name)
        with _renaming_fields(job) as names, self.place_in_queue(job):
            requests, expected = await self.off_loop(lambda: self._prepare(job, names), client)
            requests = [
                request.with_lora(self._adapter_named(own) or self._adapter_named(model))
                for request, own in zip(
                    requests, job.adapters or [None] * len(requests), strict=True
                )
            ]
            if requests[0].params.structured_outputs:
                compiling = self._inputs.compile_grammars_async(requests)
                requests = await while_connected(compiling, client.receive)
        unenforced = grammar.unenforced if (grammar := requests[0].grammar) else ()
        events = EventStream(self.engine, requests)
        events.interval = self.flags.stream_interval
        for index, request in enumerate(events.requests if self.flags.enable_admin_routes else ()):
            self._rids[request] = {request_id.get(), *(job.rids[index] if job.rids else ())}
        return Accepted(events, expected, unenforced)

    async def tokenize(self, job: Job, client: fastapi.Request) -> list[int]:
        """The ids that the job's one prompt would have, whether or not they fit the context."""

        def run() -> list[int]:
            (prompt,), inputs = job.prompts, job.inputs
            if isinstance(prompt, Conversation):
                conversation, inputs = self._fitted(prompt, job)
                prompt = self.renderer.render(conversation)[0]
            most = max(MAX_COUNTED_TOKENS, self.info.max_model_len)
            return self._inputs.tokenize(prompt, inputs, most)

        self.model_name(job.model)
        with _renaming_fields(job):
            return await self.off_loop(run, client)

    async def off_loop(self, work: Callable[[], T], client: fastapi.Request) -> T:
        """Runs `work` on a thread. Large bodies have their own, so they delay only each other."""
        threads = BODIES.threads_for(len(await client.body()))
        return await while_connected(on_thread(threads, work), client.receive)

    @contextmanager
    def place_in_queue(self, job: Job) -> Iterator[None]:
        """Reserves room for a job while it is prepared. After that, the engine counts it."""
        if (prompts := len(job.prompts)) > MAX_PROMPTS:
            raise invalid("prompt", f" has {prompts:,} entries; the limit is {MAX_PROMPTS:,}")
        each = job.options.get("n")
        choices = prompts * (1 if each is None else int(OPTIONS["n"].type.check("n", each)))
        if choices > self._most_choices:
            reason = f" times the prompts is {choices:,}; the queue holds {self._most_choices:,}"
            raise invalid("n", reason)
        stats = self.engine.stats()
        held = stats.unfinished_choices + self._preparing_choices + choices
        # Choices take memory, so they have a bound too. It never turns a small request away.
        is_too_large = choices > FEW_CHOICES and held > LARGE_REQUESTS_AT_ONCE * self._most_choices
        if is_too_large or stats.unfinished_groups + self._preparing >= self._capacity:
            raise ApiError(429, "the queue is full; try again shortly", code="rate_limit_exceeded")
        self._preparing += 1
        self._preparing_choices += choices
        try:
            yield
        finally:
            self._preparing -= 1
            self._preparing_choices -= choices

    def stats(self) -> EngineStats:
        """The engine's stats, with the failures that happened on this side added."""
        stats = self.engine.stats()
        return replace(stats, logprob_failures=stats.logprob_failures + self._logprob_failures)

    def logprobs_or_null(self, format_logprobs: Callable[[], T]) -> T | None:
        """If logprobs cannot be formatted, the text still goes out."""
        try:
            return format_logprobs()
        except Exception as error:
            self._logprob_failures += 1
            warn_of_lost_logprobs(error)
            return None

    def _fitted(self, conversation: Conversation, job: Job) -> tuple[Conversation, InputOptions]:
        """Drops old turns if the job asks. If that is not enough, the prompt loses its start."""
        inputs = replace(job.inputs, add_special_tokens=False)  # the template writes its own
        if not conversation.drop_oldest_turns:
            return conversation, inputs

        def count(each: Conversation) -> int:
            return self._inputs.count_up_to_context(self.renderer.render(each)[0])

        wanted, tokens = SamplingParams(**job.options).max_tokens, count(conversation)
        # Agents ask for more than any reply needs, so that limit gives way before the prompt.
        reserved = wanted and min(wanted, self.info.max_model_len // 2)
        if tokens > (room := self._inputs.room_for_prompt(tokens, reserved, inputs)):
            conversation = drop_oldest_turns(conversation, lambda each: count(each) <= room)
            if count(conversation) < self.info.max_model_len:
                room = self.info.max_model_len
        asked = inputs.truncate_prompt_tokens
        keep = min(room, asked) if asked and asked > 0 else room
        return conversation, replace(inputs, truncate_prompt_tokens=keep, clamp_max_tokens=True)

    def _prepare(self, job: Job, names: dict[str, str]) -> tuple[list[EngineRequest], ReplyFormat]:
        prompts, options, inputs = job.prompts, dict(job.options), job.inputs
        expected = ReplyFormat()
        if is_chat := isinstance(conversation := prompts[0], Conversation):
            conversation, inputs = self._fitted(conversation, job)
            chat = self.renderer.prepare(conversation, options.get("structured_outputs"))
            prompts, expected = [chat.text], chat.expected
            inputs = replace(inputs, **chat.input_options)
            if chat.tool_constraint:
                options["structured_outputs"] = chat.tool_constraint
                names["structured_outputs"] = "tools"
        params, requests, tokens = SamplingParams(**options), [], 0
        repeated = None if is_chat else params.prompt_logprobs  # a chat reply has them only once
        for request in self._inputs.prepare(prompts, [params] * len(prompts), inputs):
            tokens += len(request.prompt)
            check_prompts_size(tokens, request.params.n, repeated)
            requests.append(request)
        return requests, expected


@contextmanager
def _renaming_fields(job: Job) -> Iterator[dict[str, str]]:
    """Gives errors the route's names for their fields. The block may add to the names."""
    names = dict(job.wire_names)
    try:
        yield names
    except InvalidRequestError as error:
        raise rename_fields(error, names) from None


async def _service_of(request: fastapi.Request) -> Service:
    return request.app.state.service


CurrentService = Annotated[Service, fastapi.Depends(_service_of)]

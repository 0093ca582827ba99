"""POST /v1/completions."""

from typing import Any, NamedTuple, cast

import fastapi
from fastapi import APIRouter, Response
from pydantic import Field

from ....engine.events import Event, RequestState, has_logprobs
from ....engine.stream import EventStream
from ....engine.tokenizer.detokenizer import IncrementalDetokenizer
from ....engine.tokenizer.tokenizer import Tokenizer
from ....sampling.checks import check_integer
from ....sampling.errors import InvalidRequestError
from ....sampling.params import MAX_TOP_LOGPROBS
from ...http.bodies import JsonRoute, read_off_loop
from ...protocol.sampling_fields import default_limit, option_field
from ...service import CurrentService, Job, Service
from .body import OpenAIBody
from .logprobs import legacy_logprobs
from .writer import OpenAIWriter

router = APIRouter(route_class=JsonRoute)

DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAIBody):
    prompt: str | list[int] | list[str | list[int]] = Field(
        description="Text, token ids, or a list of either."
    )
    echo: bool | None = Field(None, description="Put the prompt, and its logprobs, first.")
    logprobs: int | None = option_field("top_logprobs")
    add_special_tokens: bool | None = Field(
        None, description="Let the tokenizer add BOS (default)."
    )

    @property
    def prompts(self) -> list[str | list[int]]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return cast(Any, [self.prompt] if is_one else self.prompt)

    def to_job(self) -> Job:
        options, names = self.options_and_names()
        if (self.model_extra or {}).get("top_logprobs") is not None:
            raise InvalidRequestError("top_logprobs", "top_logprobs is chat's; here it is logprobs")
        options["top_logprobs"] = self.logprobs
        if self.echo and self.logprobs is not None:
            asked = check_integer("prompt_logprobs", self.prompt_logprobs or 0, 0, MAX_TOP_LOGPROBS)
            options["prompt_logprobs"] = max(self.logprobs, asked)
        return Job(
            model=self.model,
            prompts=self.prompts,
            options=options,
            inputs=self.input_options(
                add_special_tokens=self.add_special_tokens is not False,
                default_max_tokens=default_limit(options, DEFAULT_MAX_TOKENS),
            ),
            wire_names=names | {"top_logprobs": "logprobs"},
        )


class Echo(NamedTuple):
    text: str
    offsets: list[int]  # of each prompt token


def _spell_ids(ids: list[int], tokenizer: Tokenizer) -> Echo:
    stream, parts, offsets = IncrementalDetokenizer(), [], []
    for token in ids:
        offsets.append(stream.length)
        parts.append(stream.add(tokenizer.piece(token))[0])
    return Echo("".join(parts), offsets)


def _spell_prompts(
    body: CompletionBody, requests: list[RequestState], tokenizer: Tokenizer | None
) -> list[Echo]:
    echoes = []
    for prompt, request in zip(body.prompts, requests, strict=True):
        if tokenizer is None:
            echoes.append(Echo("", [0] * len(request.prompt)))
            continue
        if isinstance(prompt, str) and not tokenizer.surely_exceeds(prompt, len(request.prompt)):
            special = body.add_special_tokens is not False
            offsets = tokenizer.offsets(prompt, add_special_tokens=special)
            if len(offsets) == len(request.prompt):  # it was not truncated
                echoes.append(Echo(prompt, offsets))
                continue
        echoes.append(_spell_ids(request.prompt, tokenizer))
    return echoes


class CompletionWriter(OpenAIWriter):
    id_prefix = "cmpl"
    body_object = chunk_object = "text_completion"

    def __init__(
        self, wire: CompletionBody, events: EventStream, service: Service, echoes: list[Echo]
    ) -> None:
        super().__init__(wire, events, service)
        self._echoes = echoes

    def content(self, events: list[Event], first: bool) -> dict[str, Any]:
        request = events[0].request
        echo = self._echoes[request.index] if self._echoes else None
        text = "".join([event.text for event in events])
        logprobs = None
        if has_logprobs(events):
            logprobs = self.or_null(lambda: self._logprobs(events, echo, first))
        return {
            "text": echo.text + text if echo and first else text,
            "logprobs": logprobs,
            **(self.prompt_fields(request) if first else {}),
        }

    def _logprobs(self, events: list[Event], echo: Echo | None, first: bool) -> Any:
        request, shift = events[0].request, len(echo.text) if echo else 0
        tokens: list[Any] = []
        if echo and first:
            if (scored := request.packed_prompt_logprobs()) is None:
                return None
            tokens += zip(request.prompt, scored, echo.offsets, strict=True)
        for event in events:
            if event.packed_logprobs:
                tokens.append((event.token_id, event.packed_logprobs, shift + event.offset))
        return legacy_logprobs(tokens, request.params.top_logprobs or 0, self.token_names)


@router.post("/completions")
async def create_completion(
    body: CompletionBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """OpenAI's legacy completions."""
    job = await read_off_loop(body.to_job, client)
    events, echoes = (await service.accept(job, client)).events, []
    if body.echo:
        with service.place_in_queue(job):
            echoes = await service.off_loop(
                lambda: _spell_prompts(body, [*events.requests], service.tokenizer), client
            )
    return CompletionWriter(body, events, service, echoes).reply()

"""POST /v1/chat/completions."""

from collections import defaultdict
from typing import Any, ClassVar

import fastapi
from fastapi import APIRouter, Response
from pydantic import Field

from ....engine.chat.limits import MAX_MESSAGES
from ....engine.chat.turn import Change, ContentBlock, Turn
from ....engine.events import Event, has_logprobs
from ....sampling.errors import InvalidRequestError
from ...http.bodies import JsonRoute, read_off_loop
from ...protocol.custom_tools import InputReader
from ...protocol.sampling_fields import option_field, token_limit
from ...service import Accepted, CurrentService, Job, Service
from .body import OpenAIBody
from .logprobs import chat_logprobs
from .messages import ChatMessage, ConversationFields
from .writer import OpenAIWriter

router = APIRouter(route_class=JsonRoute)


class ChatBody(OpenAIBody, ConversationFields):
    messages: list[ChatMessage] = Field(
        min_length=1, max_length=MAX_MESSAGES, description="The conversation so far."
    )
    logprobs: bool | None = Field(None, description="Report each token's logprob.")
    top_logprobs: int | None = option_field("top_logprobs")

    def to_job(self) -> Job:
        options, names = self.options_and_names()
        token_limit(names.get("max_tokens", "max_tokens"), options.get("max_tokens"))
        return Job(
            model=self.model,
            prompts=[self.conversation(self.messages)],
            options=options | {"top_logprobs": self._alternatives()},
            inputs=self.input_options(),
            wire_names=names | {"prompt": "messages"},
        )

    def _alternatives(self) -> int | None:
        if self.logprobs:
            return self.top_logprobs or 0
        if self.top_logprobs:
            raise InvalidRequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        return self.top_logprobs if self.logprobs is None else None


def _reasoning(text: str) -> dict[str, str]:
    """Clients differ on its name."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _message(text: str | None, **fields: Any) -> dict[str, Any]:
    return {"message": {"role": "assistant", "content": text, "refusal": None, **fields}}


class ChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    # The openai SDK counts the logprobs of a choice's first chunk twice, so that chunk has none.
    lead_in: ClassVar = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def __init__(self, wire: ChatBody, accepted: Accepted, service: Service) -> None:
        super().__init__(wire, accepted.events, service)
        stream = self._is_stream = bool(wire.stream)
        self._turns = defaultdict[int, Turn](lambda: Turn(accepted.expected, stream=stream))
        self._is_plain = accepted.expected.is_plain
        self._custom_names = wire.custom_names
        self._inputs = defaultdict[ContentBlock, InputReader](InputReader)

    def opening(self) -> dict[str, Any]:
        return self.prompt_fields(self.requests[0])

    def content(self, events: list[Event], first: bool) -> dict[str, Any]:
        if self._is_plain:
            text = events[0].text if len(events) == 1 else "".join(each.text for each in events)
            content = {"delta": {"content": text}} if self._is_stream else _message(text)
        else:
            content = self._parse(events)
        scored = has_logprobs(events)
        logprobs = self.or_null(lambda: chat_logprobs(events, self.token_names)) if scored else None
        return {**content, "logprobs": logprobs}

    def _parse(self, events: list[Event]) -> dict[str, Any]:
        turn = self._turns[events[0].choice]
        changes = turn.add_all(events)
        content = {"delta": self._delta(turn, changes)} if self._is_stream else self._whole(turn)
        if events[-1].finish_reason:
            del self._turns[events[0].choice]  # a reply may have many long choices
            return {**content, "finish_reason": "tool_calls"} if turn.calls_tools else content
        return content

    def _call(self, block: ContentBlock, added: str, opens: bool, closes: bool) -> dict[str, Any]:
        """Writes a whole call, or what a chunk adds to one."""
        kind, key = "function", "arguments"
        if block.name in self._custom_names:
            kind, key, reader = "custom", "input", self._inputs[block]
            added = reader.feed(added) + (reader.finish() if closes else "")
        if opens:
            return {"id": f"call_{block.id}", "type": kind, kind: {"name": block.name, key: added}}
        return {kind: {key: added}} if added else {}

    def _whole(self, turn: Turn) -> dict[str, Any]:
        text, fields = turn.joined("text"), _reasoning(turn.joined("reasoning"))
        if calls := [self._call(block, block.text, True, True) for block in turn.of_kind("call")]:
            return _message(text or None, **fields, tool_calls=calls)
        return _message(text, **fields)

    def _delta(self, turn: Turn, changes: list[Change]) -> dict[str, Any]:
        texts, calls = {"text": "", "reasoning": ""}, {}
        for action, block, text, _ in changes:
            if block.kind == "call":
                calls.setdefault(block, []).append((action, text))
            else:
                texts[block.kind] += turn.lead(block) if action == "open" else text
        delta: dict[str, Any] = {"content": texts["text"]}
        if texts["reasoning"]:
            delta |= _reasoning(texts["reasoning"])
        for block, own in calls.items():
            added, actions = "".join(text for _, text in own), dict(own)
            if call := self._call(block, added, "open" in actions, "close" in actions):
                index = turn.of_kind("call").index(block)
                delta.setdefault("tool_calls", []).append({"index": index, **call})
        return delta


@router.post("/chat/completions")
async def create_chat_completion(
    body: ChatBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """OpenAI's chat completions."""
    accepted = await service.accept(await read_off_loop(body.to_job, client), client)
    unread = service.renderer.ignored_effort_field("reasoning_effort", body.reasoning_effort)
    ignored = [*body.ignored_tool_fields, *unread, *accepted.unenforced]
    return ChatWriter(body, accepted, service).reply(ignored)

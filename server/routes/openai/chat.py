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
from ...protocol.custom_tools import InputReader
from ...protocol.sampling_fields import option_field, token_limit
from ...service import Accepted, CurrentService, Job, Service
from .body import OpenAIBody
from .logprobs import chat_logprobs
from .messages import ChatMessage, ConversationFields
from .writer import OpenAIWriter

router = APIRouter()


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


class ChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    # The openai SDK counts the logprobs of a choice's first chunk twice, so that chunk has none.
    lead_in: ClassVar = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def __init__(self, wire: ChatBody, accepted: Accepted, service: Service) -> None:
        super().__init__(wire, accepted.events, service)
        stream = bool(wire.stream)
        self._turns = defaultdict[int, Turn](lambda: Turn(accepted.expected, stream=stream))
        self._custom_names = wire.custom_names
        self._inputs = defaultdict[ContentBlock, InputReader](InputReader)

    def opening(self) -> dict[str, Any]:
        (request,) = self.prompt_index
        return self.prompt_fields(request)

    def content(self, events: list[Event], first: bool) -> dict[str, Any]:
        turn = self._turns[events[0].choice]
        changes = [change for event in events for change in turn.add(event)]
        content: dict[str, Any] = {"logprobs": None}
        if has_logprobs(events):
            content["logprobs"] = self.or_null(lambda: chat_logprobs(events, self.token_names))
        if events[-1].finish_reason and turn.calls_tools:
            content["finish_reason"] = "tool_calls"
        if self.wire.stream:
            return {"delta": self._delta(turn, changes), **content}
        return {"message": self._message(turn), **content}

    def _call(self, block: ContentBlock, added: str, opens: bool, closes: bool) -> dict[str, Any]:
        """Writes a whole call, or what a chunk adds to one."""
        kind, key = "function", "arguments"
        if block.name in self._custom_names:
            kind, key, reader = "custom", "input", self._inputs[block]
            added = reader.feed(added) + (reader.finish() if closes else "")
        if opens:
            return {"id": f"call_{block.id}", "type": kind, kind: {"name": block.name, key: added}}
        return {kind: {key: added}} if added else {}

    def _message(self, turn: Turn) -> dict[str, Any]:
        reasoning, text = turn.joined("reasoning"), turn.joined("text")
        message = {"role": "assistant", "content": text, "refusal": None, **_reasoning(reasoning)}
        if calls := [self._call(block, block.text, True, True) for block in turn.of_kind("call")]:
            message |= {"content": text or None, "tool_calls": calls}
        return message

    def _delta(self, turn: Turn, changes: list[Change]) -> dict[str, Any]:
        added: defaultdict[ContentBlock, str] = defaultdict(str)
        for change in changes:
            added[change.block] += (
                turn.lead(change.block) if change.action == "open" else change.text
            )
        actions = {(change.block, change.action) for change in changes}
        calls = [
            {"index": turn.of_kind("call").index(block), **call}
            for block, text in added.items()
            if block.kind == "call"
            and (
                call := self._call(
                    block, text, (block, "open") in actions, (block, "close") in actions
                )
            )
        ]
        reasoning, text = (
            "".join(text for block, text in added.items() if block.kind == kind)
            for kind in ("reasoning", "text")
        )
        return {
            "content": text,
            **_reasoning(reasoning),
            **({"tool_calls": calls} if calls else {}),
        }


@router.post("/chat/completions")
async def create_chat_completion(
    body: ChatBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """OpenAI's chat completions."""
    accepted = await service.accept(body.to_job(), client)
    unread = service.renderer.ignored_effort_field("reasoning_effort", body.reasoning_effort)
    ignored = [*body.ignored_tool_fields, *unread, *accepted.unenforced]
    return ChatWriter(body, accepted, service).reply(ignored)

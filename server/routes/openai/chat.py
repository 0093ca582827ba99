"""POST /v1/chat/completions."""

from collections import defaultdict
from typing import Any, ClassVar

import fastapi
from fastapi import APIRouter, Response
from pydantic import Field

from ....engine.chat.limits import MAX_MESSAGES
from ....engine.chat.turn import Change, ContentBlock, Turn
from ....engine.events import Event, has_logprobs
from ....sampling.checks import check_integer
from ....sampling.errors import InvalidRequestError
from ...protocol.sampling_fields import option_field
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
    max_completion_tokens: int | None = Field(None, description="As max_tokens, and ahead of it.")
    logprobs: bool | None = Field(None, description="Report each token's logprob.")
    top_logprobs: int | None = option_field("top_logprobs")

    def to_job(self) -> Job:
        self.refuse_unsupported_fields()
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        if (max_tokens := getattr(self, limit)) is not None:
            check_integer(limit, max_tokens, 1)
        options: dict[str, Any] = {"max_tokens": max_tokens, "top_logprobs": self._alternatives()}
        spelling, options["structured_outputs"] = self.constraint()
        return Job(
            model=self.model,
            prompts=[self.conversation(self.messages)],
            options=self.sampling_options() | options,
            wire_names={"prompt": "messages", "max_tokens": limit, "structured_outputs": spelling},
        )

    def _alternatives(self) -> int | None:
        if self.logprobs:
            return self.top_logprobs or 0
        if self.top_logprobs:
            raise InvalidRequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        return self.top_logprobs if self.logprobs is None else None


def _call(block: ContentBlock, arguments: str) -> dict[str, Any]:
    function = {"name": block.name, "arguments": arguments}
    return {"id": f"call_{block.id}", "type": "function", "function": function}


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

    def _message(self, turn: Turn) -> dict[str, Any]:
        reasoning, text = ("".join(b.text for b in turn.of_kind(k)) for k in ("reasoning", "text"))
        message = {"role": "assistant", "content": text, "refusal": None, **_reasoning(reasoning)}
        if calls := [_call(block, block.text) for block in turn.of_kind("call")]:
            message |= {"content": text or None, "tool_calls": calls}
        return message

    def _delta(self, turn: Turn, changes: list[Change]) -> dict[str, Any]:
        added: defaultdict[ContentBlock, str] = defaultdict(str)
        for change in changes:
            added[change.block] += change.text
        opened = {change.block for change in changes if change.action == "open"}
        calls = [
            {"index": turn.of_kind("call").index(block)}
            | (_call(block, text) if block in opened else {"function": {"arguments": text}})
            for block, text in added.items()
            if block.kind == "call" and (text or block in opened)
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
    writer = ChatWriter(body, await service.accept(body.to_job(), client), service)
    return writer.reply(
        service.renderer.ignored_effort_field("reasoning_effort", body.reasoning_effort)
    )

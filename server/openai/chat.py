"""POST /v1/chat/completions."""

from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from ...engine.collect import has_logprobs
from ...engine.request import Event
from ...sampling.errors import InvalidRequestError, check_integer
from ..chat import Conversation
from ..fields import WireModel
from ..service import CurrentService, Job
from .body import OpenAIBody
from .logprobs import chat_logprobs
from .writer import OpenAIWriter

router = APIRouter()


class ContentPart(WireModel):
    type: str = Field(description="Only text is supported.")
    text: str | None = Field(None, description="The part's text.")


class Message(WireModel):
    role: Literal["system", "developer", "user", "assistant"] = Field(description="Who speaks.")
    content: str | list[ContentPart] | None = Field(None, description="Text, or text parts.")
    name: str | None = Field(None, description="The speaker's name, for templates that show it.")

    def for_template(self, path: str) -> dict[str, Any]:
        for name in "tool_calls", "function_call", "audio":
            if (self.model_extra or {}).get(name):
                raise InvalidRequestError(f"{path}.{name}", f"{path}.{name} is not supported")
        if self.content is None and self.role != "assistant":
            raise InvalidRequestError(f"{path}.content", f"{path}.content is required")
        text = self.content or ""
        if isinstance(text, list):
            text = "\n".join(_text_of(part, f"{path}.content[{i}]") for i, part in enumerate(text))
        return {"role": self.role, "content": text} | ({"name": self.name} if self.name else {})


def _text_of(part: ContentPart, path: str) -> str:
    if part.type != "text":
        raise InvalidRequestError(path, f"{path}: only text is supported, not {part.type[:40]!r}")
    if part.text is None:
        raise InvalidRequestError(f"{path}.text", f"{path}.text is required")
    return part.text


class ChatBody(OpenAIBody):
    messages: list[Message] = Field(min_length=1, description="The conversation so far.")
    max_completion_tokens: int | None = Field(None, description="As max_tokens, and ahead of it.")
    logprobs: bool | None = Field(None, description="Report each token's logprob.")
    top_logprobs: int | None = Field(None, description="Alternatives for each token, 0 to 20.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Template variables.")
    add_generation_prompt: bool | None = Field(None, description="Open an assistant's turn.")
    continue_final_message: bool | None = Field(None, description="Go on with the last turn.")

    def to_job(self) -> Job:
        self.refuse_what_we_lack()
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        if (max_tokens := getattr(self, limit)) is not None:
            check_integer(limit, max_tokens, 1)
        options: dict[str, Any] = {"max_tokens": max_tokens, "top_logprobs": self._alternatives()}
        spelling, options["structured_outputs"] = self.constraint()
        return Job(
            model=self.model,
            prompts=[self._conversation()],
            options=self.sampling_options() | options,
            wire_names={"prompt": "messages", "max_tokens": limit, "structured_outputs": spelling},
        )

    def _alternatives(self) -> int | None:
        if self.logprobs:
            return self.top_logprobs or 0
        if self.top_logprobs:
            raise InvalidRequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        return self.top_logprobs if self.logprobs is None else None

    def _conversation(self) -> Conversation:
        goes_on = bool(self.continue_final_message)
        if goes_on and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise InvalidRequestError("continue_final_message", message)
        return Conversation(
            [message.for_template(f"messages[{i}]") for i, message in enumerate(self.messages)],
            self.chat_template_kwargs or {},
            open_new_turn=not goes_on and self.add_generation_prompt is not False,
            continue_last_turn=goes_on,
        )


class ChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    # The openai SDK counts the logprobs of a choice's first chunk twice, so that chunk has none.
    lead_in: ClassVar = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def opening(self) -> dict[str, Any]:
        (request,) = self.prompt_index
        return self.prompt_fields(request)

    def content(self, events: list[Event], first: bool) -> dict[str, Any]:
        text = "".join(event.text for event in events)
        logprobs = None
        if has_logprobs(events):
            logprobs = self.or_null(lambda: chat_logprobs(events, self.speller))
        if self.wire.stream:
            return {"delta": {"content": text}, "logprobs": logprobs}
        message = {"role": "assistant", "content": text, "refusal": None}
        return {"message": message, "logprobs": logprobs}


@router.post("/chat/completions")
async def create_chat_completion(body: ChatBody, service: CurrentService) -> Response:
    return ChatWriter(body, await service.accept(body.to_job()), service).reply()

"""POST /tokenize and /detokenize, in vLLM's form. They take chat's messages, so they live here."""

import fastapi
from fastapi import APIRouter, Response
from pydantic import Field

from ....engine.chat.limits import MAX_MESSAGES
from ....sampling.checks import check_token_ids
from ....sampling.errors import InvalidRequestError
from ...http.bodies import JsonRoute, read_off_loop
from ...http.limits import MAX_COUNTED_TOKENS
from ...http.responses import json_response
from ...protocol.base import WireModel, report_ignored
from ...protocol.prompt_fields import TruncationField
from ...protocol.unsupported import SHAPING_A_PROMPT, refuse_unsupported
from ...service import CurrentService, Job
from .logprobs import token_names
from .messages import ChatMessage, ConversationFields

router = APIRouter(route_class=JsonRoute)


class TokenizeBody(ConversationFields, TruncationField):
    model: str | None = Field(None, description="A name from /v1/models.")
    prompt: str | None = Field(None, description="Text; or send messages.")
    messages: list[ChatMessage] | None = Field(
        None, min_length=1, max_length=MAX_MESSAGES, description="A conversation."
    )
    add_special_tokens: bool | None = Field(None, description="Add BOS to a prompt (default).")
    return_token_strs: bool | None = Field(None, description="Spell each token too.")

    def to_job(self) -> Job:
        refuse_unsupported(self, only=SHAPING_A_PROMPT)
        if self.tools and not self.messages:
            raise InvalidRequestError("tools", "tools need messages")
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("prompt", "send one of prompt and messages")
        if self.messages and self.add_special_tokens:
            message = "add_special_tokens is for a prompt; a chat template adds its own"
            raise InvalidRequestError("add_special_tokens", message)
        return Job(
            model=self.model,
            prompts=[self.conversation(self.messages) if self.messages else self.prompt or ""],
            inputs=self.input_options(add_special_tokens=self.add_special_tokens is not False),
        )


class DetokenizeBody(WireModel):
    model: str | None = Field(None, description="A name from /v1/models.")
    tokens: list[int] = Field(max_length=MAX_COUNTED_TOKENS, description="Token ids.")


@router.post("/tokenize")
async def tokenize(
    body: TokenizeBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """The ids that a generation route would make of this prompt or conversation."""
    tokens = await service.tokenize(await read_off_loop(body.to_job, client), client)
    spelling = map(token_names(service.tokenizer).name, tokens)
    names = await service.off_loop(lambda: [*spelling], client) if body.return_token_strs else None
    content = {"count": len(tokens), "max_model_len": service.info.max_model_len}
    content |= {"tokens": tokens, "token_strs": names}
    return json_response(content, headers=report_ignored(body, body.ignored_tool_fields))


@router.post("/detokenize")
async def detokenize(
    body: DetokenizeBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """The text of these ids, special tokens included."""
    service.model_name(body.model)
    if (tokenizer := service.tokenizer) is None:
        raise InvalidRequestError("tokens", "tokens cannot be spelt: this model has no tokenizer")
    text = await service.off_loop(
        lambda: tokenizer.decode(check_token_ids("tokens", body.tokens, tokenizer.size)), client
    )
    return json_response({"prompt": text}, headers=report_ignored(body))

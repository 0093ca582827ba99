"""The request of /v1/responses."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from .....engine.chat.conversation import Conversation, Message
from .....engine.chat.limits import MAX_MESSAGES
from .....engine.chat.tools import ToolUse
from .....sampling.errors import InvalidRequestError
from .....sampling.params import LogprobsMode
from ....http.limits import MAX_TOOLS
from ....protocol.base import WireModel
from ....protocol.prompt_fields import SPECIAL_TOKENS, TruncationField
from ....protocol.sampling_fields import CommonSamplingFields, option_field, token_limit
from ....protocol.unsupported import refuse_unsupported
from ....service import Job
from .history import History
from .items import Item
from .options import ReasoningOptions, TextOptions
from .store import ResponseStore
from .tools import ToolChoice, WireTool

LOGPROBS = "message.output_text.logprobs"


class ResponsesBody(CommonSamplingFields, TruncationField):
    model: str | None = Field(None, description="A name from /v1/models.")
    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES)] | None = Field(
        None, description="A user's text, or items."
    )
    instructions: str | None = Field(None, description="A system turn, for this response only.")
    previous_response_id: str | None = Field(None, description="Go on from a stored response.")
    store: bool | None = Field(None, description="Keep this response for a while (default).")
    metadata: dict[str, str] | None = Field(None, description="Returned as it is.")
    stream: bool | None = Field(None, description="Send server-sent events as tokens come.")
    max_output_tokens: int | None = Field(None, description="The most to generate, or -1.")
    stop: str | list[str] | None = option_field("stop")
    text: TextOptions | None = Field(None, description="Options for the text.")
    reasoning: ReasoningOptions | None = Field(None, description="Options for reasoning.")
    tools: list[WireTool] | None = Field(
        None, max_length=MAX_TOOLS, description="What the model may call."
    )
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = Field(
        None, description="Whether it must call a tool, and which."
    )
    parallel_tool_calls: bool | None = Field(None, description="Permit several calls (default).")
    include: list[str] | None = Field(None, description=f"{LOGPROBS} adds logprobs.")
    top_logprobs: int | None = option_field("top_logprobs")
    logprobs_mode: LogprobsMode | None = option_field("logprobs_mode")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Template variables.")
    return_token_ids: bool | None = Field(None, description="Add the prompt's and output's ids.")
    truncation: Literal["auto", "disabled"] | None = Field(
        None, description="With auto, the oldest turns are dropped until the rest fit the context."
    )
    allow_special_tokens: bool | None = SPECIAL_TOKENS

    @property
    def effort(self) -> str | None:
        return self.reasoning and self.reasoning.effort

    @property
    def ignored_includes(self) -> list[str]:
        return [f"include.{name}" for name in self.include or () if name != LOGPROBS]

    def history(self, store: ResponseStore) -> History:
        items = self.input
        if isinstance(items, str):
            items = [Item.model_validate({"role": "user", "content": items})]
        return History(self.previous_response_id, items or (), self.tools or (), store)

    def updated_by(self, history: History) -> Self:
        """The request, with the options that the last of its configuration updates set."""
        updates = {
            name: value
            for item in history.settings
            for name in ("reasoning", "text")
            if isinstance(value := getattr(item, name), WireModel)
        }
        return self.model_copy(update=updates)

    def tool_use(self, history: History) -> ToolUse:
        parallel = self.parallel_tool_calls is not False
        return history.toolbox.use(self.tool_choice or "auto", parallel)

    def to_job(self, history: History) -> Job:
        refuse_unsupported(self)
        for name in "tools", "text":  # the reply repeats them
            try:
                json.dumps(self.model_dump(include={name}), allow_nan=False)
            except ValueError:
                message = f"{name} holds NaN or infinity, or is nested too deeply"
                raise InvalidRequestError(name, message) from None
        if not history.messages:
            raise InvalidRequestError("input", "input is empty")
        wants_logprobs = LOGPROBS in (self.include or ()) or self.top_logprobs
        system = [Message("system", self.instructions)] if self.instructions else []
        options = {
            "max_tokens": token_limit("max_output_tokens", self.max_output_tokens),
            "stop": self.stop,
            "top_logprobs": (self.top_logprobs or 0) if wants_logprobs else None,
            "logprobs_mode": self.logprobs_mode,
            "structured_outputs": self.text and self.text.format and self.text.format.constraint(),
        }
        names = {
            "prompt": "input",
            "messages": "input",
            "max_tokens": "max_output_tokens",
            "structured_outputs": "text.format",
        }
        conversation = Conversation(
            [*system, *history.messages],
            self.tool_use(history),
            self.chat_template_kwargs or {},
            effort=self.effort,
            allow_special_tokens=self.allow_special_tokens,
            drop_oldest_turns=self.truncation == "auto",
        )
        return Job(
            model=self.model,
            prompts=[conversation],
            inputs=self.input_options(),
            options=self.sampling_options() | options,
            wire_names=names,
        )

"""The requests of /v1/messages and its count_tokens."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from ....engine.chat.conversation import (
    Conversation,
    Message,
    join_assistant_turns,
)
from ....engine.chat.limits import MAX_MESSAGES
from ....sampling.errors import InvalidRequestError
from ....sampling.params import NO_LIMIT
from ...http.limits import MAX_TOOLS
from ...protocol.base import WireModel, required
from ...protocol.parts import CACHE_CONTROL, Content, read_turn
from ...protocol.prompt_fields import SPECIAL_TOKENS, TruncationField
from ...protocol.sampling_fields import CommonSamplingFields, option_field
from ...protocol.unsupported import SHAPING_A_PROMPT, refuse_unsupported
from ...service import Job
from .tools import TOOL_CHANGES, AnthropicTool, Toolbox, ToolChoice

# Coding agents send it first, changed on each request, so it would defeat the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header"


class Turn(WireModel):
    role: Literal["user", "assistant", "system"] = Field(description="Who speaks.")
    content: Content = Field(None, description="Text, or blocks.")
    clear_at: Literal["never", "next_user_message"] | None = Field(
        None, description="When a system turn stops being shown."
    )

    def to_messages(self, path: str) -> list[Message]:
        if self.role == "user" and "content" not in self.model_fields_set:
            required(None, f"{path}.content")
        messages = read_turn(self.role, self.content, f"{path}.content", TOOL_CHANGES)
        return [message for message in messages if message != Message("system")]


class Thinking(WireModel):
    type: str = Field(description="Any but disabled lets a reasoning model think.")


class OutputFormat(WireModel):
    type: Literal["json_schema"] = Field(description="The kind of output.")
    schema_: dict[str, Any] = Field(alias="schema", description="What the text must satisfy.")


class OutputConfig(WireModel):
    format: OutputFormat | None = Field(None, description="The form of the output.")
    effort: str | None = Field(None, description="For the template.")


class CountBody(TruncationField):
    model: str | None = Field(None, description="A name from /v1/models.")
    messages: list[Turn] = Field(
        min_length=1, max_length=MAX_MESSAGES, description="A last assistant turn is continued."
    )
    system: Content = Field(None, description="The system prompt.")
    tools: list[AnthropicTool] | None = Field(
        None, max_length=MAX_TOOLS, description="What the model may call."
    )
    tool_choice: ToolChoice | None = Field(None, description="Whether it must, and which.")
    thinking: Thinking | None = Field(None, description="Turns reasoning on or off.")
    output_config: OutputConfig | None = Field(None, description="Options for the output.")
    cache_control: dict[str, Any] | None = CACHE_CONTROL
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Template variables.")
    allow_special_tokens: bool | None = SPECIAL_TOKENS

    @property
    def effort(self) -> str | None:
        return self.output_config and self.output_config.effort

    @property
    def hosted_tools(self) -> list[str]:
        return [f"tools.{tool.type}" for tool in self._toolbox.hosted]

    def to_job(self) -> Job:
        refuse_unsupported(self, only=SHAPING_A_PROMPT)
        messages = [Message("system", system)] if (system := self._system()) else []
        messages += join_assistant_turns(self._turns())
        if messages[-1:] == [Message("assistant")]:
            messages.pop()
        prefilled = bool(messages) and messages[-1].role == "assistant" and not messages[-1].calls
        variables: dict[str, Any] = {}
        if self.thinking is not None:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        variables |= self.chat_template_kwargs or {}
        conversation = Conversation(
            messages,
            self._toolbox.tool_use(self.tool_choice),
            variables,
            open_new_turn=not prefilled,
            continue_last_turn=prefilled,
            allow_special_tokens=self.allow_special_tokens,
            effort=self.effort,
        )
        return Job(
            model=self.model,
            prompts=[conversation],
            inputs=self.input_options(clamp_max_tokens=True),
            wire_names={"prompt": "messages"},
        )

    def _system(self) -> str:
        if isinstance(self.system, str):
            is_billed = self.system.startswith(BILLING_HEADER)
            return self.system.partition("\n")[2] if is_billed else self.system
        kept = []
        for index, block in enumerate(self.system or ()):
            text = block.to_text(f"system[{index}]")
            if not text.startswith(BILLING_HEADER):
                kept.append(text)
            elif rest := text.partition("\n")[2]:
                kept.append(rest)
        return "\n".join(kept)

    def _turns(self) -> list[Message]:
        last_user = max((i for i, t in enumerate(self.messages) if t.role == "user"), default=0)
        return [
            message
            for index, turn in enumerate(self.messages)
            if not (
                turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user
            )
            for message in turn.to_messages(f"messages[{index}]")
        ]

    @cached_property
    def _toolbox(self) -> Toolbox:
        toolbox = Toolbox(self.tools or ())
        for i, turn in enumerate(self.messages):
            for j, part in enumerate(turn.content if isinstance(turn.content, list) else ()):
                if part.type in TOOL_CHANGES:
                    toolbox.change(part, f"messages[{i}].content[{j}]")
        return toolbox


class MessagesBody(CountBody, CommonSamplingFields):
    max_tokens: int = Field(
        ge=NO_LIMIT,
        description="The most tokens to generate, cut to the room left; -1 is no limit.",
    )
    stop_sequences: list[str] | None = option_field("stop")
    stream: bool | None = Field(None, description="Send server-sent events as tokens come.")
    output_format: OutputFormat | None = Field(None, description="As output_config.format.")
    metadata: dict[str, Any] | None = Field(None, description="Has no effect.")
    return_token_ids: bool | None = Field(None, description="Add the prompt's and output's ids.")

    def to_job(self) -> Job:
        refuse_unsupported(self)
        job = super().to_job()
        form = (self.output_config and self.output_config.format) or self.output_format
        if form and self.messages[-1].role == "assistant":
            message = "output_config.format cannot go with a prefilled assistant turn"
            raise InvalidRequestError("output_config.format", message)
        options = {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "structured_outputs": form and {"json": form.schema_},
        }
        names = {"stop": "stop_sequences", "structured_outputs": "output_config.format"}
        return replace(
            job,
            options=self.sampling_options() | options,
            wire_names={**job.wire_names, **names},
        )

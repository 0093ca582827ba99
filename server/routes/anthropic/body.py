"""The requests of /v1/messages and its count_tokens."""

import json
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from ....engine.chat.conversation import (
    Call,
    Conversation,
    Message,
    effort_variables,
    join_assistant_turns,
)
from ....engine.chat.limits import MAX_MESSAGES
from ....engine.chat.tools import Tool, ToolUse
from ....engine.inputs.processor import InputOptions
from ....sampling.errors import InvalidRequestError
from ...http.limits import MAX_TOOLS
from ...protocol.base import TextPart, WireModel, join_text, required, text_of
from ...protocol.sampling_fields import CommonSamplingFields, option_field
from ...protocol.unsupported import SHAPING_A_PROMPT, refuse_unsupported
from ...service import Job

# Coding agents send it first, changed on each request, so it would defeat the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header"
_CACHE_CONTROL = Field(None, description="Has no effect: every prefix is cached.")


class TextBlock(TextPart):
    cache_control: dict[str, Any] | None = _CACHE_CONTROL


class Block(TextBlock):
    type: str = Field(description="text, thinking, redacted_thinking, tool_use or tool_result.")
    thinking: str | None = Field(None, description="An assistant's reasoning.")
    signature: str | None = Field(None, description="As it was returned; it is not checked.")
    id: str | None = Field(None, description="A call's id.")
    name: str | None = Field(None, description="The tool that was called.")
    input: dict[str, Any] | None = Field(None, description="A call's arguments.")
    tool_use_id: str | None = Field(None, description="The call that a result answers.")
    content: str | list[TextBlock] | None = Field(None, description="What a tool returned.")
    is_error: bool | None = Field(None, description="The tool failed.")


class Turn(WireModel):
    role: Literal["user", "assistant", "system"] = Field(description="Who speaks.")
    content: str | list[Block] = Field(description="Text, or blocks.")

    def to_messages(self, path: str) -> list[Message]:
        """Each tool result is a message of its own, ahead of the turn's text."""
        if isinstance(self.content, str):
            return [Message(self.role, self.content)]
        results, texts, thoughts, calls = [], [], [], []
        for index, block in enumerate(self.content):
            at = f"{path}.content[{index}]"
            match self.role, block.type:
                case "user", "tool_result":
                    text = "Error: " * bool(block.is_error) + join_text(
                        block.content, f"{at}.content"
                    )
                    call_id = required(block.tool_use_id, f"{at}.tool_use_id")
                    results.append(Message("tool", text, call_id=call_id))
                case "assistant", "tool_use":
                    id, name = required(block.id, f"{at}.id"), required(block.name, f"{at}.name")
                    calls.append(Call(id, name, json.dumps(block.input or {}, ensure_ascii=False)))
                case "assistant", "thinking" | "redacted_thinking":
                    thoughts.append(block.thinking or "")
                case _:
                    texts.append(text_of(block, at))
        own = Message(self.role, "\n".join(texts), reasoning="".join(thoughts), calls=tuple(calls))
        return results if results and not texts else [*results, own]


class AnthropicTool(WireModel):
    type: str | None = Field(None, description="Only custom tools are supported.")
    name: str = Field(description="What the model calls it by.")
    description: str | None = Field(None, description="What it does, for the model.")
    input_schema: dict[str, Any] | None = Field(None, description="A JSON schema of its input.")
    strict: bool | None = Field(None, description="Enforce the schema under tool_choice auto too.")
    cache_control: dict[str, Any] | None = _CACHE_CONTROL

    def to_tool(self, path: str) -> Tool:
        if self.type not in (None, "custom"):
            message = f"{path}: only custom tools are supported, not {self.type[:40]!r}"
            raise InvalidRequestError(path, message)
        schema = required(self.input_schema, f"{path}.input_schema")
        return Tool(self.name, self.description, schema, bool(self.strict))


class ToolChoice(WireModel):
    type: Literal["auto", "any", "tool", "none"] = Field(description="Whether it must call a tool.")
    name: str | None = Field(None, description="Which, for the type tool.")
    disable_parallel_tool_use: bool | None = Field(None, description="At most one call.")


class Thinking(WireModel):
    type: str = Field(description="Any but disabled lets a reasoning model think.")


class OutputFormat(WireModel):
    type: Literal["json_schema"] = Field(description="The kind of output.")
    schema_: dict[str, Any] = Field(alias="schema", description="What the text must satisfy.")


class OutputConfig(WireModel):
    format: OutputFormat | None = Field(None, description="The form of the output.")
    effort: str | None = Field(None, description="For the template.")


class CountBody(WireModel):
    model: str | None = Field(None, description="A name from /v1/models.")
    messages: list[Turn] = Field(
        min_length=1, max_length=MAX_MESSAGES, description="A last assistant turn is continued."
    )
    system: str | list[TextBlock] | None = Field(None, description="The system prompt.")
    tools: list[AnthropicTool] | None = Field(
        None, max_length=MAX_TOOLS, description="What the model may call."
    )
    tool_choice: ToolChoice | None = Field(None, description="Whether it must, and which.")
    thinking: Thinking | None = Field(None, description="Turns reasoning on or off.")
    output_config: OutputConfig | None = Field(None, description="Options for the output.")
    cache_control: dict[str, Any] | None = _CACHE_CONTROL
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Template variables.")

    @property
    def effort(self) -> str | None:
        return self.output_config and self.output_config.effort

    def to_job(self) -> Job:
        refuse_unsupported(self, only=SHAPING_A_PROMPT)
        turns = (turn.to_messages(f"messages[{i}]") for i, turn in enumerate(self.messages))
        messages = [Message("system", system)] if (system := self._system()) else []
        messages += join_assistant_turns([message for turn in turns for message in turn])
        if messages[-1] == Message("assistant"):
            messages.pop()
        prefilled = bool(messages) and messages[-1].role == "assistant" and not messages[-1].calls
        variables = effort_variables(self.effort)
        if self.thinking is not None:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        variables |= self.chat_template_kwargs or {}
        conversation = Conversation(
            messages,
            self._tool_use(),
            variables,
            open_new_turn=not prefilled,
            continue_last_turn=prefilled,
        )
        return Job(model=self.model, prompts=[conversation], wire_names={"prompt": "messages"})

    def _system(self) -> str:
        if isinstance(self.system, str):
            return (
                self.system.partition("\n")[2]
                if self.system.startswith(BILLING_HEADER)
                else self.system
            )
        texts = [text_of(block, f"system[{i}]") for i, block in enumerate(self.system or ())]
        return "\n".join(text for text in texts if not text.startswith(BILLING_HEADER))

    def _tool_use(self) -> ToolUse:
        tools = tuple(tool.to_tool(f"tools[{i}]") for i, tool in enumerate(self.tools or ()))
        if (choice := self.tool_choice) is None:
            return ToolUse(tools)
        return ToolUse(
            tools,
            mode="required" if choice.type in ("any", "tool") else choice.type,
            only=required(choice.name, "tool_choice.name") if choice.type == "tool" else None,
            parallel=not choice.disable_parallel_tool_use,
        )


class MessagesBody(CountBody, CommonSamplingFields):
    max_tokens: int = Field(ge=1, description="The most tokens to generate, cut to the room left.")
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
            inputs=InputOptions(clamp_max_tokens=True),
            wire_names={**job.wire_names, **names},
        )

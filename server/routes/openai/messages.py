"""The fields of a chat request that make up its conversation."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, model_validator

from ....engine.chat.conversation import Call, Conversation, Message, make_call
from ....sampling.errors import InvalidRequestError, invalid
from ...protocol.base import WireModel, join_lines, required
from ...protocol.custom_tools import arguments_of
from ...protocol.loose_content import tool_output
from ...protocol.parts import Content, content_text, read_turn
from ...protocol.prompt_fields import SPECIAL_TOKENS
from .tools import ToolFields

_RESULT_ROLES = ("tool", "function")


class CalledFunction(WireModel):
    name: str = Field(description="The tool's name.")
    arguments: str | dict[str, Any] | list[Any] | None = Field(
        None, description="As JSON text, or as the value itself."
    )


class CalledCustom(WireModel):
    name: str = Field(description="The tool's name.")
    input: str | None = Field(None, description="The text that it was given.")


class ToolCall(WireModel):
    id: str | int | None = Field(None, description="What the tool's message refers to.")
    type: str | None = Field(None, description="function or custom.")
    function: CalledFunction | None = Field(None, description="What was called.")
    custom: CalledCustom | None = Field(None, description="In place of function.")

    def to_call(self, path: str) -> Call:
        if self.custom:
            return make_call(self.id, self.custom.name, arguments_of(self.custom.input or ""), path)
        function = required(self.function, f"{path}.function")
        return make_call(self.id, function.name, function.arguments, path)


class ChatMessage(WireModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"] = Field(
        description="Who speaks. function is the older name of tool."
    )
    content: Content = Field(None, description="Text, or parts. A tool's may be any JSON.")
    name: str | None = Field(None, description="The speaker's name, for templates that show it.")
    refusal: str | None = Field(None, description="An assistant's refusal, read as its text.")
    reasoning_content: str | None = Field(None, description="An assistant's reasoning.")
    reasoning: str | None = Field(None, description="As reasoning_content.")
    thinking_blocks: Content = Field(None, description="As reasoning_content, in litellm's form.")
    tool_calls: list[ToolCall] | None = Field(None, description="An assistant's calls.")
    function_call: CalledFunction | None = Field(None, description="One call, in the older form.")
    tool_call_id: str | int | None = Field(None, description="The call that a tool answers.")

    @model_validator(mode="before")
    @classmethod
    def _with_readable_result(cls, message: Any) -> Any:
        if isinstance(message, dict) and message.get("role") in _RESULT_ROLES:
            return message | {"content": tool_output(message.get("content"))}
        return message

    def to_messages(self, path: str) -> list[Message]:
        if (self.model_extra or {}).get("audio"):
            raise invalid(f"{path}.audio", " is not supported")
        if self.role != "assistant":
            if "content" not in self.model_fields_set:
                required(None, f"{path}.content")
            if self.tool_calls or self.function_call:
                raise invalid(f"{path}.role", " must be assistant in a message that holds calls")
        if self.role in _RESULT_ROLES:
            id = None if self.tool_call_id in (None, "") else str(self.tool_call_id)
            text = content_text(self.content, f"{path}.content")
            return [Message("tool", text, self.name, call_id=id)]
        messages = read_turn(self.role, self.content, f"{path}.content")
        if self.role == "assistant":
            earlier = messages.pop() if messages[-1].role == "assistant" else Message("assistant")
            if (last := self._completed(earlier, path)) != Message("assistant") or not messages:
                messages.append(last)
        if self.name:
            return [replace(m, name=self.name) if m.role == self.role else m for m in messages]
        return messages

    def _completed(self, message: Message, path: str) -> Message:
        """Adds the fields beside the content. Frameworks often repeat one thing in two places."""
        calls = [c.to_call(f"{path}.tool_calls[{i}]") for i, c in enumerate(self.tool_calls or ())]
        if self.function_call and not calls:
            function = self.function_call
            calls = [make_call(None, function.name, function.arguments, path)]
        ids = {call.id for call in calls}
        blocks = content_text(self.thinking_blocks, f"{path}.thinking_blocks")
        thoughts = self.reasoning_content, self.reasoning, blocks, message.reasoning
        distinct = {"".join(text.split()): text for text in reversed(thoughts) if text}
        return replace(
            message,
            text=join_lines(*dict.fromkeys([message.text, self.refusal])),
            reasoning=join_lines(*reversed(distinct.values())),
            calls=(*(call for call in message.calls if call.id not in ids), *calls),
        )


class ConversationFields(ToolFields):
    reasoning_effort: str | None = Field(None, description="For the template; none is no thinking.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Template variables.")
    add_generation_prompt: bool | None = Field(None, description="Open an assistant's turn.")
    continue_final_message: bool | None = Field(None, description="Go on with the last turn.")
    allow_special_tokens: bool | None = SPECIAL_TOKENS

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        goes_on = bool(self.continue_final_message)
        if goes_on and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise InvalidRequestError("continue_final_message", message)
        return Conversation(
            [
                each
                for i, sent in enumerate(messages)
                for each in sent.to_messages(f"messages[{i}]")
            ],
            self.tool_use(),
            self.chat_template_kwargs or {},
            open_new_turn=not goes_on and self.add_generation_prompt is not False,
            continue_last_turn=goes_on,
            allow_special_tokens=self.allow_special_tokens,
            effort=self.reasoning_effort,
        )

"""The fields of a chat request that make up its conversation."""

from typing import Any, Literal

from pydantic import Field

from ....engine.chat.conversation import Call, Conversation, Message, effort_variables
from ....engine.chat.tools import Tool, ToolUse
from ....sampling.errors import InvalidRequestError
from ...http.limits import MAX_TOOLS
from ...protocol.base import TextPart, WireModel, join_text, required


class CalledFunction(WireModel):
    name: str = Field(description="The tool's name.")
    arguments: str = Field(description="As JSON text.")


class ToolCall(WireModel):
    id: str = Field(description="What the tool's message refers to.")
    type: Literal["function"] | None = Field(None, description="Only functions are supported.")
    function: CalledFunction = Field(description="What was called.")


class ChatMessage(WireModel):
    role: Literal["system", "developer", "user", "assistant", "tool"] = Field(
        description="Who speaks."
    )
    content: str | list[TextPart] | None = Field(None, description="Text, or text parts.")
    name: str | None = Field(None, description="The speaker's name, for templates that show it.")
    reasoning_content: str | None = Field(None, description="An assistant's reasoning.")
    reasoning: str | None = Field(None, description="As reasoning_content.")
    tool_calls: list[ToolCall] | None = Field(None, description="An assistant's calls.")
    tool_call_id: str | None = Field(None, description="The call that a tool's message answers.")

    def to_message(self, path: str) -> Message:
        for name in "function_call", "audio":
            if (self.model_extra or {}).get(name):
                raise InvalidRequestError(f"{path}.{name}", f"{path}.{name} is not supported")
        if self.role != "assistant":
            required(self.content, f"{path}.content")
        return Message(
            self.role,
            join_text(self.content, f"{path}.content"),
            self.name,
            self.reasoning_content or self.reasoning or "",
            tuple(Call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or ()),
            self.tool_call_id,
        )


class Function(WireModel):
    name: str = Field(description="What the model calls it by.")
    description: str | None = Field(None, description="What it does, for the model.")
    parameters: dict[str, Any] | None = Field(None, description="A JSON schema of its arguments.")
    strict: bool | None = Field(None, description="Enforce the schema under tool_choice auto too.")


class ChatTool(WireModel):
    type: Literal["function"] = Field(description="Only functions are supported.")
    function: Function = Field(description="The tool; in tool_choice, its name alone.")


class ConversationFields(WireModel):
    tools: list[ChatTool] | None = Field(
        None, max_length=MAX_TOOLS, description="What the model may call."
    )
    tool_choice: Literal["none", "auto", "required"] | ChatTool | None = Field(
        None, description="Whether it must call a tool, and which."
    )
    parallel_tool_calls: bool | None = Field(None, description="Permit several calls (default).")
    reasoning_effort: str | None = Field(None, description="For the template; none is no thinking.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Template variables.")
    add_generation_prompt: bool | None = Field(None, description="Open an assistant's turn.")
    continue_final_message: bool | None = Field(None, description="Go on with the last turn.")

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        goes_on = bool(self.continue_final_message)
        if goes_on and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise InvalidRequestError("continue_final_message", message)
        functions = [tool.function for tool in self.tools or ()]
        choice = self.tool_choice or "auto"
        return Conversation(
            [message.to_message(f"messages[{i}]") for i, message in enumerate(messages)],
            ToolUse(
                tuple(Tool(f.name, f.description, f.parameters, bool(f.strict)) for f in functions),
                mode="required" if isinstance(choice, ChatTool) else choice,
                only=choice.function.name if isinstance(choice, ChatTool) else None,
                parallel=self.parallel_tool_calls is not False,
            ),
            effort_variables(self.reasoning_effort) | (self.chat_template_kwargs or {}),
            open_new_turn=not goes_on and self.add_generation_prompt is not False,
            continue_last_turn=goes_on,
        )

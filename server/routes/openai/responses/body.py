"""The request of /v1/responses."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from .....engine.chat.conversation import (
    Call,
    Conversation,
    Message,
    effort_variables,
    join_assistant_turns,
)
from .....engine.chat.limits import MAX_MESSAGES
from .....engine.chat.tools import Tool, ToolUse
from .....sampling.checks import check_integer
from .....sampling.errors import InvalidRequestError
from .....sampling.params import LogprobsMode
from ....http.limits import MAX_TOOLS
from ....http.responses import to_json
from ....protocol.base import TextPart, WireModel, join_text, required
from ....protocol.sampling_fields import CommonSamplingFields, option_field
from ....protocol.unsupported import refuse_unsupported
from ....service import Job

LOGPROBS = "message.output_text.logprobs"


class Item(WireModel):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] | None = Field(
        None, description="A message, if left out."
    )
    role: Literal["system", "developer", "user", "assistant"] | None = Field(
        None, description="Who speaks a message."
    )
    content: str | list[TextPart] | None = Field(None, description="Of a message or reasoning.")
    summary: list[TextPart] | None = Field(None, description="Of reasoning that has no content.")
    call_id: str | None = Field(None, description="Ties a call to its output.")
    name: str | None = Field(None, description="The tool that was called.")
    arguments: str | None = Field(None, description="A call's, as JSON text.")
    output: str | list[TextPart] | None = Field(None, description="What a tool returned.")
    id: str | None = Field(None, description="As it was returned; it has no effect.")
    status: str | None = Field(None, description="As it was returned; it has no effect.")

    def to_message(self, path: str) -> Message:
        def need(name: str) -> Any:
            return required(getattr(self, name), f"{path}.{name}")

        match self.type:
            case "function_call":
                call = Call(need("call_id"), need("name"), need("arguments"))
                return Message("assistant", calls=(call,))
            case "function_call_output":
                text = join_text(need("output"), f"{path}.output")
                return Message("tool", text, call_id=need("call_id"))
            case "reasoning":
                text = join_text(self.content or self.summary, f"{path}.content")
                return Message("assistant", reasoning=text)
            case _:
                return Message(need("role"), join_text(need("content"), f"{path}.content"))


class FunctionTool(WireModel):
    type: str = Field(description="Only function is supported.")
    name: str | None = Field(None, description="What the model calls it by.")
    description: str | None = Field(None, description="What it does, for the model.")
    parameters: dict[str, Any] | None = Field(None, description="A JSON schema of its arguments.")
    strict: bool | None = Field(None, description="Enforce the schema under tool_choice auto too.")

    def to_tool(self, path: str) -> Tool:
        if self.type != "function":
            message = f"{path}: only function tools are supported, not {self.type[:40]!r}"
            raise InvalidRequestError(path, message)
        name = required(self.name, f"{path}.name")
        return Tool(name, self.description, self.parameters, bool(self.strict))


class TextFormat(WireModel):
    type: Literal["text", "json_object", "json_schema"] = Field(description="The kind of output.")
    schema_: dict[str, Any] | None = Field(None, alias="schema", description="For json_schema.")
    name: str | None = Field(None, description="A label; the model does not see it.")
    description: str | None = Field(None, description="A label; the model does not see it.")
    strict: bool | None = Field(None, description="The schema is enforced either way.")

    def constraint(self) -> dict[str, Any]:
        if self.type == "json_schema":
            return {"json": required(self.schema_, "text.format.schema")}
        if self.schema_ is not None:
            message = f"text.format.schema does not go with the type {self.type}"
            raise InvalidRequestError("text.format.schema", message)
        return {"json_object": True} if self.type == "json_object" else {}


class TextOptions(WireModel):
    format: TextFormat | None = Field(None, description="The form of the output.")


class ReasoningOptions(WireModel):
    effort: str | None = Field(None, description="For the template; none is no thinking.")


class ResponsesBody(CommonSamplingFields):
    model: str | None = Field(None, description="A name from /v1/models.")
    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES)] | None = Field(
        None, description="A user's text, or items."
    )
    instructions: str | None = Field(None, description="A system turn, for this response only.")
    previous_response_id: str | None = Field(None, description="Go on from a stored response.")
    store: bool | None = Field(None, description="Keep this response for a while (default).")
    metadata: dict[str, str] | None = Field(None, description="Returned as it is.")
    stream: bool | None = Field(None, description="Send server-sent events as tokens come.")
    max_output_tokens: int | None = Field(None, description="The most tokens to generate.")
    stop: str | list[str] | None = option_field("stop")
    text: TextOptions | None = Field(None, description="Options for the text.")
    reasoning: ReasoningOptions | None = Field(None, description="Options for reasoning.")
    tools: list[FunctionTool] | None = Field(
        None, max_length=MAX_TOOLS, description="What the model may call."
    )
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | None = Field(
        None, description="Whether it must call a tool, and which."
    )
    parallel_tool_calls: bool | None = Field(None, description="Permit several calls (default).")
    include: list[str] | None = Field(None, description=f"{LOGPROBS} adds logprobs.")
    top_logprobs: int | None = option_field("top_logprobs")
    logprobs_mode: LogprobsMode | None = option_field("logprobs_mode")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Template variables.")
    return_token_ids: bool | None = Field(None, description="Add the prompt's and output's ids.")

    @property
    def effort(self) -> str | None:
        return self.reasoning and self.reasoning.effort

    def new_messages(self) -> list[Message]:
        if isinstance(self.input, str):
            return [Message("user", self.input)]
        return join_assistant_turns(
            [item.to_message(f"input[{i}]") for i, item in enumerate(self.input or ())]
        )

    def tool_use(self) -> ToolUse:
        choice = self.tool_choice or "auto"
        return ToolUse(
            tuple(tool.to_tool(f"tools[{i}]") for i, tool in enumerate(self.tools or ())),
            mode="required" if isinstance(choice, FunctionTool) else choice,
            only=choice.to_tool("tool_choice").name if isinstance(choice, FunctionTool) else None,
            parallel=self.parallel_tool_calls is not False,
        )

    def to_job(self, history: Sequence[Message]) -> Job:
        refuse_unsupported(self)
        for name in "tools", "text":  # the reply repeats them
            try:
                to_json(self.model_dump(include={name}))
            except ValueError:
                message = f"{name} holds NaN or infinity, or is nested too deeply"
                raise InvalidRequestError(name, message) from None
        if not history:
            raise InvalidRequestError("input", "input is empty")
        if self.max_output_tokens is not None:
            check_integer("max_output_tokens", self.max_output_tokens, 1)
        wants_logprobs = LOGPROBS in (self.include or ()) or self.top_logprobs
        system = [Message("system", self.instructions)] if self.instructions else []
        variables = effort_variables(self.effort) | (self.chat_template_kwargs or {})
        options = {
            "max_tokens": self.max_output_tokens,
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
        return Job(
            model=self.model,
            prompts=[Conversation([*system, *history], self.tool_use(), variables)],
            options=self.sampling_options() | options,
            wire_names=names,
        )

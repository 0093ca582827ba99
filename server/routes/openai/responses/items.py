"""An item of the input of /v1/responses, and the messages that it stands for."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, field_validator

from .....engine.chat.conversation import Message, json_text, make_call
from .....sampling.errors import invalid
from ....http.limits import MAX_TOOLS
from ....protocol.base import WireModel, join_lines, required
from ....protocol.custom_tools import arguments_of
from ....protocol.loose_content import tool_output
from ....protocol.parts import Content, Role, content_text, read_turn
from .options import ReasoningOptions, TextOptions
from .tools import Toolbox, WireTool

# Calls of the tools that OpenAI defines, with the field of their arguments. The client ran these,
# and their results are items of their own.
_CLIENTS_CALLS = {
    "apply_patch_call": "operation",
    "clock_call": "arguments",
    "local_shell_call": "action",
    "program": "code",
    "shell_call": "action",
    "tool_search_call": "arguments",
}
_RESULTS = {
    *(f"{kind}_output" for kind in _CLIENTS_CALLS.keys() - {"tool_search_call"}),
    "tool_search_output",
    "function_call_output",
    "custom_tool_call_output",
}
# A server ran these, so one item has the fields of both the arguments and the result.
_HOSTED_CALLS = {
    "code_interpreter_call": ("code", "outputs"),
    "file_search_call": ("queries", "results"),
    "mcp_call": ("arguments", "output"),
    "web_search_call": ("action", "results"),
}
_ROLES_OF_PARTS: dict[str, Role] = {"input_text": "user", "output_text": "assistant"}
_TEXTLESS = (
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
    "reasoning_deadline",
)
_MESSAGES = ("message", *_ROLES_OF_PARTS)
# Each field that holds words, with the kinds of item that read it.
_READ_BY = {
    "content": {*_MESSAGES, "agent_message", "reasoning", *_RESULTS},
    "text": {*_MESSAGES, "reasoning", "configuration_update"},
    "reasoning": {*_MESSAGES, "configuration_update"},
    "summary": {"reasoning"},
    "input": {"function_call", "custom_tool_call"},
    "arguments": {"function_call", "mcp_call", *_CLIENTS_CALLS},
    "output": {"mcp_call", *_RESULTS},
    "result": _RESULTS,
    "error": {*_HOSTED_CALLS, *_RESULTS},
}


class Item(WireModel):
    type: str | None = Field(None, description="If left out, a message or a reference.")
    role: Literal["system", "developer", "user", "assistant"] | None = Field(
        None, description="Who speaks a message."
    )
    content: Content = Field(None, description="Of a message or reasoning.")
    summary: Content = Field(None, description="Of reasoning with no content.")
    call_id: str | None = Field(None, description="Ties a call to its output.")
    name: str | None = Field(None, description="The tool that was called.")
    namespace: str | None = Field(None, description="The namespace of that tool.")
    arguments: str | None = Field(None, description="A call's, as JSON text or as its value.")
    input: str | None = Field(None, description="A custom call's.")
    output: Content = Field(None, description="A tool's text, or any JSON.")
    id: str | None = Field(None, description="What a reference refers to; otherwise of no effect.")
    status: str | None = Field(None, description="As it was returned.")
    tools: list[WireTool] | None = Field(
        None, max_length=MAX_TOOLS, description="Tools that the item adds to the request's."
    )
    reasoning: ReasoningOptions | str | None = Field(
        None, description="A configuration update's options, or an assistant's reasoning."
    )
    text: TextOptions | str | None = Field(
        None, description="A configuration update's options, or a message's text."
    )
    action: Any = Field(None, description="Of a shell or web search call.")
    operation: Any = Field(None, description="Of an apply_patch call.")
    code: Any = Field(None, description="Of a code interpreter call or a program.")
    queries: Any = Field(None, description="Of a file search call.")
    results: Any = Field(None, description="Of a search call.")
    outputs: Any = Field(None, description="Of a code interpreter call.")
    result: Any = Field(None, description="Of a program.")
    error: Any = Field(None, description="Of an MCP call, or beside a tool's output.")
    current_time: str | None = Field(None, description="Of a reminder of the time.")

    @field_validator("arguments", "input", "call_id", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return None if value is None else json_text(value)

    @field_validator("output", mode="before")
    @classmethod
    def _as_parts_or_text(cls, value: Any) -> Any:
        return tool_output(value)

    @field_validator("tools", mode="before")
    @classmethod
    def _without_listings(cls, value: Any) -> Any:
        """An MCP server's listing has its own form of tool, and only a host could run those."""
        match value:
            case [{"input_schema": _}, *_]:
                return None
            case dict():
                raise ValueError("changes of tools are not supported; send the whole list in tools")
            case _:
                return value

    @property
    def kind(self) -> str:
        is_bare = self.id is not None and self.role is None and self.content is None
        return self.type or ("item_reference" if is_bare else "message")

    @property
    def sets_options(self) -> bool:
        """Whether it bears on the rest of the conversation, beyond what it says."""
        return self.kind in ("additional_tools", "tool_search_output", "configuration_update")

    def unread_fields(self) -> list[str]:
        given = (name for name in self.model_fields_set & _READ_BY.keys() if getattr(self, name))
        return super().unread_fields() + sorted(n for n in given if self.kind not in _READ_BY[n])

    def to_messages(self, path: str, toolbox: Toolbox) -> list[Message] | None:
        """Returns `None` for the trace of a hosted tool, where it holds no result in text."""
        match kind := self.kind:
            case "message" | "input_text" | "output_text":
                return self._message(path)
            case "agent_message":
                return [self._agent_message(path)]
            case "reasoning":
                field = "content" if self.content else "summary"
                text = content_text(getattr(self, field), f"{path}.{field}")
                text = text or (self.text if isinstance(self.text, str) else "")
                return [Message("assistant", reasoning=text)] * bool(text)
            case "function_call" | "custom_tool_call":
                call_id = required(self.call_id or self.id, f"{path}.call_id")
                name = toolbox.flat_name(self.namespace, required(self.name, f"{path}.name"))
                is_custom = kind == "custom_tool_call"
                arguments = self.arguments or self.input
                arguments = arguments_of(self.input or "") if is_custom else arguments
                return [Message("assistant", calls=(make_call(call_id, name, arguments, path),))]
            case "current_time_reminder":
                time = required(self.current_time, f"{path}.current_time")
                return [Message("developer", f"The current time is {time}.")]
            case "additional_tools" | "configuration_update":
                return []
            case _ if kind in _RESULTS:
                return [self._result(path, toolbox)]
            case _ if kind in _CLIENTS_CALLS:
                return [self._built_in_call(_CLIENTS_CALLS[kind], path)]
            case _ if kind in _HOSTED_CALLS:
                return self._hosted_call(*_HOSTED_CALLS[kind], path)
            case _ if kind in _TEXTLESS or kind.endswith(("_call", "_call_output")):
                return None
            case "compaction" | "compaction_trigger":
                reason = ": this server neither makes nor reads compactions; send the turns as text"
                raise invalid(path, reason)
            case _:
                raise invalid(f"{path}.type", f" is {kind[:40]!r}, which is no known kind of item")

    def _message(self, path: str) -> list[Message]:
        content = self.text if self.content is None and isinstance(self.text, str) else self.content
        role = self.role or _ROLES_OF_PARTS.get(self.kind)
        if role is None:
            raise invalid(f"{path}.role", " is required")
        if (self.model_extra or {}).get("tool_calls"):
            raise invalid(f"{path}.tool_calls", " is chat's spelling; send function_call items")
        if role != "assistant":
            required(content, f"{path}.content")
        first, *rest = read_turn(role, content, f"{path}.content")
        if role == "assistant" and isinstance(self.reasoning, str) and not first.reasoning:
            first = replace(first, reasoning=self.reasoning)
        return [first, *rest]

    def _agent_message(self, path: str) -> Message:
        """What one of Codex's agents tells another.

        Codex labels the words as encrypted, as OpenAI's are, but ours are as the model wrote them.
        """
        texts = [self.content] if isinstance(self.content, str) else []
        for index, part in enumerate(self.content if isinstance(self.content, list) else ()):
            words = (part.model_extra or {}).pop("encrypted_content", None)
            texts.append(
                words if isinstance(words, str) else part.to_text(f"{path}.content[{index}]")
            )
        return Message("user", "\n".join(texts))

    def _result(self, path: str, toolbox: Toolbox) -> Message:
        found = [
            toolbox.flat_name(tool.name if tool.tools else None, inner.name or inner.type)
            for tool in self.tools or ()
            for inner in tool.tools or [tool]
        ]
        text = "Error: " * (self.status == "failed") + join_lines(
            content_text(self.content if self.output is None else self.output, f"{path}.output"),
            *(json_text(each) for each in (self.result, self.error) if each is not None),
            *found,
        )
        name = self.name and toolbox.flat_name(self.namespace, self.name)
        return Message("tool", text, None if self.call_id else name, call_id=self._call_id)

    def _built_in_call(self, field: str, path: str) -> Message:
        value = getattr(self, field)
        if field != "arguments":
            value = value if isinstance(value, dict) else {field: value}
        name = self.name or self.kind.removesuffix("_call")
        return Message("assistant", calls=(make_call(self._call_id, name, value, path),))

    def _hosted_call(self, asked: str, answered: str, path: str) -> list[Message] | None:
        result = getattr(self, answered)
        if answered == "output":
            result = content_text(result, f"{path}.output")
        elif answered == "outputs" and isinstance(result, list):  # an image may be a long data URL
            result = [r for r in result if not (isinstance(r, dict) and r.get("type") == "image")]
        if not (text := join_lines(*(json_text(each) for each in (result, self.error) if each))):
            return None
        call = self._built_in_call(asked, path)
        return [call, Message("tool", text, call_id=call.calls[0].id)]

    @property
    def _call_id(self) -> str | None:
        """A hosted call, and the output of a local shell, have only an id."""
        has_only_id = self.kind in (*_HOSTED_CALLS, "local_shell_call_output")
        return self.call_id or (self.id if has_only_id else None)

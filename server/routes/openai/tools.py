"""The tools of a chat request, and its tool choice."""

from typing import Any, Literal

from pydantic import Field

from ....engine.chat.tools import Tool, ToolUse
from ....sampling.errors import invalid
from ...http.limits import MAX_TOOLS
from ...protocol.base import WireModel, required
from ...protocol.custom_tools import InputFormat, custom_tool


class Function(WireModel):
    name: str = Field(description="What the model calls it by.")
    description: str | None = Field(None, description="What it does, for the model.")
    parameters: dict[str, Any] | None = Field(None, description="A JSON schema of its arguments.")
    strict: bool | None = Field(None, description="Enforce the schema under tool_choice auto too.")


class Custom(WireModel):
    name: str = Field(description="What the model calls it by.")
    description: str | None = Field(None, description="What it does, for the model.")
    format: InputFormat | None = Field(None, description="The form of its input.")


class ChatTool(WireModel):
    type: str | None = Field(None, description="function or custom; hosted tools are passed over.")
    function: Function | None = Field(None, description="A tool that takes JSON.")
    custom: Custom | None = Field(None, description="A tool that takes free text.")

    @property
    def is_hosted(self) -> bool:
        return self.type not in (None, "function", "custom") and not (self.function or self.custom)

    def to_tool(self, path: str) -> Tool:
        if self.type == "custom" or self.custom:
            tool = required(self.custom, f"{path}.custom")
            return custom_tool(tool.name, tool.description, tool.format, f"{path}.custom.format")
        function = required(self.function, f"{path}.function")
        return Tool(function.name, function.description, function.parameters, bool(function.strict))


class Reference(ChatTool):
    name: str | None = Field(None, description="As function.name.")

    def to_name(self, path: str) -> str:
        return self.name or self.to_tool(path).name


class AllowedTools(WireModel):
    mode: Literal["auto", "required"] = Field("auto", description="Whether it must call one.")
    tools: list[Reference] = Field(max_length=MAX_TOOLS, description="Those that it may call.")


class ToolChoice(Reference):
    type: str | None = Field(None, description="function, custom or allowed_tools.")
    allowed_tools: AllowedTools | None = Field(None, description="All tools are still shown.")


class ToolFields(WireModel):
    tools: list[ChatTool] | None = Field(
        None, max_length=MAX_TOOLS, description="What the model may call."
    )
    tool_choice: Literal["none", "auto", "required", "any"] | ToolChoice | None = Field(
        None, description="Whether it must call a tool, and which. any is as required."
    )
    parallel_tool_calls: bool | None = Field(None, description="Permit several calls (default).")

    @property
    def custom_names(self) -> set[str]:
        return {tool.custom.name for tool in self.tools or () if tool.custom}

    @property
    def ignored_tool_fields(self) -> list[str]:
        tools = self.tools or ()
        forms = [tool.custom.format for tool in tools if tool.custom and tool.custom.format]
        lark = ["tools.custom.format"] * any(form.is_lark for form in forms)
        return [f"tools.{tool.type}" for tool in tools if tool.is_hosted] + lark

    def tool_use(self) -> ToolUse:
        declared = enumerate(self.tools or ())
        tools = tuple(tool.to_tool(f"tools[{i}]") for i, tool in declared if not tool.is_hosted)
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return ToolUse(tools, "required" if choice == "any" else choice, parallel=parallel)
        if choice.type == "allowed_tools":
            allowed = required(choice.allowed_tools, path := "tool_choice.allowed_tools")
            names = frozenset(
                tool.to_name(f"{path}.tools[{i}]")
                for i, tool in enumerate(allowed.tools)
                if not tool.is_hosted
            )
            return ToolUse(tools, allowed.mode, parallel=parallel, allowed=names)
        if choice.is_hosted:
            raise invalid("tool_choice", " must have the type function, custom or allowed_tools")
        return ToolUse(tools, "required", choice.to_name("tool_choice"), parallel)

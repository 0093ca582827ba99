"""The tools of /v1/responses, and how they become the flat list of functions that a model sees."""

import reprlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import Field, model_validator

from .....engine.chat.tools import Tool, ToolUse
from .....sampling.errors import InvalidRequestError, invalid
from ....http.limits import MAX_TOOLS
from ....protocol.base import WireModel, join_lines, required
from ....protocol.custom_tools import InputFormat, custom_tool

_ECHOED = {
    "function": ("type", "name", "description", "parameters", "strict"),
    "custom": ("type", "name", "description", "format"),
    "tool_search": ("type", "description", "parameters", "execution"),
}


class SingleTool(WireModel):
    type: str = Field(description="function, custom or namespace. Hosted tools are passed over.")
    name: str | None = Field(None, description="What the model calls it by.")
    description: str | None = Field(None, description="What it does, for the model.")
    parameters: dict[str, Any] | None = Field(None, description="A JSON schema of its arguments.")
    strict: bool | None = Field(None, description="Enforce the schema under tool_choice auto too.")
    format: InputFormat | None = Field(None, description="The form of a custom tool's input.")
    execution: str | None = Field(None, description="A tool_search is offered if this is client.")

    @model_validator(mode="before")
    @classmethod
    def _from_chats_nesting(cls, value: Any) -> Any:
        match value:
            case {"type": "function", "function": dict(inner), **rest}:
                return inner | rest | {"type": "function"}
            case _:
                return value

    def echo(self) -> dict[str, Any]:
        fields = set(_ECHOED[self.type])
        return self.model_dump(include=fields, exclude_none=self.type != "function")


class WireTool(SingleTool):
    tools: list[SingleTool] | None = Field(None, max_length=MAX_TOOLS, description="A namespace's.")

    @property
    def is_hosted(self) -> bool:
        """A tool with a name and parameters is a function whose type is misspelt."""
        if self.type == "tool_search":
            return self.execution != "client"
        is_ours = self.type in (*_ECHOED, "namespace")
        return not is_ours and (self.name is None or self.parameters is None)

    def echo(self) -> dict[str, Any]:
        if self.type != "namespace":
            return super().echo()
        head = {"type": self.type, "name": self.name, "description": self.description or ""}
        return head | {"tools": [tool.echo() for tool in self.tools or ()]}


class NamedTool(WireTool):
    namespace: str | None = Field(None, description="The namespace that holds the tool.")


class ToolChoice(NamedTool):
    type: str = Field(description="function, custom, namespace or allowed_tools.")
    mode: Literal["auto", "required"] | None = Field(None, description="For allowed_tools.")
    tools: list[NamedTool] | None = Field(  # pyright: ignore[reportIncompatibleVariableOverride]
        None, max_length=MAX_TOOLS, description="For allowed_tools: those that may be called."
    )

    def echo(self) -> dict[str, Any]:
        fields = {"type": True, "name": True, "namespace": True}
        if self.type != "allowed_tools":
            return self.model_dump(include=fields, exclude_none=True)
        tools = [tool.model_dump(include=fields, exclude_none=True) for tool in self.tools or ()]
        return {"type": self.type, "mode": self.mode or "auto", "tools": tools}


class Address(NamedTuple):
    """How the client knows a tool."""

    namespace: str | None
    name: str

    @property
    def joined(self) -> str:
        """Models have seen tools of MCP servers named in this way."""
        if not self.namespace or self.namespace == "functions":  # OpenAI's default namespace
            return self.name
        return f"{self.namespace.removesuffix('__')}__{self.name}"


class Toolbox:
    """Gives each tool a flat name for the model, and finds the client's name for it again."""

    def __init__(self, listed: Iterable[WireTool], added: Iterable[tuple[str, WireTool]]) -> None:
        """`added` come from the input, with their paths. They may redefine a tool."""
        self.ignored: list[str] = []
        self._tools: dict[Address, Tool] = {}
        self._types: dict[Address, str] = {}
        for index, tool in enumerate(listed):
            self._add(tool, f"tools[{index}]", may_redefine=False)
        for path, tool in added:
            self._add(tool, path, may_redefine=True)
        # A tool outside any namespace always keeps its own name.
        self._addresses = {a.name: a for a in self._tools if not a.namespace}
        for address in (a for a in self._tools if a.namespace):
            flat, count = address.joined, 1
            while flat in self._addresses:
                flat = f"{address.joined}_{(count := count + 1)}"
            self._addresses[flat] = address
        self._flat_names = {address: flat for flat, address in self._addresses.items()}
        self._by_own_name: dict[str, list[str]] = {}
        for address, flat in self._flat_names.items():
            self._by_own_name.setdefault(address.name, []).append(flat)

    def address(self, flat_name: str) -> Address:
        return self._addresses[flat_name]

    def type_of(self, flat_name: str) -> str:
        return self._types[self._addresses[flat_name]]

    def flat_name(self, namespace: str | None, name: str) -> str:
        """Some clients drop the namespace, which is not needed if only one tool has the name."""
        address = Address(namespace or None, name)
        if address in self._flat_names:
            return self._flat_names[address]
        namesakes = () if namespace else self._by_own_name.get(name, ())
        return namesakes[0] if len(namesakes) == 1 else address.joined

    def use(
        self, choice: Literal["none", "auto", "required"] | ToolChoice, parallel: bool
    ) -> ToolUse:
        tools = tuple(replace(tool, name=self._flat_names[a]) for a, tool in self._tools.items())
        if choice == "required" and self.ignored and not tools:
            raise invalid("tool_choice", " requires a call, but hosted tools are not run here")
        if isinstance(choice, str):
            return ToolUse(tools, choice, parallel=parallel)
        if choice.type == "allowed_tools":
            named = enumerate(required(choice.tools, "tool_choice.tools"))
            names = [n for i, tool in named for n in self._named(tool, f"tool_choice.tools[{i}]")]
            return ToolUse(tools, choice.mode or "auto", None, parallel, frozenset(names))
        if choice.is_hosted:
            reason = f" asks for {reprlib.repr(choice.type)}, but hosted tools are not run here"
            raise invalid("tool_choice", reason)
        names = self._named(choice, "tool_choice")
        if len(names) == 1:
            return ToolUse(tools, "required", names[0], parallel)
        return ToolUse(tools, "required", None, parallel, frozenset(names))

    def _named(self, tool: NamedTool, path: str) -> list[str]:
        if tool.type == "tool_search" and tool.type in self._addresses:
            return [tool.type]
        if tool.is_hosted:
            return []
        name = required(tool.name, f"{path}.name")
        if tool.type != "namespace":
            return [self.flat_name(tool.namespace, name)]
        if tool.tools is not None:
            return [self.flat_name(name, each.name or "") for each in tool.tools]
        return [flat for a, flat in self._flat_names.items() if a.namespace == name] or [name]

    def _add(self, tool: WireTool, path: str, *, may_redefine: bool) -> None:
        if tool.is_hosted:
            self.ignored.append(f"tools.{tool.type}")
        elif tool.type != "namespace":
            self._define(None, tool, tool.description, path, may_redefine)
        else:
            namespace = required(tool.name, f"{path}.name")
            about = tool.description and f"About all the tools of {namespace}: {tool.description}"
            for index, inner in enumerate(required(tool.tools, f"{path}.tools")):
                # The namespace's own description is said once, with its first tool.
                description = join_lines(inner.description, None if index else about)
                self._define(namespace, inner, description, f"{path}.tools[{index}]", may_redefine)

    def _define(
        self,
        namespace: str | None,
        tool: SingleTool,
        description: str | None,
        path: str,
        may_redefine: bool,
    ) -> None:
        if tool.type not in _ECHOED:
            raise invalid(f"{path}.type", f" must be function or custom, not {tool.type[:40]!r}")
        name = tool.type if tool.type == "tool_search" else tool.name or None
        address = Address(namespace or None, required(name, f"{path}.name"))
        if address in self._tools and not may_redefine:
            message = f"tools must have distinct names, but {path} repeats {address.name[:64]!r}"
            raise InvalidRequestError("tools", message)
        if tool.type == "custom":
            made = custom_tool(address.name, description, tool.format, f"{path}.format")
            self.ignored += ["tools.format"] * bool(tool.format and tool.format.is_lark)
        else:
            made = Tool(address.name, description, tool.parameters, bool(tool.strict))
        self._tools[address], self._types[address] = made, tool.type
        if len(self._tools) > MAX_TOOLS:
            raise invalid("tools", f" come to more than {MAX_TOOLS:,}, with those in namespaces")

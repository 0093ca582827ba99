"""The tools of a Messages request, and its tool choice."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, ValidationError

from ....engine.chat.conversation import json_text
from ....engine.chat.tools import Tool, ToolUse
from ....sampling.errors import InvalidRequestError, invalid
from ...http.limits import MAX_TOOLS
from ...protocol.base import WireModel, join_lines, required
from ...protocol.parts import CACHE_CONTROL, Part

TOOL_CHANGES = ("tool_addition", "tool_removal")


class AnthropicTool(WireModel):
    type: str | None = Field(None, description="Anthropic's own tools are passed over.")
    name: str | None = Field(None, description="What the model calls it by.")
    description: str | None = Field(None, description="What it does, for the model.")
    input_schema: dict[str, Any] | None = Field(None, description="A JSON schema of its input.")
    input_examples: list[Any] | None = Field(None, description="Shown after the description.")
    strict: bool | None = Field(None, description="Enforce the schema under tool_choice auto too.")
    cache_control: dict[str, Any] | None = CACHE_CONTROL

    @property
    def is_hosted(self) -> bool:
        """Anthropic runs such a tool, or has trained its schema into the model."""
        return self.type not in (None, "custom", "function") and self.input_schema is None

    def to_tool(self, path: str) -> Tool:
        name = required(self.name, f"{path}.name")
        if "parameters" in (self.model_extra or {}):  # OpenAI's name must not pass for no schema
            required(self.input_schema, f"{path}.input_schema")
        examples = (f"Example input: {json_text(each)}" for each in self.input_examples or ())
        description = join_lines(self.description, *examples) or None
        return Tool(name, description, self.input_schema, bool(self.strict))


class ToolChoice(WireModel):
    type: Literal["auto", "any", "tool", "none"] = Field(description="Whether it must call a tool.")
    name: str | None = Field(None, description="Which, for the type tool.")
    disable_parallel_tool_use: bool | None = Field(None, description="At most one call.")


class Toolbox:
    """A request's tools, as its turns leave them: a turn may add a tool or withdraw one."""

    def __init__(self, declared: Sequence[AnthropicTool]) -> None:
        self.hosted = [tool for tool in declared if tool.is_hosted]
        self._tools = [t.to_tool(f"tools[{i}]") for i, t in enumerate(declared) if not t.is_hosted]
        self._added: dict[str, Tool] = {}
        self._withdrawn: set[str] = set()

    def change(self, part: Part, path: str) -> None:
        given = required(part.tool, path := f"{path}.tool")
        try:
            tool = AnthropicTool.model_validate(given.get("definition", given))
        except ValidationError:
            raise invalid(path, " must be a tool's definition, or a reference to one") from None
        if "definition" not in given and tool.type == "tool_reference":
            name = required(tool.name, f"{path}.name")
            removes = part.type == "tool_removal"
            (self._withdrawn.add if removes else self._withdrawn.discard)(name)
        elif tool.is_hosted:
            self.hosted.append(tool)
        else:
            added = tool.to_tool(f"{path}.definition")
            self._added[added.name] = added
            self._withdrawn.discard(added.name)

    def tool_use(self, choice: ToolChoice | None) -> ToolUse:
        known = [*(t for t in self._tools if t.name not in self._added), *self._added.values()]
        if len(known) > MAX_TOOLS:
            raise invalid("tools", f" come to over {MAX_TOOLS:,} with those that messages add")
        tools = tuple(tool for tool in known if tool.name not in self._withdrawn)
        if choice is None:
            return ToolUse(tools)
        only = required(choice.name, "tool_choice.name") if choice.type == "tool" else None
        usable = [tool for tool in tools if only in (None, tool.name)]
        forced = [tool for tool in self.hosted if only in (None, tool.name)]
        if choice.type in ("any", "tool") and forced and not usable:
            message = "tool_choice asks for one of Anthropic's own tools, which this server lacks"
            raise InvalidRequestError("tool_choice", message)
        return ToolUse(
            tools,
            mode="required" if choice.type in ("any", "tool") else choice.type,
            only=only,
            parallel=not choice.disable_parallel_tool_use,
        )

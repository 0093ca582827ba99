"""A request's tools and its tool choice, in no protocol's form."""

from dataclasses import dataclass
from typing import Any, Literal

from ...sampling.errors import invalid


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": function | {"parameters": self.schema}}

    @property
    def schema(self) -> dict[str, Any]:
        return self.parameters or {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ToolUse:
    tools: tuple[Tool, ...] = ()
    mode: Literal["none", "auto", "required"] = "auto"
    only: str | None = None  # the one tool that must be called
    parallel: bool = True

    def __post_init__(self) -> None:
        names = [tool.name for tool in self.tools]
        if len(set(names)) < len(names) or "" in names:
            raise invalid("tools", " must have names that are distinct, not empty")
        if self.mode == "required" and not (self.only in names if self.only is not None else names):
            raise invalid("tool_choice", " asks for a tool that tools lacks")

    @property
    def active(self) -> bool:
        return bool(self.tools) and self.mode != "none"

    @property
    def enforced(self) -> bool:
        """Whether a grammar constrains the calls. Plain `auto` has none, and samples freely."""
        strict = any(tool.strict for tool in self.tools)
        return self.active and (self.mode == "required" or strict or not self.parallel)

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
    allowed: frozenset[str] | None = None  # all tools are shown, but only these may be called

    def __post_init__(self) -> None:
        names = [tool.name for tool in self.tools]
        if len(set(names)) < len(names) or "" in names:
            raise invalid("tools", " must have names that are distinct, not empty")
        if self.mode == "required" and not (self.only in names if self.only is not None else names):
            raise invalid("tool_choice", " asks for a tool that tools lacks")
        if unknown := sorted((self.allowed or set()) - set(names)):
            raise invalid("tool_choice", f" allows {unknown[0][:64]!r}, which tools lacks")
        if self.mode == "required" and not self.callable:
            raise invalid("tool_choice", " requires a call, but allows no tool")

    @property
    def callable(self) -> tuple[Tool, ...]:
        names = self.allowed if self.only is None else {self.only}
        return tuple(tool for tool in self.tools if names is None or tool.name in names)

    @property
    def active(self) -> bool:
        return bool(self.callable) and self.mode != "none"

    @property
    def enforced(self) -> bool:
        """Whether a grammar constrains the calls. Plain `auto` has none, and samples freely."""
        limited = not self.parallel or len(self.callable) < len(self.tools)
        strict = any(tool.strict for tool in self.callable)
        return self.active and (self.mode == "required" or strict or limited)

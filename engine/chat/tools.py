"""Tools in no protocol's form, the ways that models write calls, and grammars for those."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from ...sampling.errors import InvalidRequestError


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
            raise InvalidRequestError("tools", "tools must have names that are distinct, not empty")
        if self.mode == "required" and not (self.only in names if self.only is not None else names):
            raise InvalidRequestError("tool_choice", "tool_choice asks for a tool that tools lacks")

    @property
    def active(self) -> bool:
        return bool(self.tools) and self.mode != "none"

    @property
    def enforced(self) -> bool:
        """Only what a request asks for is masked, so plain `auto` samples as if it had no tools."""
        strict = any(tool.strict for tool in self.tools)
        return self.active and (self.mode == "required" or strict or not self.parallel)


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as opener, start, then (head, arguments, tail) between separators, end."""

    opener: str  # empty if calls can only make up the whole reply
    start: str
    head: str  # NAME stands for the tool's name
    tail: str
    separator: str
    end: str = ""
    # What a parser accepts between the calls of one opener, and after them.
    commas: str = ","
    closer: str = "]"

    def write(self, calls: list[tuple[str, str]]) -> str:
        written = (self._head(name) + arguments + self.tail for name, arguments in calls)
        return self.opener + self.start + self.separator.join(written) + self.end

    @property
    def prefix(self) -> str:
        """What any calls start with."""
        return self.opener + self.start + self.head.partition("NAME")[0]

    def calls_grammar(self, use: ToolUse) -> dict[str, Any]:
        """One or more calls, as a format of structural tags."""
        tags = [
            {
                "type": "tag",
                "begin": self._head(tool.name),
                "content": {"type": "json_schema", "json_schema": _enforced_schema(tool, use)},
                "end": self.tail,
            }
            for tool in use.tools
            if use.only in (None, tool.name)
        ]
        calls = {"type": "tags_with_separator", "tags": tags, "separator": self.separator}
        calls |= {"at_least_one": True, "stop_after_first": not use.parallel or bool(use.only)}
        parts = [self.opener + self.start, calls, self.end]
        elements = [
            {"type": "const_string", "value": p} if isinstance(p, str) else p for p in parts if p
        ]
        return {"type": "sequence", "elements": elements}

    def reply_grammar(self, use: ToolUse) -> dict[str, Any]:
        """A whole reply: calls if they are required, and otherwise free text or calls."""
        if use.mode == "required":
            return self.calls_grammar(use)
        if not self.opener:
            text = {"type": "regex", "pattern": r"\s*([^{\s][\s\S]*)?"}
            return {"type": "or", "elements": [self.calls_grammar(use), text]}
        text = {"type": "regex", "pattern": rf"(?s)(?!.*{re.escape(self.opener)}).*"}
        calls = {"type": "optional", "content": self.calls_grammar(use)}
        return {"type": "sequence", "elements": [text, calls]}

    def _head(self, name: str) -> str:
        return self.head.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1])


def _enforced_schema(tool: Tool, use: ToolUse) -> dict[str, Any]:
    if not (tool.strict or use.mode == "required"):
        return {"type": "object"}
    kinds = tool.schema.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise InvalidRequestError(
            "tools", f"tools: the parameters of {tool.name!r} must be an object"
        )
    closed = {"additionalProperties": False} if tool.schema.get("properties") == {} else {}
    return closed | tool.schema | {"type": "object"}


_ARGUMENTS = '{"name": "NAME", "arguments": '
HERMES = CallFormat(
    "<tool_call>", "", "\n" + _ARGUMENTS, "}\n</tool_call>", "\n<tool_call>", closer="</tool_call>"
)
LLAMA = CallFormat("", "", '{"name": "NAME", "parameters": ', "}", "; ", commas=";,", closer="")
MISTRAL = CallFormat("[TOOL_CALLS]", "[", _ARGUMENTS, "}", ", ", "]")
MISTRAL_BARE_NAMES = CallFormat("[TOOL_CALLS]", "", "NAME[ARGS]", "", "[TOOL_CALLS]")


def choose_format(parser: str, template: str) -> CallFormat | None:
    """`parser` is the flag's value; `auto` reads the template."""
    if parser == "auto":
        has_xml_arguments = "<function=" in template or "<arg_key>" in template
        if "[TOOL_CALLS]" in template:
            parser = "mistral"
        elif "<tool_call>" in template and not has_xml_arguments:
            parser = "hermes"
        elif "<|python_tag|>" in template or '"parameters": ' in template:
            parser = "llama3_json"
    mistral = MISTRAL_BARE_NAMES if "[ARGS]" in template else MISTRAL
    return {"hermes": HERMES, "llama3_json": LLAMA, "mistral": mistral}.get(parser)

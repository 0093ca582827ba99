"""What a tool-call format declares, and how formats with JSON arguments are written and read."""

import json
import re
from typing import Any, ClassVar

from ....sampling.errors import invalid
from ..reader import Ending, ParseStep, ReplyReader, strict_json
from ..tools import Tool, ToolUse

_OBJECT_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("(?:[^"\\]|\\.)*")'
    r'\s*,\s*"(?:arguments|parameters)"\s*:\s*'
)


class CallFormat:
    """One way in which models write tool calls: its markers, its grammar and its parser.

    Calls are written as `opener + start + separator.join(head + arguments + tail) + end`. A format
    whose call is not a JSON object with a name and arguments overrides `read_call`.
    """

    name: ClassVar[str]  # the value of --tool-call-parser; variants of one format share it
    aliases: ClassVar[tuple[str, ...]] = ()  # other servers' names for it
    priority: ClassVar[int] = 0  # when several formats match a template, the highest wins
    markers: ClassVar[tuple[str, ...]] = ()  # the parser must see these even if they are special

    opener: ClassVar[str] = ""  # empty if calls can only make up the whole reply
    start: ClassVar[str] = ""
    head: ClassVar[str]  # NAME stands for the tool's name
    tail: ClassVar[str] = ""
    separator: ClassVar[str]
    end: ClassVar[str] = ""
    # Models vary their spacing, so the parser reads these two and never `tail`, `separator` or
    # `end`. It accepts one of `commas` between the calls of one opener, and `closer` after them.
    commas: ClassVar[str] = ","
    closer: ClassVar[str] = ""
    implied_opener: ClassVar[str] = ""  # a call that starts so is read even without its opener
    arguments_style: ClassVar[str] = "json"  # the grammar's name for the way they are written

    def matches(self, template: str) -> bool:
        """Whether a model with this chat template writes its calls in this format."""
        raise NotImplementedError

    def history_call_id(self, call_id: str) -> str:
        """The id under which a template that `matches` is shown an earlier call."""
        return call_id

    def read_call(self, reader: ReplyReader, first: bool) -> ParseStep[Ending]:
        """Reads one call at the cursor. `first` is true for the one that follows the opener.

        This reads `{"name": ..., "arguments": {...}}`, which can stream only with its keys in that
        order.
        """
        if (yield from reader.peek()) != "{":
            return None
        start, name = reader.position, None
        reader.position += 1
        closed = yield from reader.scan_object(stop_at_inner_object=True)
        if closed is None:
            head = _OBJECT_HEAD.fullmatch(reader.since(start))
            name = str(strict_json(head[1])) if head else ""
            known = name in reader.tool_names
            if known and (ending := (yield from reader.read_json_arguments(name))) != "end":
                return ending
            closed = yield from reader.scan_object()
        call = strict_json(reader.since(start)) if closed else None
        if name in reader.tool_names:
            return "end" if call else "cut" if reader.cut_off and not closed else None
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
            return None
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        arguments = strict_json(arguments) if isinstance(arguments, str) else arguments
        if name not in reader.tool_names or not isinstance(arguments, dict):
            return None
        return reader.whole_call(name, arguments)

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Spells out calls, each given as a name and JSON arguments."""
        written = (
            self._head(name) + self.spell_arguments(arguments) + self.tail
            for name, arguments in calls
        )
        return self.opener + self.start + self.separator.join(written) + self.end

    def spell_name(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False)[1:-1]

    def spell_arguments(self, arguments: str) -> str:
        return arguments

    @property
    def prefix(self) -> str:
        """The text that every run of calls starts with."""
        return self.opener + self.start + self.head.partition("NAME")[0]

    def calls_grammar(self, use: ToolUse) -> dict[str, Any]:
        """The grammar of one or more calls, in xgrammar's format for structural tags."""
        tags = [
            {
                "type": "tag",
                "begin": self._head(tool.name),
                "content": self._arguments_grammar(tool, use),
                "end": self.tail,
            }
            for tool in use.callable
        ]
        calls = {"type": "tags_with_separator", "tags": tags, "separator": self.separator}
        calls |= {"at_least_one": True, "stop_after_first": not use.parallel or bool(use.only)}
        parts = [self.opener + self.start, calls, self.end]
        elements = [
            {"type": "const_string", "value": p} if isinstance(p, str) else p for p in parts if p
        ]
        return {"type": "sequence", "elements": elements}

    def reply_grammar(self, use: ToolUse) -> dict[str, Any]:
        """The grammar of a whole reply: calls if they are required, or else text or calls."""
        if use.mode == "required":
            return self.calls_grammar(use)
        if not self.opener:
            text = {"type": "regex", "pattern": r"\s*([^{\s][\s\S]*)?"}
            return {"type": "or", "elements": [self.calls_grammar(use), text]}
        text = {"type": "regex", "pattern": rf"(?s)(?!.*{re.escape(self.opener)}).*"}
        calls = {"type": "optional", "content": self.calls_grammar(use)}
        return {"type": "sequence", "elements": [text, calls]}

    def _head(self, name: str) -> str:
        return self.head.replace("NAME", self.spell_name(name))

    def _arguments_grammar(self, tool: Tool, use: ToolUse) -> dict[str, Any]:
        """One odd tool must not fail a request, so only a strict one's schema can be refused."""
        grammar = {"type": "json_schema", "style": self.arguments_style}
        grammar |= {"json_schema": _enforced_schema(tool, use)}
        return grammar if tool.strict else grammar | {"best_effort": f"tools.{tool.name}"}


def _enforced_schema(tool: Tool, use: ToolUse) -> dict[str, Any] | None:
    """For `None`, a best-effort grammar permits any object, and names the tool as not enforced."""
    if not (tool.strict or use.mode == "required"):
        return {"type": "object"}
    kinds = tool.schema.get("type") or "object"
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        if not tool.strict:
            return None
        raise invalid("tools", f": the parameters of {tool.name!r} must be an object")
    takes_nothing = tool.schema.get("properties") == {} and not tool.schema.get("required")
    closed = {"additionalProperties": False} if takes_nothing else {}
    return closed | tool.schema | {"type": "object"}

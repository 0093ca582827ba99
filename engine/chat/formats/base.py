"""What a tool-call format declares, and how formats with JSON arguments are written and read."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar

from ....sampling.errors import invalid
from ..conversation import Call
from ..reader import Ending, ParseStep, ReplyReader, strict_json, to_json
from ..structural_tags import either, optional, regex, sequence, text_without
from ..tools import Tool, ToolUse

_OBJECT_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("(?:[^"\\]|\\.)*")'
    r'\s*,\s*"(?:arguments|parameters)"\s*:\s*'
)

TemplateTurn = dict[str, Any]  # a message as a chat template takes it


class CallFormat:
    """One way in which models write tool calls: its markers, its grammar and its parser.

    Calls are written as `opener + start + separator.join(head + arguments + tail) + end`. A format
    whose call is not a JSON object with a name and arguments overrides `read_call`.
    """

    name: ClassVar[str]  # the value of --tool-call-parser; variants of one format share it
    aliases: ClassVar[tuple[str, ...]] = ()  # other servers' names for it
    priority: ClassVar[int] = 0  # when several formats match a template, the highest wins
    markers: ClassVar[tuple[str, ...]] = ()  # the parser must see these even if they are special
    # Other families give these markers other meanings, so they count only if the template matches.
    shared_markers: ClassVar[tuple[str, ...]] = ()
    end_tokens: ClassVar[tuple[str, ...]] = ()  # they end a reply, whatever the checkpoint lists

    opener: ClassVar[str] = ""  # empty if calls can only make up the whole reply
    start: ClassVar[str] = ""
    head: ClassVar[str]  # NAME stands for the tool's name
    after_head: ClassVar[str] = ""  # a regex for what may vary between `head` and the arguments
    tail: ClassVar[str] = ""
    separator: ClassVar[str]
    end: ClassVar[str] = ""
    # Models vary their spacing, so the parser reads these two and never `tail`, `separator` or
    # `end`. It accepts one of `commas` between the calls of one opener, and `closer` after them.
    commas: ClassVar[str] = ","
    closer: ClassVar[str] = ""
    implied_opener: ClassVar[str] = ""  # a call that starts so is read even without its opener
    other_opener: ClassVar[str] = ""  # a model that no grammar holds may write this one instead
    prompt_opens: ClassVar[bool] = False  # the prompt ends with the opener of a reply's first call
    ends_reasoning: ClassVar[bool] = False  # the model may open a call without closing its thought
    arguments_style: ClassVar[str] = "json"  # the grammar's name for the way they are written
    result_role: ClassVar[str] = "tool"  # of a result, under a template that shows no calls

    def matches(self, template: str) -> bool:
        """Whether a model with this chat template writes its calls in this format."""
        raise NotImplementedError

    def history_call_id(self, call: Call, index: int) -> str:
        """The id under which a template that `matches` is shown a conversation's nth call."""
        return call.id

    def calls_as_turns(self, turn: TemplateTurn, calls: tuple[Call, ...]) -> list[TemplateTurn]:
        """Adds earlier calls to their turn, for a template that shows only a turn's text."""
        written = self.write([(call.name, call.arguments) for call in calls])
        return [turn | {"content": turn["content"] + written}]

    def adapt_turns(self, turns: list[TemplateTurn]) -> list[TemplateTurn]:
        """This and the next two work round the faults of templates that `matches` accepts."""
        return turns

    def adapt_tool(self, tool: Tool) -> Tool:
        return tool

    def adapt_prompt(self, prompt: str) -> str:
        return prompt

    def after_prefill(self) -> "CallFormat":
        """The format for a reply that goes on from a text which the request has begun."""
        return self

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

    def read_head(self, reader: ReplyReader) -> ParseStep[str | None]:
        """Moves past a call's tool name, and returns it. `ends_reasoning` needs this."""
        raise NotImplementedError

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Spells out calls, each given as a name and JSON arguments."""
        written = (
            self.spell_head(name, index) + self.spell_arguments(arguments) + self.tail
            for index, (name, arguments) in enumerate(calls)
        )
        return self.opener + self.start + self.separator.join(written) + self.end

    def spell_head(self, name: str, index: int) -> str:
        """`head`, and then a match of `after_head`."""
        return self._head(name)

    def spell_arguments(self, arguments: str) -> str:
        return arguments

    @property
    def prefix(self) -> str:
        """The text that every run of calls starts with."""
        return self.opener + self.start + self.head.partition("NAME")[0]

    def prefixes(self, use: ToolUse) -> tuple[str, ...]:
        """Every text of `calls_grammar` starts with one of these."""
        return (self.prefix,)

    def heads(self, names: Iterable[str]) -> tuple[str, ...]:
        """How `calls_grammar` starts a call to each of these tools."""
        return tuple(self.opener + self.start + self._head(name) for name in sorted(names))

    def calls_grammar(self, use: ToolUse) -> dict[str, Any]:
        """The grammar of one or more calls, in xgrammar's format for structural tags."""
        return sequence(self.opener + self.start, self.list_grammar(use), self.end)

    def list_grammar(self, use: ToolUse) -> dict[str, Any]:
        """The grammar of what stands between `start` and `end`."""
        tags = []
        for tool in use.callable:
            content = self._arguments_grammar(tool, use)
            content = sequence(regex(self.after_head), content) if self.after_head else content
            begin = self._head(tool.name)
            tags.append({"type": "tag", "begin": begin, "content": content, "end": self.tail})
        calls = {"type": "tags_with_separator", "tags": tags, "separator": self.separator}
        return calls | {
            "at_least_one": True,
            "stop_after_first": not use.parallel or bool(use.only),
        }

    def reply_grammar(self, use: ToolUse) -> dict[str, Any]:
        """The grammar of a whole reply: calls if they are required, or else text or calls."""
        if use.mode == "required":
            return self.calls_grammar(use)
        if not self.opener:
            return either(self.calls_grammar(use), regex(r"\s*([^{\s][\s\S]*)?"))
        return sequence(text_without(self.opener), optional(self.calls_grammar(use)))

    def _head(self, name: str) -> str:
        is_in_json = '"NAME"' in self.head
        return self.head.replace("NAME", to_json(name)[1:-1] if is_in_json else name)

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

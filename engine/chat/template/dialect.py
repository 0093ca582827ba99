"""How a template wants its messages and tools spelt."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from ..conversation import Call, Message, parse_arguments
from ..formats import GENERIC
from ..formats.base import CallFormat, TemplateTurn
from ..reader import to_json
from ..tools import Tool

REASONING_KEYS = "reasoning_content", "reasoning", "thinking", "part"
# The variables that may take the tools, and the keys of the system turn that may take their JSON.
# The second is SmolLM3's, the third Phi-4-mini's, and the fourth OLMo 3 Think's.
TOOL_PLACES = "tools", "xml_tools", "system.tools", "system.functions"
_SYSTEM_FOR_TOOLS = "You are a helpful assistant with some tools."


@dataclass(frozen=True)
class Dialect:
    """The defaults are transformers' conventions, which most templates follow."""

    form: CallFormat = GENERIC
    content_parts: bool = False  # content is a list, as multimodal models' templates may insist
    null_content: bool = False  # a turn with only calls has `None`, and not ""
    text_arguments: bool = False  # arguments are JSON text, and not an object
    needs_tools: bool = False  # no tools are an empty list, and not `None`
    reasoning_key: str = REASONING_KEYS[0]  # "part" puts it in the content, as Ministral does
    tool_place: str = TOOL_PLACES[0]
    calls_in_content: bool = False  # the template shows no calls, so `form` writes them
    result_role: str = "tool"

    def spell(
        self, messages: list[Message], tools: list[Tool]
    ) -> tuple[list[TemplateTurn], dict[str, Any]]:
        """Returns the template's messages, and the variables that hold its tools."""
        turns = self.form.adapt_turns(self._turns(messages))
        variables: dict[str, Any] = {"tools": [] if self.needs_tools else None}
        if not tools:
            return turns, variables
        shown = [self.form.adapt_tool(tool).for_template() for tool in tools]
        if self.tool_place in ("xml_tools", "system.tools"):
            shown = [tool["function"] for tool in shown]
        in_system, _, key = self.tool_place.rpartition(".")
        if not in_system:
            return turns, variables | {key: shown}
        if turns[0]["role"] != "system":
            turns = [{"role": "system", "content": _SYSTEM_FOR_TOOLS}, *turns]
        return [turns[0] | {key: to_json(shown)}, *turns[1:]], variables

    def _turns(self, messages: list[Message]) -> list[TemplateTurn]:
        turns: list[TemplateTurn] = []
        ids: dict[str, str] = {}  # as the template is shown them; clients may use one again
        numbers = count()
        for message in messages:
            optional: dict[str, Any] = {
                "name": message.name,
                self.reasoning_key: self.reasoning_key != "part" and message.reasoning,
                "tool_calls": [],
            }
            for call in () if self.calls_in_content else message.calls:
                ids[call.id] = self.form.history_call_id(call, next(numbers))
                optional["tool_calls"].append(self._call(call, ids[call.id]))
            if answered := message.call_id:
                unknown = Call(answered, "", "")
                optional["tool_call_id"] = ids.get(answered) or self.form.history_call_id(
                    unknown, 0
                )
            role = self.result_role if message.role == "tool" else message.role
            turn = {"role": role, "content": self._content(message)}
            turn |= {key: value for key, value in optional.items() if value}
            written = self.calls_in_content and message.calls
            turns += self.form.calls_as_turns(turn, message.calls) if written else [turn]
        return turns

    def _call(self, call: Call, id: str) -> dict[str, Any]:
        arguments = call.arguments if self.text_arguments else parse_arguments(call.arguments)
        return {
            "id": id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments},
        }

    def _content(self, message: Message) -> Any:
        parts = [{"type": "text", "text": message.text}]
        if message.reasoning and self.reasoning_key == "part":
            return [{"type": "thinking", "thinking": message.reasoning}, *parts]
        if self.null_content and message.calls and not message.text:
            return None
        return parts if self.content_parts else message.text

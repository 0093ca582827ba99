"""How a template wants its messages spelt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..conversation import Message, parse_arguments

REASONING_KEYS = "reasoning_content", "reasoning", "thinking", "part"


@dataclass(frozen=True)
class Dialect:
    """The defaults are transformers' conventions, which most templates follow."""

    content_parts: bool = False  # content is a list, as multimodal models' templates may insist
    null_content: bool = False  # a turn with only calls has `None`, and not ""
    text_arguments: bool = False  # arguments are JSON text, and not an object
    needs_tools: bool = False  # no tools are an empty list, and not `None`
    reasoning_key: str = REASONING_KEYS[0]  # "part" puts it in the content, as Ministral does
    call_id: Callable[[str], str] = str

    def spell(self, message: Message) -> dict[str, Any]:
        calls = [
            {
                "id": self.call_id(id),
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": text if self.text_arguments else parse_arguments(text),
                },
            }
            for id, name, text in message.calls
        ]
        optional = {
            "name": message.name,
            self.reasoning_key: self.reasoning_key != "part" and message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.call_id and self.call_id(message.call_id),
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": message.role, "content": self._content(message)} | given

    def _content(self, message: Message) -> Any:
        parts = [{"type": "text", "text": message.text}]
        if message.reasoning and self.reasoning_key == "part":
            return [{"type": "thinking", "thinking": message.reasoning}, *parts]
        if self.null_content and message.calls and not message.text:
            return None
        return parts if self.content_parts else message.text

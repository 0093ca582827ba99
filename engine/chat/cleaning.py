"""Makes a conversation's texts safe to put in a prompt."""

import json
import re
from dataclasses import replace
from typing import Any

from ...sampling.errors import invalid
from ..tokenizer.control_tokens import ControlTokens
from .conversation import Call, Message, parse_arguments
from .limits import MAX_TYPED_TOKENS
from .tools import Tool

# A client that cuts its text by UTF-16 units may leave half an emoji.
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")


class Cleaner:
    """Mends broken characters, and escapes the control tokens in what a stranger may have written.

    That is all but the text of system and assistant turns, where callers write tags on purpose. A
    call's arguments count, since a model copies into them what it has read. It serves one request.
    """

    def __init__(self, control_tokens: ControlTokens | None) -> None:
        self._control_tokens, self._escapes_left = control_tokens, MAX_TYPED_TOKENS

    def message(self, message: Message) -> Message:
        clean_text = self._untrusted if message.role in ("user", "tool") else _mended
        return Message(
            message.role,
            clean_text(message.text),
            message.name and self._untrusted(message.name),
            _mended(message.reasoning),
            tuple(map(self._call, message.calls)),
            message.call_id and self._untrusted(message.call_id),
        )

    def tool(self, tool: Tool) -> Tool:
        fields = "name", "description", "parameters"
        return replace(tool, **{name: self._json(getattr(tool, name)) for name in fields})

    def _call(self, call: Call) -> Call:
        """JSON may spell a token with its own escapes, so the arguments are parsed first."""
        arguments = self._json(parse_arguments(call.arguments))
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return Call(self._untrusted(call.id), self._untrusted(call.name), arguments)

    def _json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return dict(zip(map(self._json, value), map(self._json, value.values()), strict=True))
        if isinstance(value, list):
            return [*map(self._json, value)]
        return self._untrusted(value) if isinstance(value, str) else value

    def _untrusted(self, text: str) -> str:
        if self._control_tokens is not None:
            text, found = self._control_tokens.escape(text, self._escapes_left + 1)
            self._escapes_left -= found
            if self._escapes_left < 0:
                raise invalid("messages", f" spell out over {MAX_TYPED_TOKENS:,} control tokens")
        return _mended(text)


def _mended(text: str) -> str:
    return text if text.isascii() else _HALF_A_PAIR.sub("\ufffd", text)

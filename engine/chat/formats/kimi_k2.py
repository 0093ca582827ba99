"""Kimi K2: a section of calls between marker tokens, each under the id `functions.NAME:INDEX`."""

import re

from ..conversation import Call
from ..reader import Ending, ParseStep, ReplyReader
from .base import CallFormat

_SECTION, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL, _ARGUMENTS = "<|tool_call_begin|>", "<|tool_call_argument_begin|>"


class KimiK2(CallFormat):
    name = "kimi_k2"
    opener, end, closer = _SECTION, _SECTION_END, _SECTION_END
    head, tail, separator, commas = f"{_CALL}functions.NAME:", "<|tool_call_end|>", "", ""
    after_head, ends_reasoning = r"\d{1,6}" + re.escape(_ARGUMENTS), True
    markers = _SECTION, _SECTION_END, _CALL, _ARGUMENTS, tail

    def matches(self, template: str) -> bool:
        return _SECTION in template

    def history_call_id(self, call: Call, index: int) -> str:
        """The template shows a call's id in place of its name, and the model copies that form."""
        return f"functions.{call.name}:{index}" if call.name else call.id

    def spell_head(self, name: str, index: int) -> str:
        return f"{super().spell_head(name, index)}{index}{_ARGUMENTS}"

    def read_head(self, reader: ReplyReader) -> ParseStep[str | None]:
        if not (yield from reader.skip_one_of(_CALL)):
            return None
        yield from reader.skip("functions.")
        return (yield from reader.read_name(":"))

    def read_call(self, reader: ReplyReader, first: bool) -> ParseStep[Ending]:
        if (name := (yield from self.read_head(reader))) is None:
            return None
        reader.position += 1
        while (yield from reader.peek()).isdigit():
            reader.position += 1
        if not (yield from reader.skip_one_of(_ARGUMENTS)):
            return None
        if (ending := (yield from reader.read_json_arguments(name))) == "end":
            yield from reader.skip_tail(self.tail)
        return ending

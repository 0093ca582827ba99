"""Mistral: `[TOOL_CALLS]`, and then a JSON list of calls or, in newer models, `name[ARGS]{...}`."""

import hashlib

from ..conversation import Call
from ..reader import Ending, ParseStep, ReplyReader
from .base import CallFormat


class Mistral(CallFormat):
    name = "mistral"
    markers = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
    opener, start, end, closer = "[TOOL_CALLS]", "[", "]", "]"
    head, tail, separator = '{"name": "NAME", "arguments": ', "}", ", "

    def matches(self, template: str) -> bool:
        return "[TOOL_CALLS]" in template

    def history_call_id(self, call: Call, index: int) -> str:
        """Mistral's templates insist on nine letters or digits."""
        return hashlib.sha256(call.id.encode()).hexdigest()[:9]


class MistralBareNames(Mistral):
    priority = 1
    start, end = "", ""
    head, tail, separator = "NAME[ARGS]", "", "[TOOL_CALLS]"

    def matches(self, template: str) -> bool:
        return super().matches(template) and "[ARGS]" in template

    def read_call(self, reader: ReplyReader, first: bool) -> ParseStep[Ending]:
        """Reads `name[ARGS]{...}` or `name[CALL_ID]id[ARGS]{...}`, or the older JSON form."""
        if not first or (yield from reader.peek()) == "{":
            return (yield from super().read_call(reader, first))
        start = reader.position
        for name in sorted(reader.tool_names):
            reader.position = start
            if not (yield from reader.skip(name)):
                continue
            if (yield from reader.skip("[CALL_ID]")):
                while (yield from reader.peek()).isalnum():
                    reader.position += 1
            if (yield from reader.skip("[ARGS]")):
                return (yield from reader.read_json_arguments(name))
        return None

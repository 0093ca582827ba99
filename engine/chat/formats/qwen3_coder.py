"""Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=k>v</parameter></function>...`.

A string is written as it is, and any other value as JSON. So only the tool's schema can tell the
string "1" from the number.
"""

from functools import partial
from typing import Any

from ..arguments.raw_values import raw_texts, read_raw_value
from ..reader import Ending, ParseStep, ReplyReader, to_json
from .base import CallFormat

_CLOSERS = "\n</parameter>", "</parameter>"


class Qwen3Coder(CallFormat):
    name, aliases = "qwen3_coder", ("qwen3_xml",)
    markers = "<tool_call>", "</tool_call>"
    opener, head, tail = "<tool_call>", "\n<function=NAME>\n", "</function>\n</tool_call>"
    separator, commas, closer = "\n<tool_call>", "", "</tool_call>"
    implied_opener, arguments_style = "<function=", "qwen_xml"
    ends_reasoning = True

    def matches(self, template: str) -> bool:
        return all(tag in template for tag in ("<tool_call>", "<function=", "<parameter="))

    def spell_arguments(self, arguments: str) -> str:
        texts = raw_texts(arguments).items()
        return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts)

    def read_head(self, reader: ReplyReader) -> ParseStep[str | None]:
        if not (yield from reader.skip("<function=")):
            return None
        return (yield from reader.read_name(">"))

    def read_call(self, reader: ReplyReader, first: bool) -> ParseStep[Ending]:
        if (name := (yield from self.read_head(reader))) is None:
            return None
        reader.position += 1
        schema = reader.schemas.get(name) or {}
        skip_end = partial(self._skip_end_of_value, reader, schema)
        reader.open_call(name)
        reader.add_arguments("{")
        separator = ""
        while True:
            yield from reader.skip_space()
            if (yield from reader.skip("</function>")):
                reader.add_arguments("}")
                return "end"
            if not (yield from reader.skip("<parameter=")):
                return "cut" if reader.cut_within("<parameter=", "</function>") else None
            start = reader.position
            while (char := (yield from reader.peek())) not in ("", ">", "\n"):
                reader.position += 1
            if char != ">":
                return "cut" if reader.cut_within("") else None
            key, reader.position = reader.since(start), reader.position + 1
            reader.add_arguments(f"{separator}{to_json(key)}: ")
            yield from reader.skip("\n")
            if not (yield from read_raw_value(reader, schema, key, _CLOSERS, skip_end)):
                return "cut" if reader.cut_off else None
            separator = ", "

    def _skip_end_of_value(self, reader: ReplyReader, schema: dict[str, Any]) -> ParseStep[bool]:
        """A value may itself mention the closing tag, so what follows that tag decides."""
        starts_a_line = yield from reader.skip("\n")
        if (yield from reader.skip("</parameter>")):
            yield from reader.skip_space()
            for following in "<parameter=", "</function>":
                if (yield from reader.comes_next(following)):
                    return True
            return reader.cut_within("<parameter=", "</function>")
        if reader.enforced:
            return False
        # Left to themselves, models sometimes leave a value unclosed.
        keys = schema.get("properties")
        if starts_a_line and isinstance(keys, dict) and (yield from reader.comes_next("<param")):
            for key in keys:
                if (yield from reader.comes_next(f"<parameter={key}>")):
                    return True
        return (yield from reader.comes_next(self.tail))

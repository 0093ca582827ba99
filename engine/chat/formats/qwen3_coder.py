"""Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=k>v</parameter></function>...`.

A string is written as it is, and any other value as JSON. So only the tool's schema can tell the
string "1" from the number.
"""

import json
from typing import Any

from ..argument_types import argument_types, typed_value
from ..conversation import parse_arguments
from ..reader import Ending, ParseStep, ReplyReader
from .base import CallFormat


class Qwen3Coder(CallFormat):
    name, aliases = "qwen3_coder", ("qwen3_xml",)
    markers = "<tool_call>", "</tool_call>"
    opener, head, tail = "<tool_call>", "\n<function=NAME>\n", "</function>\n</tool_call>"
    separator, commas, closer = "\n<tool_call>", "", "</tool_call>"
    implied_opener, arguments_style = "<function=", "qwen_xml"

    def matches(self, template: str) -> bool:
        return all(tag in template for tag in ("<tool_call>", "<function=", "<parameter="))

    def spell_name(self, name: str) -> str:
        return name

    def spell_arguments(self, arguments: str) -> str:
        parsed = parse_arguments(arguments)
        members = parsed if isinstance(parsed, dict) else {"arguments": arguments}
        texts = {key: v if isinstance(v, str) else _json(v) for key, v in members.items()}
        return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())

    def read_call(self, reader: ReplyReader, first: bool) -> ParseStep[Ending]:
        if not (yield from reader.skip("<function=")):
            return None
        for name in sorted(reader.tool_names):
            if (yield from reader.skip(name + ">")):
                break
        else:
            return None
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
            reader.add_arguments(f"{separator}{_json(key)}: ")
            if not (yield from self._read_value(reader, reader.schemas.get(name) or {}, key)):
                return "cut" if reader.cut_off else None
            separator = ", "

    def _read_value(self, reader: ReplyReader, schema: dict[str, Any], key: str) -> ParseStep[bool]:
        """A string is streamed. Any other value must be whole before its type is known."""
        yield from reader.skip("\n")
        types = argument_types(schema, key)
        start, is_string = reader.position, types == {"string"}
        reader.add_arguments('"' * is_string)
        while char := (yield from reader.peek()):
            end = reader.position
            if char in "\n<" and (yield from self._skip_end_of_value(reader, schema)):
                text = "".join(reader.chars[start:end])
                reader.add_arguments('"' if is_string else typed_value(text, types))
                return True
            reader.position = end
            if reader.cut_within("\n</parameter>", "</parameter>"):
                return False
            reader.position += 1
            if is_string:
                reader.add_arguments(_json(char)[1:-1])
        return False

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


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

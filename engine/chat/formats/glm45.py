"""GLM-4.5 and later: `<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`.

A string is written as it is, and any other value as JSON. Before GLM-4.7, a newline follows the
name, each key and each value.
"""

from functools import partial
from typing import ClassVar

from ..arguments.raw_values import raw_texts, read_raw_value
from ..reader import Ending, ParseStep, ReplyReader, to_json
from .base import CallFormat

_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm47(CallFormat):
    name, aliases = "glm47", ("glm45",)
    markers = "<tool_call>", "</tool_call>", _KEY, _KEY_END, _VALUE, _VALUE_END
    end_tokens = ("<|observation|>",)
    opener, head, tail = "<tool_call>", "NAME", "</tool_call>"
    separator, commas, closer = opener, "", tail
    arguments_style, ends_reasoning = "glm_xml", True
    gap: ClassVar[str] = ""

    def matches(self, template: str) -> bool:
        return self.opener in template and _KEY in template

    def spell_arguments(self, arguments: str) -> str:
        return "".join(
            _KEY + key + _KEY_END + self.gap + _VALUE + text + _VALUE_END + self.gap
            for key, text in raw_texts(arguments).items()
        )

    def read_head(self, reader: ReplyReader) -> ParseStep[str | None]:
        return (yield from reader.read_name("\n", " ", "<"))

    def read_call(self, reader: ReplyReader, first: bool) -> ParseStep[Ending]:
        if not first or (name := (yield from self.read_head(reader))) is None:
            return None
        schema, separator = reader.schemas.get(name) or {}, ""
        skip_end = partial(self._skip_end_of_value, reader)
        reader.open_call(name)
        reader.add_arguments("{")
        while (yield from reader.skip_one_of(_KEY)):
            start = reader.position
            while (yield from reader.peek()) not in ("", "<"):
                reader.position += 1
            key = reader.since(start).strip()
            for tag in _KEY_END, _VALUE:
                yield from reader.skip_space()
                if not (yield from reader.skip(tag)):
                    return "cut" if reader.cut_within(tag) else None
            reader.add_arguments(f"{separator}{to_json(key)}: ")
            if not (yield from read_raw_value(reader, schema, key, (_VALUE_END,), skip_end)):
                return "cut" if reader.cut_off else None
            separator = ", "
        if (yield from reader.comes_next(self.closer)):
            reader.add_arguments("}")
            return "end"
        return "cut" if reader.cut_within(_KEY, self.closer) else None

    def _skip_end_of_value(self, reader: ReplyReader) -> ParseStep[bool]:
        """A value may itself mention the closing tag, so what follows that tag decides."""
        if not (yield from reader.skip(_VALUE_END)):
            return False
        yield from reader.skip_space()
        for following in _KEY, self.closer:
            if (yield from reader.comes_next(following)):
                return True
        return reader.cut_within(_KEY, self.closer)


class Glm45(Glm47):
    name, aliases, priority = "glm45", ("glm47",), 1
    head, separator, gap = "NAME\n", "\n<tool_call>", "\n"
    arguments_style = "glm_xml_lines"

    def matches(self, template: str) -> bool:
        return super().matches(template) and _KEY_END + _VALUE not in template

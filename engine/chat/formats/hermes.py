"""Hermes, Qwen, Granite 4 and SmolLM3: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

from .base import CallFormat


class Hermes(CallFormat):
    name, priority = "hermes", -1  # other formats use its tags too
    aliases = ("granite4",)
    markers = "<tool_call>", "</tool_call>"
    opener, head, tail = "<tool_call>", '\n{"name": "NAME", "arguments": ', "}\n</tool_call>"
    separator, closer = "\n<tool_call>", "</tool_call>"

    def matches(self, template: str) -> bool:
        has_xml_arguments = "<function=" in template or "<arg_key>" in template
        return "<tool_call>" in template and not has_xml_arguments

"""Granite 3: `<|tool_call|>` and a JSON list of calls. Granite 4 writes them as Hermes does."""

from .base import CallFormat


class Granite(CallFormat):
    name = "granite"
    markers = ("<|tool_call|>",)
    opener, start, end, closer = "<|tool_call|>", "[", "]", "]"
    head, tail, separator = '{"name": "NAME", "arguments": ', "}", ", "
    other_opener, result_role = "<tool_call>", "tool_response"  # Granite 3.1 writes that opener

    def matches(self, template: str) -> bool:
        return self.opener in template and "<|start_of_role|>" in template

"""Phi-4-mini: `<|tool_call|>[{"name": ..., "arguments": {...}}]<|/tool_call|>`."""

from .base import CallFormat


class Phi4Mini(CallFormat):
    name = "phi4_mini_json"
    markers = opener, closer = "<|tool_call|>", "<|/tool_call|>"
    start, end = "[", "]" + closer
    head, tail, separator = '{"name": "NAME", "arguments": ', "}", ", "
    implied_opener, other_opener, result_role = '[{"name"', "functools", "tool_response"

    def matches(self, template: str) -> bool:
        return "<|/tool|>" in template


class Phi4MiniFunctools(Phi4Mini):
    """The spelling that vLLM's template for this model teaches it."""

    priority = 1
    opener, end, closer, other_opener = "functools", "]", "]", Phi4Mini.opener

    def matches(self, template: str) -> bool:
        return "functools[" in template and "<|assistant|>" in template

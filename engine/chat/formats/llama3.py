"""Llama 3: the whole reply is `{"name": ..., "parameters": {...}}`, with no marker."""

from .base import CallFormat


class Llama3Json(CallFormat):
    name, priority = "llama3_json", -2  # most templates with tools say "parameters"
    head, tail = '{"name": "NAME", "parameters": ', "}"
    separator, commas = "; ", ";,"

    def matches(self, template: str) -> bool:
        return "<|python_tag|>" in template or '"parameters": ' in template

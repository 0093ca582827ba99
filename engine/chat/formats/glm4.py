"""GLM-4-0414: a call is an assistant's turn of its own, `<|assistant|>f\\n{...}`.

A turn of text has nothing before its newline. The prompt opens a reply's first turn.
"""

import re
from typing import Any

from ..conversation import Call
from ..reader import Ending, ParseStep, ReplyReader
from ..structural_tags import either, optional, regex, sequence
from ..tools import ToolUse
from .base import CallFormat, TemplateTurn


class Glm4(CallFormat):
    name = "glm4"
    shared_markers, end_tokens = ("<|assistant|>",), ("<|observation|>",)
    opener, head, separator, commas = "<|assistant|>", "NAME\n", "<|assistant|>", ""
    prompt_opens, result_role = True, "observation"

    def matches(self, template: str) -> bool:
        return "<|observation|>" in template and "metadata" in template

    def calls_as_turns(self, turn: TemplateTurn, calls: tuple[Call, ...]) -> list[TemplateTurn]:
        turns = [{"role": "assistant", "metadata": c.name, "content": c.arguments} for c in calls]
        return [turn, *turns] if turn["content"] else turns

    def read_call(self, reader: ReplyReader, first: bool) -> ParseStep[Ending]:
        if not first or (name := (yield from reader.read_name("\n", " \n"))) is None:
            return None
        return (yield from reader.read_json_arguments(name))

    def prefixes(self, use: ToolUse) -> tuple[str, ...]:
        return tuple(f"{tool.name}\n" for tool in use.callable)

    def calls_grammar(self, use: ToolUse) -> dict[str, Any]:
        return self.list_grammar(use)

    def reply_grammar(self, use: ToolUse) -> dict[str, Any]:
        calls = self.list_grammar(use)
        if use.mode == "required":
            return calls
        names = "|".join(re.escape(tool.name) for tool in use.callable)
        text = regex(rf"(?s)(?!\s*({names}) ?\n\s*\{{)(?!.*{re.escape(self.opener)}).*")
        return either(calls, sequence(text, optional(sequence(self.opener, calls))))

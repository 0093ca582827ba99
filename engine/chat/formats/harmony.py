"""gpt-oss: a call is a message to `functions.NAME`. `channels.py` describes and reads messages."""

import re
from dataclasses import replace
from typing import Any

from .. import channels
from ..channels import BOUNDARY, CALL, CHANNEL, CONSTRAIN, MESSAGE, PREAMBLE_HEADER, START
from ..reader import to_json
from ..structural_tags import either, optional, regex, sequence, text_without
from ..tools import Tool, ToolUse
from .base import CallFormat, TemplateTurn

_COMMENTARY = f"{CHANNEL}commentary"
_REASONING_KEYS = (
    "thinking",
    "reasoning_content",
)  # newer transformers copies the second to the first


class Harmony(CallFormat):
    name, priority = "openai", 1
    markers, shared_markers = (CHANNEL, CONSTRAIN), ("<|start|>", MESSAGE, channels.END)
    end_tokens = CALL, channels.RETURN
    start, head, separator = _COMMENTARY, " to=functions.NAME", CALL + START + _COMMENTARY
    after_head = "({})?( json| ?{}json)?{}".format(*map(re.escape, (start, CONSTRAIN, MESSAGE)))

    def matches(self, template: str) -> bool:
        return channels.uses_channels(template)

    def after_prefill(self) -> CallFormat:
        return _AfterPrefill()

    def spell_head(self, name: str, index: int) -> str:
        return f"{super().spell_head(name, index)} {CONSTRAIN}json{MESSAGE}"

    def prefixes(self, use: ToolUse) -> tuple[str, ...]:
        return self.opener + _COMMENTARY, self.opener + " to="

    def calls_grammar(self, use: ToolUse) -> dict[str, Any]:
        """`<|call|>` ends the reply, so that has one call."""
        call = self.list_grammar(replace(use, parallel=False))
        return sequence(self.opener, optional(sequence(_COMMENTARY)), call)

    def reply_grammar(self, use: ToolUse) -> dict[str, Any]:
        if use.mode == "required" or self.opener:
            return super().reply_grammar(use)
        text = text_without(channels.END)
        final = sequence(regex("|".join(map(re.escape, channels.FINAL_HEADERS))), text)
        preamble = optional(sequence(PREAMBLE_HEADER, text, BOUNDARY))
        return sequence(preamble, either(self.calls_grammar(use), final))

    def adapt_turns(self, turns: list[TemplateTurn]) -> list[TemplateTurn]:
        """The template refuses a call's preamble beside reasoning, and drops it after an answer.

        Nor does it write one on `commentary`, so each preamble brings its own header.
        """
        answers = (i for i, t in enumerate(turns) if t["role"] == "assistant" and not _calls(t))
        last_answer, adapted = max(answers, default=-1), []
        for index, turn in enumerate(turns):
            if _calls(turn) and (preamble := turn["content"]):
                preamble = PREAMBLE_HEADER + preamble
                if index < last_answer:
                    adapted.append({"role": "assistant", "content": preamble})
                    turn = turn | {"content": ""}
                elif key := next((key for key in _REASONING_KEYS if key in turn), None):
                    turn = turn | {"content": "", key: turn[key] + BOUNDARY + preamble}
                else:
                    turn = turn | {"content": preamble}
            adapted.append(turn)
        return adapted

    def adapt_prompt(self, prompt: str) -> str:
        """Drops the template's header where a preamble has its own."""
        for header in channels.ANALYSIS_HEADER, channels.FINAL_HEADERS[0]:
            prompt = prompt.replace(header + PREAMBLE_HEADER, PREAMBLE_HEADER)
        return prompt

    def adapt_tool(self, tool: Tool) -> Tool:
        """The template fails on the default of an `enum` or a `oneOf` unless that is a string."""
        if not isinstance(properties := tool.schema.get("properties"), dict):
            return tool
        spelt = {
            key: schema | {"default": to_json(schema["default"])}
            for key, schema in properties.items()
            if isinstance(schema, dict)
            and (schema.get("enum") or schema.get("oneOf"))
            and not isinstance(schema.get("default", ""), str)
        }
        return replace(tool, parameters=tool.schema | {"properties": properties | spelt})


class _AfterPrefill(Harmony):
    """The prompt ends within a message, which a call must first close."""

    opener = BOUNDARY


def _calls(turn: TemplateTurn) -> bool:
    return "tool_calls" in turn

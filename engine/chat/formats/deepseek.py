"""DeepSeek-V3, R1 and V3.1: a section of calls between marker tokens, with JSON arguments.

V3.1 writes the name, a separator token and the arguments. V3 and R1 write `function`, that token,
the name, and the arguments in a Markdown code block.
"""

import re

from ..reader import Ending, ParseStep, ReplyReader, to_json
from .base import CallFormat, TemplateTurn


def _token(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_SECTION, _SECTION_END = _token("tool calls begin"), _token("tool calls end")
_CALL, _CALL_END, _SEPARATOR = (
    _token("tool call begin"),
    _token("tool call end"),
    _token("tool sep"),
)
_END, _RESULTS, _RESULT = map(
    _token, ("end of sentence", "tool outputs begin", "tool output begin")
)
# R1's distills are Qwen and Llama models, whose template has the markers only by inheritance. It
# differs from R1's in that each system turn replaces the last.
_OF_A_DISTILL = "set ns.system_prompt = message['content']"


class DeepSeekV31(CallFormat):
    name = "deepseek_v31"
    markers = _SECTION, _SECTION_END, _CALL, _CALL_END, _SEPARATOR
    opener, end, closer = _SECTION, _SECTION_END, _SECTION_END
    head, tail, separator, commas = f"{_CALL}NAME{_SEPARATOR}", _CALL_END, "", ""

    def matches(self, template: str) -> bool:
        return _SECTION in template and _OF_A_DISTILL not in template

    def read_call(self, reader: ReplyReader, first: bool) -> ParseStep[Ending]:
        """Reads either spelling, since V3.1 sometimes falls back on the older one."""
        if not (yield from reader.skip_one_of(_CALL)):
            return None
        start = reader.position
        is_older = yield from reader.skip("function" + _SEPARATOR)
        if not (name := is_older and (yield from reader.read_name("\n", "`", " "))):
            reader.position = start
            if (name := (yield from reader.read_name(_SEPARATOR))) is None:
                return None
        yield from reader.skip_one_of(_SEPARATOR)
        is_fenced = yield from reader.skip_one_of("```json", "```")
        if (ending := (yield from reader.read_json_arguments(name))) == "end":
            yield from reader.skip_tail(*["```"] * is_fenced, _CALL_END)
        return ending


class DeepSeekV3(DeepSeekV31):
    name, priority = "deepseek_v3", 1
    head, tail = f"{_CALL}function{_SEPARATOR}NAME\n```json\n", f"\n```{_CALL_END}"
    separator = "\n"

    def matches(self, template: str) -> bool:
        return super().matches(template) and "```json" in template

    def adapt_turns(self, turns: list[TemplateTurn]) -> list[TemplateTurn]:
        """The first templates of V3 and R1 open a section only for a conversation's first call."""
        return [self._with_calls_as_text(turn) if "tool_calls" in turn else turn for turn in turns]

    def adapt_prompt(self, prompt: str) -> str:
        """They do the same with the section of results."""
        return re.sub(f"{_END}\n?{_RESULT}", _END + _RESULTS + _RESULT, prompt)

    def _with_calls_as_text(self, turn: TemplateTurn) -> TemplateTurn:
        calls = [(c["function"]["name"], c["function"]["arguments"]) for c in turn["tool_calls"]]
        written = self.write([(name, a if isinstance(a, str) else to_json(a)) for name, a in calls])
        return {"role": turn["role"], "content": (turn["content"] or "") + written}

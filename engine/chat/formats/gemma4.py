"""Gemma 4: `<|tool_call>call:f{a:1,b:<|"|>raw text<|"|>}<tool_call|>`."""

from ....sampling.grammar.gemma_values import QUOTE, spell_value
from ..arguments.literals import LiteralSyntax, read_literal_arguments
from ..conversation import argument_members
from ..reader import Ending, ParseStep, ReplyReader
from .base import CallFormat

# The template writes only its own quote, but the model also writes plain ones.
_SYNTAX = LiteralSyntax((QUOTE, '"', "'"), assigners=":=", raw_quote=QUOTE)


class Gemma4(CallFormat):
    name = "gemma4"
    markers = "<|tool_call>", "<tool_call|>", QUOTE
    end_tokens = "<turn|>", "<|tool_response>"
    opener, head, tail = "<|tool_call>", "call:NAME", "<tool_call|>"
    separator, commas, closer = opener, "", tail
    arguments_style, ends_reasoning = "gemma", True

    def matches(self, template: str) -> bool:
        return self.opener in template

    def adapt_prompt(self, prompt: str) -> str:
        """Early templates close the model's turn between its text and its calls."""
        for start in self.opener, "<|channel>":  # the calls' reasoning stands before them
            prompt = prompt.replace(f"<turn|>\n{start}", start)
        return prompt

    def spell_arguments(self, arguments: str) -> str:
        return spell_value(argument_members(arguments))

    def read_head(self, reader: ReplyReader) -> ParseStep[str | None]:
        """Some checkpoints leave out the word `call`, or put the arguments in parentheses."""
        if not (yield from reader.skip_one_of("call:", ":")):
            return None
        return (yield from reader.read_name("{", "("))

    def read_call(self, reader: ReplyReader, first: bool) -> ParseStep[Ending]:
        if (name := (yield from self.read_head(reader))) is None:
            return None
        return (yield from read_literal_arguments(reader, name, _SYNTAX))

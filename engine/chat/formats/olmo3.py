"""OLMo 3: `<function_calls>f(a=1, b="c")</function_calls>`, with a line for each call.

The template writes values as JSON, and the model also writes them as Python does.
"""

from ..arguments.literals import LiteralSyntax, read_literal_arguments
from ..conversation import argument_members
from ..reader import Ending, ParseStep, ReplyReader, to_json
from .base import CallFormat

_SYNTAX = LiteralSyntax(('"""', "'''", '"', "'"), assigners="=")


class Olmo3(CallFormat):
    name = "olmo3"
    markers = opener, closer = "<function_calls>", "</function_calls>"
    head, tail, separator, end = "NAME(", ")", "\n", closer
    arguments_style, result_role = "python", "environment"

    def matches(self, template: str) -> bool:
        return self.opener in template and "<functions>" in template

    def spell_arguments(self, arguments: str) -> str:
        members = argument_members(arguments).items()
        return ", ".join(f"{key}={to_json(value)}" for key, value in members)

    def read_call(self, reader: ReplyReader, first: bool) -> ParseStep[Ending]:
        if (name := (yield from reader.read_name("("))) is None:
            return None
        return (yield from read_literal_arguments(reader, name, _SYNTAX))

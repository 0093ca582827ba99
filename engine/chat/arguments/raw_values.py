"""Arguments that stand between tags, where a string is raw text and any other value is JSON."""

from collections.abc import Callable
from typing import Any

from ..conversation import argument_members
from ..reader import ParseStep, ReplyReader, to_json
from .types import argument_types, typed_value


def raw_texts(arguments: str) -> dict[str, str]:
    members = argument_members(arguments).items()
    return {key: value if isinstance(value, str) else to_json(value) for key, value in members}


def read_raw_value(
    reader: ReplyReader,
    schema: dict[str, Any],
    key: str,
    closers: tuple[str, ...],
    skip_end: Callable[[], ParseStep[bool]],
) -> ParseStep[bool]:
    """Reads the value of `key` up to where `skip_end` finds its end. False if there is none.

    A string is streamed. Any other value must be whole before its type is known.
    """
    types = argument_types(schema, key)
    start, is_string = reader.position, types == {"string"}
    firsts = {closer[0] for closer in closers}
    reader.add_arguments('"' * is_string)
    while char := (yield from reader.peek()):
        end = reader.position
        if char in firsts:
            if (yield from skip_end()):
                text = "".join(reader.chars[start:end])
                reader.add_arguments('"' if is_string else typed_value(text, types))
                return True
            reader.position = end
            if reader.cut_within(*closers):
                return False
        reader.position += 1
        if is_string:
            reader.add_arguments(to_json(char)[1:-1])
    return False

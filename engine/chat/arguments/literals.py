"""Streams arguments as JSON from a syntax that resembles it, such as Gemma 4's or Python's."""

import re
from typing import Any, NamedTuple

from ..reader import Ending, ParseStep, ReplyReader, strict_json, to_json
from .types import ANY, argument_types, typed_value

MAX_DEPTH = 100  # the SDKs' JSON parser refuses values that are nested about twice as deep
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_ESCAPES = dict(zip("\"'\\/bfnrt\n", [*"\"'\\/\b\f\n\r\t", ""], strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class LiteralSyntax(NamedTuple):
    quotes: tuple[str, ...]  # each opens and closes a string; a longer one comes before its start
    assigners: str  # any of these stands between an argument's key and its value
    raw_quote: str = ""  # the one of `quotes` within which a backslash starts no escape


def read_literal_arguments(
    reader: ReplyReader, name: str, syntax: LiteralSyntax
) -> ParseStep[Ending]:
    """Reads the arguments of a call to `name`. The cursor is at the bracket that opens them."""
    reader.open_call(name)
    literals = _Literals(reader, syntax)
    if (yield from literals.container(0, reader.schemas.get(name) or {})):
        return "end"
    return "cut" if reader.cut_within("") else None


class _Literals:
    """Each step returns False, or None, where the text is malformed or has ended."""

    def __init__(self, reader: ReplyReader, syntax: LiteralSyntax) -> None:
        self._reader, self._syntax = reader, syntax

    def container(self, depth: int, schema: dict[str, Any] | None = None) -> ParseStep[bool]:
        """The arguments themselves are at depth 0, and only they have a `schema`."""
        reader, opener = self._reader, (yield from self._reader.peek())
        is_object, count = opener == "{" or not depth, 0
        reader.position += 1
        reader.add_arguments("{" if is_object else "[")
        while True:
            separated = not count or (yield from reader.skip_one_of(","))
            yield from reader.skip_space()
            if (yield from reader.skip(_CLOSERS[opener])):
                reader.add_arguments("}" if is_object else "]")
                return True
            if not separated:
                return False
            lead, types = ", " * bool(count), ANY
            if is_object:
                if (
                    key := (yield from self._key(":" if depth else self._syntax.assigners))
                ) is None:
                    return False
                lead += f"{to_json(key)}: "
                types = ANY if schema is None else argument_types(schema, key)
            reader.add_arguments(lead)
            if not (yield from self._value(depth + 1, types)):
                return False
            count += 1

    def _key(self, assigners: str) -> ParseStep[str | None]:
        if quote := (yield from self._skip_quote()):
            key = yield from self._string(quote, stream=False)
        else:
            key = (yield from self._word(assigners + ",(){}[]\n")) or None
        return (
            key if key is not None and (yield from self._reader.skip_one_of(*assigners)) else None
        )

    def _value(self, depth: int, types: frozenset[str]) -> ParseStep[bool]:
        """Quotes say whether a value is a string, unless the schema leaves no such choice."""
        reader = self._reader
        if (yield from reader.peek()) in _CLOSERS:
            return depth < MAX_DEPTH and (yield from self.container(depth))
        if quote := (yield from self._skip_quote()):
            stream = "string" in types
            reader.add_arguments('"' * stream)
            if (text := (yield from self._string(quote, stream))) is not None:
                reader.add_arguments('"' if stream else typed_value(text, types))
            return text is not None
        if word := (yield from self._word(",)}]")):
            only_text = types == {"string"} and word not in ("null", "None")
            reader.add_arguments(typed_value(word, types if only_text else ANY - {"string"}))
        return bool(word)

    def _word(self, enders: str) -> ParseStep[str]:
        """A word that the reply ends in may be unfinished, so it counts as none."""
        reader, start = self._reader, self._reader.position
        while (char := (yield from reader.peek())) and char not in enders:
            reader.position += 1
        return reader.since(start).strip() if char else ""

    def _skip_quote(self) -> ParseStep[str]:
        for quote in self._syntax.quotes:
            if (yield from self._reader.skip(quote)):
                return quote
        return ""

    def _string(self, quote: str, stream: bool) -> ParseStep[str | None]:
        reader, pieces = self._reader, []
        while char := (yield from reader.peek()):
            if char == quote[0]:
                if (yield from reader.skip(quote)):
                    return "".join(pieces)
                if reader.cut_within(quote):
                    reader.position = len(reader.chars)
                    break
            reader.position += 1
            is_escape = char == "\\" and quote != self._syntax.raw_quote
            if (piece := (yield from self._escape()) if is_escape else char) is None:
                break
            pieces.append(piece)
            if stream:
                reader.add_arguments(to_json(piece)[1:-1])
        return None

    def _escape(self) -> ParseStep[str | None]:
        """Reads what follows a backslash. As in Python, an unknown escape stands for itself."""
        reader, start = self._reader, self._reader.position
        if not (kind := (yield from self._take(1))):
            return None
        if kind not in _HEX_DIGITS:
            return _ESCAPES.get(kind, "\\" + kind)
        digits = yield from self._take(_HEX_DIGITS[kind])
        if not (digits and re.fullmatch("[0-9a-fA-F]+", digits)):
            return None
        if 0xD800 <= (code := int(digits, 16)) < 0xE000:  # JSON spells some characters as a pair
            is_whole = yield from self._take(len(r"\udc00"))
            pair = is_whole and strict_json(f'"\\{reader.since(start)}"')
            return pair if isinstance(pair, str) else None
        return chr(code) if code <= 0x10FFFF else None

    def _take(self, count: int) -> ParseStep[str | None]:
        reader, start = self._reader, self._reader.position
        is_whole = yield from reader.peek(count - 1)
        reader.position = min(start + count, len(reader.chars))
        return reader.since(start) if is_whole else None

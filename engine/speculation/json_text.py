"""Guesses the two parts of a JSON reply that neither its grammar nor an n-gram gives.

The grammar leaves whitespace free, but a model keeps to its habits. And a value is often quoted
from the prompt, but in other tokens, since no space comes before it there.
"""

import re
from typing import NamedTuple

PROMPT_TOKENS = 2048  # values are sought in this many at the prompt's end
_VALUE_BYTES = 48
_FOLLOWERS = 4
_DEEPEST = 16
_SYNTAX = b' \t\n"{}[],:'
_WORD = re.compile(rb" ?[A-Za-z\x80-\xff]{1,24}| ?\d{1,3}|(?P<mark> ?[!-~])")
_NAME = re.compile(rb"(?<![\w.])([A-Z][A-Za-z\x80-\xff]{0,23}|\d{1,3})")
_NUMBER = re.compile(rb"(?<![\w.])\d{1,3}")
# Every mark becomes a space, so that a search for a space and a text finds it at a word's start.
_WORDS = bytes(b if b > 127 or chr(b).isalnum() else 32 for b in range(256))


class Place(NamedTuple):
    """Where a reply stands. In text that is not JSON it is only a worse guide."""

    in_string: bool
    value: bytes  # the string or number so far
    syntax: bytes  # the last token if it is only JSON's syntax, or else empty
    depth: int  # of brackets, which decides the indent
    cursor: int  # where the last value ended in the prompt


_Context = tuple[bool, bytes, int | None]  # `in_string`, `syntax`, and `depth` or any
Habits = dict[_Context, list[int]]  # the syntax tokens that came there, latest first


class JsonReader:
    """Follows one reply. `shared` holds the engine's habits, which are only ever syntax tokens."""

    def __init__(self, prompt: list[int], pieces: list[bytes], shared: Habits) -> None:
        self._text = b" " + b"".join([pieces[token] for token in prompt[-PROMPT_TOKENS:]])
        self._words = self._text.translate(_WORDS)
        self._lower = self._words.lower()
        self._pieces, self._shared = pieces, shared
        self._habits: Habits = {}
        self.place = Place(False, b"", b"", 0, len(self._text))

    def follow(self, tokens: list[int]) -> None:
        for token in tokens:
            before, self.place = self.place, self.advance(self.place, token)
            # Within a string, only the token that ends it is syntax.
            if self.place.syntax and not (before.in_string and self.place.in_string):
                for habits, key in self._entries(before):
                    others = [other for other in habits.get(key, ()) if other != token]
                    habits[key] = [token, *others][:_FOLLOWERS]

    def advance(self, place: Place, token: int) -> Place:
        piece = self._pieces[token]
        in_string, value, _, depth, cursor = place
        syntax = b"" if piece.strip(_SYNTAX) else piece
        quotes = piece.count(b'"') - (value[-1:] + piece).count(b'\\"')
        if not quotes and (in_string or not syntax):
            return Place(in_string, _ending(value + piece), syntax, depth, cursor)
        if b":" not in piece and (end := self._find(value, cursor)):  # a key is not quoted
            cursor = end
        in_string ^= quotes % 2 == 1
        depth += len(syntax.translate(None, b"}]")) - len(syntax.translate(None, b"{["))
        value = piece.rpartition(b'"')[2] if in_string else b""
        return Place(in_string, value, syntax, min(max(depth, 0), _DEEPEST), cursor)

    def habits(self, place: Place) -> list[int]:
        """The syntax tokens that may come next, likeliest first."""
        found = (token for habits, key in self._entries(place) for token in habits.get(key, ()))
        return list(dict.fromkeys(found))

    def next_word(self, place: Place) -> tuple[bytes, str | None]:
        """How the prompt goes on from the value so far, and what kind of join that is.

        Fields tend to come in the prompt's order, so a new value is the next name or number.
        """
        text, value = self._text, place.value
        if not value:
            if not (place.in_string or place.syntax == b" "):
                return b"", None
            found = (_NAME if place.in_string else _NUMBER).search(text, place.cursor)
            return found[0] if found else b"", "start"
        start = self._find(value, place.cursor)
        if not (start and (found := _WORD.match(text, start))):
            return b"", "not found"
        if found.lastgroup == "mark":
            return found[0], "inner mark" if text[found.end() :][:1].isalnum() else "mark"
        if not found[0].startswith(b" "):
            return found[0], "same word"
        if not found[0][1:2].islower():
            return found[0], "name"
        return found[0], "word" if value.rpartition(b" ")[2][:1].islower() else "word after name"

    def _entries(self, place: Place) -> list[tuple[Habits, _Context]]:
        return [
            (habits, (place.in_string, place.syntax, depth))
            for depth in (place.depth, None)
            for habits in (self._habits, self._shared)
        ]

    def _find(self, value: bytes, cursor: int) -> int:
        """Where `value` ends in the prompt, or 0. Its own case is best, and after the cursor."""
        if value:
            exact = b" " + value.translate(_WORDS)
            for text, wanted in (self._words, exact), (self._lower, exact.lower()):
                if (start := text.find(wanted, cursor)) >= 0 or (start := text.rfind(wanted)) >= 0:
                    return start + len(wanted)
        return 0


def _ending(value: bytes) -> bytes:
    """The last whole words of a long value, which are enough to find it by."""
    return value if len(value) <= _VALUE_BYTES else value[-_VALUE_BYTES:].split(b" ", 1)[-1]

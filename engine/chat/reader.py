"""A cursor over a reply that is still arriving, with the steps that parsers are written in.

A step is a coroutine that suspends whenever it needs another character. So a parser's result cannot
depend on how the text was cut into chunks.
"""

import json
import math
import re
from collections.abc import Generator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")
ParseStep = Generator[None, None, T]
Ending = Literal["end", "cut"] | None  # a call is whole, was cut off by a limit, or is malformed

_UNFINISHED = re.compile(r"\s*|-|[.eE][+-]?|t(ru?)?|f(a(ls?)?)?|n(ul?)?")
_UNICODE_ESCAPE = re.compile(r"\\?u[0-9a-fA-F]{0,4}")
_NOT_PLAIN = re.compile(r'["\\\x00-\x1f]')


class Part(NamedTuple):
    """A piece of a parsed reply.

    A tool call comes as `call` with its name, then `arguments` in pieces, then `end`, `cut` or
    `retract`. After `retract` the call proved malformed, and all of it comes again as text.
    """

    kind: Literal["reasoning", "text", "call", "arguments", "end", "cut", "retract"]
    text: str = ""


class ReplyReader:
    def __init__(
        self,
        tool_names: frozenset[str],
        schemas: Mapping[str, Any],
        max_held_chars: float,
        enforced: bool,
    ) -> None:
        """A call is kept back until it is whole, or its arguments pass `max_held_chars`.

        `enforced` means that a grammar keeps the calls well formed.
        """
        self.tool_names, self.schemas, self.enforced = tool_names, schemas, enforced
        self.position = 0
        self.chars: list[str] = []
        self.ended = False  # no more text will come
        self.cut_off = False  # a limit ended the reply, and not the model
        self._max_held_chars = max_held_chars
        self._out: list[Part] = []
        self._held: list[Part] | None = None  # the parts of a call that is not announced yet
        self._unsent: list[str] = []  # arguments read since the last chunk
        self._arguments = ""
        self._valid_so_far = True  # the arguments can still grow into JSON
        self._in_string = False
        self._well_formed = enforced  # the arguments need no check

    def take_parts(self) -> list[Part]:
        self._send_arguments()
        parts, self._out = self._out, []
        return parts

    def peek(self, offset: int = 0) -> ParseStep[str]:
        """Returns a character without moving the cursor, or "" past the end of the reply."""
        while self.position + offset >= len(self.chars):
            if self.ended:
                return ""
            yield
        return self.chars[self.position + offset]

    def since(self, start: int) -> str:
        return "".join(self.chars[start : self.position])

    def skip(self, word: str) -> ParseStep[bool]:
        """Moves past `word` if it comes next."""
        for offset, char in enumerate(word):
            if (yield from self.peek(offset)) != char:
                return False
        self.position += len(word)
        return True

    def comes_next(self, word: str) -> ParseStep[bool]:
        start = self.position
        found = yield from self.skip(word)
        self.position = start
        return found

    def cut_within(self, *words: str) -> bool:
        """Whether a limit ended the reply before or in one of `words`, which would come next."""
        rest = "".join(self.chars[self.position : self.position + max(map(len, words)) + 1])
        return self.cut_off and any(word.startswith(rest) for word in words)

    def skip_space(self) -> ParseStep[None]:
        while (yield from self.peek()).isspace():
            self.position += 1

    def skip_one_of(self, *words: str) -> ParseStep[bool]:
        """Moves past whitespace, then past one of `words` and the whitespace after it, if any."""
        yield from self.skip_space()
        for word in filter(None, words):
            if (yield from self.skip(word)):
                yield from self.skip_space()
                return True
        return False

    def copy(self, kind: Literal["text", "reasoning"], past_space: bool) -> ParseStep[None]:
        """Emits one character, or a run of whitespace that is known to lead to no marker."""
        start = self.position
        if past_space:
            yield from self.skip_space()
        self.position = max(self.position, start + 1)
        self.emit(kind, self.since(start))

    def emit(self, kind: Literal["text", "reasoning"], text: str) -> None:
        if self._out and self._out[-1].kind == kind:
            self._out[-1] = Part(kind, self._out[-1].text + text)
        else:
            self._out.append(Part(kind, text))

    def read_name(self, *followers: str) -> ParseStep[str | None]:
        """Moves past a tool's name, if one of `followers` comes after it."""
        for name in sorted(self.tool_names, reverse=True):  # a longer name before its own start
            for follower in followers:
                if (yield from self.comes_next(name + follower)):
                    self.position += len(name)
                    return name
        return None

    def skip_tail(self, *words: str) -> ParseStep[None]:
        """Moves past the words that close a whole call. Any may be absent, or cut off."""
        for word in words:
            if not (yield from self.skip_one_of(word)) and self.cut_within(word):
                self.position = len(self.chars)

    def scan_object(
        self, into: list[str] | None = None, stop_at_inner_object: bool = False
    ) -> ParseStep[bool | None]:
        """Moves past the brace that closes the JSON object which the cursor is in.

        Returns False if the reply ends first, and None if it stopped at an inner object.
        """
        depth, in_string, escaped = 1, False, False
        while depth and (char := (yield from self.peek())):
            if in_string:
                in_string, escaped = escaped or char != '"', not escaped and char == "\\"
            elif char == "{" and stop_at_inner_object:
                return None
            else:
                in_string, depth = char == '"', depth + (char == "{") - (char == "}")
            self.position, self._in_string = self.position + 1, in_string
            if into is not None:
                into.append(char)
        return not depth

    def read_json_arguments(self, name: str) -> ParseStep[Ending]:
        """Streams the JSON object at the cursor as the arguments of a call to `name`."""
        yield from self.skip_space()
        if (yield from self.peek()) != "{":
            return None
        self._held, self._unsent, start = [Part("call", name)], ["{"], self.position
        self.position += 1
        if (yield from self.scan_object(into=self._unsent)):
            return None if strict_json(self.since(start)) is None else "end"
        return "cut" if self.cut_off and _is_json_prefix(self.since(start)) else None

    def open_call(self, name: str) -> None:
        """Starts a call whose arguments the format itself turns into JSON, piece by piece."""
        self._held, self._well_formed = [Part("call", name)], True

    def add_arguments(self, text: str) -> None:
        self._unsent.append(text)

    def whole_call(self, name: str, arguments: dict[str, Any]) -> Ending:
        """Emits a call whose arguments could not be streamed."""
        text = json.dumps(arguments, ensure_ascii=False)
        self._held = [Part("call", name), Part("arguments", text)]
        return None if strict_json(text) is None else "end"  # 1e999 comes back as Infinity

    def try_call(self, read: ParseStep[Ending]) -> ParseStep[bool]:
        """Runs a format's `read_call`, and emits the call or withdraws it. True if it was one."""
        self._held, self._arguments, self._valid_so_far = [], "", True
        ending = yield from read
        self._send_arguments(may_release=False)
        if ending == "cut":  # all that is left belongs to the call
            self.position = len(self.chars)
        if ending is not None:
            self._out += [*(self._held or ()), Part(ending)]
        elif self._held is None:
            self._out.append(Part("retract"))
        self._held = None
        return ending is not None

    def _send_arguments(self, may_release: bool = True) -> None:
        """Clients parse arguments as they come, so only a valid start of JSON is released."""
        if self._unsent:
            new = "".join(self._unsent)
            self._unsent.clear()
            self._arguments += new
            # Long arguments are mostly the insides of strings, which need not be parsed again.
            plain = self._in_string and not _NOT_PLAIN.search(self._arguments[-len(new) - 12 :])
            if not (plain or self._well_formed or self._max_held_chars == math.inf):
                self._valid_so_far = self._valid_so_far and _is_json_prefix(self._arguments)
            if self._valid_so_far:
                (self._out if self._held is None else self._held).append(Part("arguments", new))
        if (
            self._held
            and may_release
            and self._valid_so_far
            and len(self._arguments) > self._max_held_chars
        ):
            self._out += self._held
            self._held = None


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def strict_json(text: str, *, partial: bool = False) -> object:
    """Parses with the strict parser that the SDKs use. Returns None if that refuses the text."""
    from pydantic_core import from_json  # an engine that parses no calls runs without it

    try:
        return from_json(text, allow_partial=partial, allow_inf_nan=False)
    except ValueError:
        return None


def _is_json_prefix(text: str) -> bool:
    """Whether `text` starts a JSON object. Each parser misses faults that the other finds."""
    if strict_json(text, partial=True) is None:
        return False
    if _UNFINISHED.fullmatch(text, fault := _first_fault(text)):
        return True
    if _UNICODE_ESCAPE.fullmatch(text, fault):  # it must stand within a string
        text = text[: text.index("u", fault)]
    # An open string is reported where it starts, so it is closed first. "n" completes a backslash.
    return _first_fault(text + 'n"') >= len(text)


def _first_fault(text: str) -> int:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return error.pos
    except ValueError:  # an integer with too many digits
        return 0
    return len(text)

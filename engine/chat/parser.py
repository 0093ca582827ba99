"""Splits a reply into reasoning, text and tool calls as it arrives.

The parser is a coroutine that sleeps whenever it needs another character, so its result cannot
depend on how the text is cut into chunks.
"""

import json
import math
import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from pydantic_core import from_json

from ...sampling.grammar.spec import THINK_END, THINK_START, Thinking
from .tools import CallFormat

T = TypeVar("T")
Waiting = Generator[None, None, T]

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("(?:[^"\\]|\\.)*")'
    r'\s*,\s*"(?:arguments|parameters)"\s*:\s*'
)
_UNFINISHED = re.compile(r"\s*|-|[.eE][+-]?|t(ru?)?|f(a(ls?)?)?|n(ul?)?|\\?u[0-9a-fA-F]{0,4}")
_NOT_PLAIN = re.compile(r'["\\\x00-\x1f]')


class Part(NamedTuple):
    """A call is `call` with its name, `arguments`, then `end`, `cut` (off) or `retract`.

    After `retract`, the whole call comes again as text.
    """

    kind: Literal["reasoning", "text", "call", "arguments", "end", "cut", "retract"]
    text: str = ""


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold besides text."""

    thinking: Thinking = "no"
    calls: CallFormat | None = None
    names: frozenset[str] = frozenset()
    enforced: bool = False  # a grammar keeps the calls well formed


class ReplyParser:
    def __init__(self, expected: ReplyFormat, hold: float = math.inf) -> None:
        """A call is kept back until it is whole, or its arguments are longer than `hold`."""
        self._expected, self._hold = expected, hold
        self._chars: list[str] = []
        self._at = 0
        self._ended = self._cut_off = False
        self._out: list[Part] = []
        self._held: list[Part] | None = None  # of a call that has not been announced yet
        self._unsent: list[str] = []  # arguments read since the last chunk
        self._arguments = ""
        self._sound = True  # the arguments so far can grow into JSON
        self._in_string = False
        self.is_reasoning = expected.thinking == "open"
        self._coroutine = self._reply()

    def feed(self, text: str) -> list[Part]:
        self._chars += text
        next(self._coroutine, None)
        self._send_arguments()
        parts, self._out = self._out, []
        return parts

    def finish(self, text: str, *, cut_off: bool) -> list[Part]:
        self._ended, self._cut_off = True, cut_off
        return self.feed(text)

    def _reply(self) -> Waiting[None]:
        yield from self._reasoning()
        form, at_start = self._expected.calls, True
        while (yield from self._peek()):
            start = self._at
            if form and (form.opener or at_start):
                yield from self._skip_space()
                if (yield from self._skip(form.opener)) and (yield from self._calls(form)):
                    continue
            self._at, at_start = start, False
            yield from self._copy("text", past_space=bool(form and form.opener))

    def _reasoning(self) -> Waiting[None]:
        if self._expected.thinking == "optional":
            yield from self._skip_space()
            self.is_reasoning = yield from self._skip(THINK_START)
            self._at *= self.is_reasoning
        if self.is_reasoning:
            yield from self._skip_space()
        while self.is_reasoning and (yield from self._peek()):
            start = self._at
            yield from self._skip_space()
            if (yield from self._skip(THINK_END)):
                self.is_reasoning = False
                if (yield from self._skip("\n")):
                    yield from self._skip("\n")
            else:
                self._at = start
                yield from self._copy("reasoning", past_space=True)

    def _calls(self, form: CallFormat) -> Waiting[bool]:
        """All the calls that follow one opener. If there are none, nothing is consumed for good."""
        yield from self._skip_one_of("[" if form.closer == "]" else "")
        found, end = False, self._at
        while (yield from self._call(form, first=not found)):
            found = True
            if (yield from self._skip_one_of(form.closer)):
                return True
            yield from self._skip_one_of(*form.commas)
            end = self._at
        # Under a grammar, only the token limit breaks a call. Its beginning is no text.
        begun = bool(form.opener) or self._chars[end : end + 1] == ["{"]
        unfinished = self._expected.enforced and self._cut_off and begun and not found
        self._at = len(self._chars) if unfinished else end
        return found or unfinished

    def _call(self, form: CallFormat, first: bool) -> Waiting[bool]:
        self._held, self._arguments, self._sound = [], "", True
        if (yield from self._peek()) == "{":
            ending = yield from self._object_call()
        else:
            ending = (yield from self._bare_call()) if first and "[ARGS]" in form.head else None
        self._send_arguments(may_release=False)
        if ending is not None:
            self._out += [*(self._held or ()), Part(ending)]
        elif self._held is None:
            self._out.append(Part("retract"))
        self._held = None
        return ending is not None

    def _object_call(self) -> Waiting[Literal["end", "cut"] | None]:
        """`{"name": ..., "arguments": {...}}`. Only with its keys in that order can it stream."""
        start, name = self._at, None
        self._at += 1
        closed = yield from self._scan(stop_at_inner_object=True)
        if closed is None:
            head = _HEAD.fullmatch(self._since(start))
            name = str(_loads(head[1])) if head else ""
            known = name in self._expected.names
            if known and (ending := (yield from self._arguments_of(name))) != "end":
                return ending
            closed = yield from self._scan()
        call = _loads(self._since(start)) if closed else None
        if name in self._expected.names:
            return "end" if call else "cut" if self._cut_off and not closed else None
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
            return None
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        arguments = _loads(arguments) if isinstance(arguments, str) else arguments
        if name not in self._expected.names or not isinstance(arguments, dict):
            return None
        text = json.dumps(arguments, ensure_ascii=False)
        self._held = [Part("call", name), Part("arguments", text)]
        return None if _loads(text) is None else "end"  # 1e999 comes back as Infinity

    def _bare_call(self) -> Waiting[Literal["end", "cut"] | None]:
        """`name[ARGS]{...}`, or `name[CALL_ID]id[ARGS]{...}`."""
        start = self._at
        for name in sorted(self._expected.names):
            self._at = start
            if not (yield from self._skip(name)):
                continue
            if (yield from self._skip("[CALL_ID]")):
                while (yield from self._peek()).isalnum():
                    self._at += 1
            if (yield from self._skip("[ARGS]")) and (yield from self._peek()) == "{":
                return (yield from self._arguments_of(name))
        return None

    def _arguments_of(self, name: str) -> Waiting[Literal["end", "cut"] | None]:
        self._held, self._unsent, start = [Part("call", name)], ["{"], self._at
        self._at += 1
        if (yield from self._scan(into=self._unsent)):
            return None if _loads(self._since(start)) is None else "end"
        return "cut" if self._cut_off and _can_grow(self._since(start)) else None

    def _scan(
        self, into: list[str] | None = None, stop_at_inner_object: bool = False
    ) -> Waiting[bool | None]:
        """Past the brace that closes this object. False at the text's end; None if stopped."""
        depth, in_string, escaped = 1, False, False
        while depth and (char := (yield from self._peek())):
            if in_string:
                in_string, escaped = escaped or char != '"', not escaped and char == "\\"
            elif char == "{" and stop_at_inner_object:
                return None
            else:
                in_string, depth = char == '"', depth + (char == "{") - (char == "}")
            self._at, self._in_string = self._at + 1, in_string
            if into is not None:
                into.append(char)
        return not depth

    def _send_arguments(self, may_release: bool = True) -> None:
        """Clients parse arguments as they come, so nothing is released that they would choke on."""
        if self._unsent:
            new = "".join(self._unsent)
            self._unsent.clear()
            self._arguments += new
            # Long arguments are mostly the insides of strings, which need no new look.
            plain = self._in_string and not _NOT_PLAIN.search(self._arguments[-len(new) - 12 :])
            if not (plain or self._expected.enforced or self._hold == math.inf):
                self._sound = self._sound and _can_grow(self._arguments)
            if self._sound:
                (self._out if self._held is None else self._held).append(Part("arguments", new))
        if self._held and may_release and self._sound and len(self._arguments) > self._hold:
            self._out += self._held
            self._held = None

    def _copy(self, kind: Literal["text", "reasoning"], past_space: bool) -> Waiting[None]:
        """One character, or a run of whitespace that is known to lead to no marker."""
        start = self._at
        if past_space:
            yield from self._skip_space()
        self._at = max(self._at, start + 1)
        if self._out and self._out[-1].kind == kind:
            self._out[-1] = Part(kind, self._out[-1].text + self._since(start))
        else:
            self._out.append(Part(kind, self._since(start)))

    def _skip_one_of(self, *words: str) -> Waiting[bool]:
        """And the whitespace around it, whether or not it is there."""
        yield from self._skip_space()
        for word in filter(None, words):
            if (yield from self._skip(word)):
                yield from self._skip_space()
                return True
        return False

    def _skip_space(self) -> Waiting[None]:
        while (yield from self._peek()).isspace():
            self._at += 1

    def _skip(self, word: str) -> Waiting[bool]:
        for offset, char in enumerate(word):
            if (yield from self._peek(offset)) != char:
                return False
        self._at += len(word)
        return True

    def _peek(self, offset: int = 0) -> Waiting[str]:
        """Empty past the end of the reply."""
        while self._at + offset >= len(self._chars):
            if self._ended:
                return ""
            yield
        return self._chars[self._at + offset]

    def _since(self, start: int) -> str:
        return "".join(self._chars[start : self._at])


def _loads(text: str) -> object:
    """None unless it is strict JSON that every client can read."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return None


def _can_grow(text: str) -> bool:
    """It is the start of some JSON. Each of the two parsers overlooks what the other finds."""
    try:
        from_json(text, allow_partial=True, allow_inf_nan=False)
        json.loads(text)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated") or bool(_UNFINISHED.fullmatch(text, error.pos))
    except ValueError:
        return False
    return True

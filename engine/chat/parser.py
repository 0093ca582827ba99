"""Splits a reply into reasoning, text and tool calls as it arrives."""

import math
from dataclasses import dataclass

from ...sampling.constraints import THINK_END, THINK_START, Thinking
from .formats.base import CallFormat
from .reader import ParseStep, Part, ReplyReader


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold besides text."""

    thinking: Thinking = "no"
    calls: CallFormat | None = None
    names: frozenset[str] = frozenset()  # of the tools that may be called
    enforced: bool = False  # a grammar keeps the calls well formed


class ReplyParser:
    def __init__(self, expected: ReplyFormat, max_held_chars: float = math.inf) -> None:
        """A call is kept back until it is whole, or its arguments pass `max_held_chars`."""
        self._expected = expected
        self._reader = ReplyReader(expected.names, max_held_chars, expected.enforced)
        self.is_reasoning = expected.thinking == "open"
        self._coroutine = self._read_reply()

    def feed(self, text: str) -> list[Part]:
        self._reader.chars += text
        next(self._coroutine, None)
        return self._reader.take_parts()

    def finish(self, text: str, *, cut_off: bool) -> list[Part]:
        self._reader.ended, self._reader.cut_off = True, cut_off
        return self.feed(text)

    def _read_reply(self) -> ParseStep[None]:
        yield from self._read_reasoning()
        reader, form, at_start = self._reader, self._expected.calls, True
        while (yield from reader.peek()):
            start = reader.position
            if form and (form.opener or at_start):
                yield from reader.skip_space()
                if (yield from reader.skip(form.opener)) and (yield from self._read_calls(form)):
                    continue
            reader.position, at_start = start, False
            yield from reader.copy("text", past_space=bool(form and form.opener))

    def _read_reasoning(self) -> ParseStep[None]:
        reader = self._reader
        if self._expected.thinking == "optional":
            yield from reader.skip_space()
            self.is_reasoning = yield from reader.skip(THINK_START)
            if not self.is_reasoning:
                reader.position = 0
        if self.is_reasoning:
            yield from reader.skip_space()
        while self.is_reasoning and (yield from reader.peek()):
            start = reader.position
            yield from reader.skip_space()
            if (yield from reader.skip(THINK_END)):
                self.is_reasoning = False
                if (yield from reader.skip("\n")):
                    yield from reader.skip("\n")
            else:
                reader.position = start
                yield from reader.copy("reasoning", past_space=True)

    def _read_calls(self, form: CallFormat) -> ParseStep[bool]:
        """Reads all the calls that follow one opener. Returns False if there are none."""
        reader = self._reader
        yield from reader.skip_one_of("[" if form.closer == "]" else "")
        found, end = False, reader.position
        while (yield from reader.try_call(form.read_call(reader, first=not found))):
            found = True
            if (yield from reader.skip_one_of(form.closer)):
                return True
            yield from reader.skip_one_of(*form.commas)
            end = reader.position
        # Under a grammar only the token limit can break a call, so its start is not shown as text.
        begun = bool(form.opener) or reader.chars[end : end + 1] == ["{"]
        unfinished = self._expected.enforced and reader.cut_off and begun and not found
        reader.position = len(reader.chars) if unfinished else end
        return found or unfinished

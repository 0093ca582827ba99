"""Splits a reply into reasoning, text and tool calls as it arrives."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...sampling.constraints import Thinking
from .formats.base import CallFormat
from .reader import ParseStep, Part, ReplyReader
from .reasoning import THINK, ThinkTags


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold besides text."""

    thinking: Thinking = "no"
    calls: CallFormat | None = None
    names: frozenset[str] = frozenset()  # of the tools that may be called
    enforced: bool = False  # a grammar keeps the calls well formed
    schemas: Mapping[str, Any] = field(default_factory=dict)  # of each tool's arguments
    think_tags: ThinkTags = THINK
    forced: bool = False  # that grammar permits nothing but calls


class ReplyParser:
    def __init__(self, expected: ReplyFormat, max_held_chars: float = math.inf) -> None:
        """A call is kept back until it is whole, or its arguments pass `max_held_chars`."""
        self._expected = expected
        self._reader = ReplyReader(
            expected.names, expected.schemas, max_held_chars, expected.enforced
        )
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
                if (yield from self._skip_opener(form)) and (yield from self._read_calls(form)):
                    continue
                if self._expected.forced and reader.cut_within(form.opener):
                    return
            reader.position, at_start = start, False
            yield from reader.copy("text", past_space=bool(form and form.opener))

    def _skip_opener(self, form: CallFormat) -> ParseStep[bool]:
        """A grammar guards only what follows the real opener, so under one nothing else counts."""
        if (yield from self._reader.skip(form.opener)):
            return True
        lenient = bool(form.implied_opener) and not self._expected.enforced
        return lenient and (yield from self._reader.comes_next(form.implied_opener))

    def _read_reasoning(self) -> ParseStep[None]:
        reader, (start_tag, end_tag) = self._reader, self._expected.think_tags
        if self._expected.thinking == "optional":
            yield from reader.skip_space()
            self.is_reasoning = yield from reader.skip(start_tag)
            if not self.is_reasoning:
                reader.position = 0
        if self.is_reasoning:
            yield from reader.skip_space()
        while self.is_reasoning and (yield from reader.peek()):
            start = reader.position
            yield from reader.skip_space()
            if (yield from reader.skip(end_tag)):
                self.is_reasoning = False
                if (yield from reader.skip("\n")):
                    yield from reader.skip("\n")
            else:
                reader.position = start
                yield from reader.copy("reasoning", past_space=True)

    def _read_calls(self, form: CallFormat) -> ParseStep[bool]:
        """Reads all the calls that follow one opener. Returns False if there are none."""
        reader = self._reader
        # Mistral lists its calls, and so does many a model that is taught the generic format.
        listed = yield from reader.skip_one_of("[" if form.opener else "")
        found, end = False, reader.position
        while (yield from reader.try_call(form.read_call(reader, first=not found))):
            found = True
            closed = listed and form.closer != "]" and (yield from reader.skip_one_of("]"))
            if (yield from reader.skip_one_of(form.closer)) or closed:
                return True
            if reader.cut_within(form.closer):
                reader.position = len(reader.chars)
                return True
            yield from reader.skip_one_of(*form.commas)
            end = reader.position
        # Under a grammar only the token limit can break a call, so its start is not shown as text.
        begun = bool(form.opener) or reader.chars[end : end + 1] == ["{"]
        unfinished = self._expected.enforced and reader.cut_off and begun and not found
        reader.position = len(reader.chars) if unfinished else end
        return found or unfinished

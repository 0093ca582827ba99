"""Splits a reply into reasoning, text and tool calls as it arrives."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal

from ...sampling.constraints import Thinking
from .channels import Header, read_header, skip_end_of_message
from .formats.base import CallFormat
from .formats.harmony import Harmony
from .reader import ParseStep, Part, ReplyReader
from .reasoning import THINK, ReasoningFormat


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold besides text."""

    thinking: Thinking = "no"
    calls: CallFormat | None = None
    names: frozenset[str] = frozenset()  # of the tools that may be called
    enforced: bool = False  # a grammar keeps the calls well formed
    schemas: Mapping[str, Any] = field(default_factory=dict)  # of each tool's arguments
    reasoning: ReasoningFormat = THINK
    forced: bool = False  # that grammar permits nothing but calls
    constrained: bool = False  # the request's own grammar shapes the text
    channels: bool = False  # the reply is a series of Harmony's messages
    prefilled: bool = False  # it goes on from a text that the request has begun
    lead: str = ""  # the template's own newline, with which the model starts its turn

    @property
    def thinks_anywhere(self) -> bool:
        """A constrained text is returned whole, whatever tokens it holds."""
        return self.reasoning.anywhere and not self.constrained

    @property
    def first_characters(self) -> frozenset[str]:
        """Those of all markers that count in the middle of a text or a thought."""
        form, reasoning = self.calls, self.reasoning
        markers = [*reasoning.tags, *reasoning.markers, *(reasoning.answer_tags or ()), "<|"]
        markers += [form.opener, form.other_opener, form.implied_opener] if form else []
        return frozenset(marker.lstrip()[:1] for marker in markers if marker)

    @property
    def needs_markers(self) -> bool:
        may_think = self.thinking != "no" or self.thinks_anywhere
        return self.calls is not None or may_think or self.channels

    @property
    def is_plain(self) -> bool:
        """All of the reply is its text, so it needs no parser."""
        return not (self.needs_markers or self.lead)


@cache
def _shared(characters: frozenset[str]) -> frozenset[str]:
    """All streams then read one set, which stays in the processor's cache."""
    return characters


class ReplyParser:
    def __init__(self, expected: ReplyFormat, max_held_chars: float = math.inf) -> None:
        """A call is kept back until it is whole, or its arguments pass `max_held_chars`."""
        self._expected = expected
        self._reader = ReplyReader(
            expected.names, expected.schemas, max_held_chars, expected.enforced
        )
        self.is_reasoning = expected.thinking == "open"
        self._is_thought_unclosed = False  # a call ended it, so its end tag may still come
        self.is_in_header = expected.channels and not expected.prefilled
        self._copying: Literal["text", "reasoning"] | None = None
        self._openers = _shared(expected.first_characters)
        self._coroutine = self._read_messages() if expected.channels else self._read_reply()

    def feed(self, text: str) -> list[Part]:
        reader = self._reader
        reader.chars += text
        # Text that starts no marker, and ends in no space that one could follow, is only copied.
        if self._copying and text[-1:].strip() and self._openers.isdisjoint(text):
            reader.position += len(text)
            return [Part(self._copying, text)]
        next(self._coroutine, None)
        return reader.take_parts()

    def finish(self, text: str, *, cut_off: bool) -> list[Part]:
        self._reader.ended, self._reader.cut_off, self._copying = True, cut_off, None
        return self.feed(text)

    def _has_more(self, copying: Literal["text", "reasoning"] | None) -> ParseStep[bool]:
        """Waits for a character. Meanwhile `feed` may copy ordinary text by itself."""
        self._copying = copying
        has_more = bool((yield from self._reader.peek()))
        self._copying = None
        return has_more

    def _read_reply(self) -> ParseStep[None]:
        reader, expected, skip_end = self._reader, self._expected, None
        if not expected.constrained:
            yield from reader.skip(expected.lead)
        has_reasoned = yield from self._read_reasoning()
        if has_reasoned and not expected.constrained and (tags := expected.reasoning.answer_tags):
            if (yield from reader.skip_one_of(tags[0])):
                skip_end = partial(self._skip_last, tags[1])
            elif reader.cut_within(tags[0]):
                return
        yield from self._read_text(expected.calls, skip_end)

    def _read_messages(self) -> ParseStep[None]:
        """Reads Harmony's messages. Two of one kind in a row get a newline between them."""
        reader, previous = self._reader, None
        while (yield from reader.peek()):
            header = (yield from read_header(reader)) if self.is_in_header else Header()
            is_thought = header.is_analysis and not header.recipient
            self.is_reasoning = is_thought and self._expected.thinking != "no"
            self.is_in_header, start = False, reader.position
            call = header.tool and reader.read_json_arguments(header.tool)
            if call and (yield from reader.try_call(call)):
                previous = None
                yield from reader.skip_space()
            else:
                reader.position, kind = start, "reasoning" if self.is_reasoning else "text"
                if not (yield from reader.peek()) and (reader.cut_off or not header.recipient):
                    return
                if kind == previous:
                    reader.emit(kind, "\n")
                if header.recipient:  # a call that is malformed, or to no tool of the request
                    reader.emit("text", f"to={header.recipient} ")
                previous = kind
            yield from self._read_rest_of_message(header)
            self.is_reasoning, self.is_in_header = False, True

    def _read_rest_of_message(self, header: Header) -> ParseStep[None]:
        reader, form = self._reader, self._expected.calls
        skip_end = partial(skip_end_of_message, reader)
        if self.is_reasoning:
            while (yield from self._has_more("reasoning")) and not (yield from skip_end()):
                yield from reader.copy("reasoning", past_space=False)
            return
        # A constrained text is the reply's last message, whatever tokens it holds.
        is_last = self._expected.constrained and not header.recipient
        in_text = None if isinstance(form, Harmony) else form
        yield from self._read_text(in_text, None if is_last else skip_end)

    def _read_text(
        self, form: CallFormat | None, skip_end: Callable[[], ParseStep[bool]] | None
    ) -> ParseStep[None]:
        """Reads text and the calls within it, until the reply ends or `skip_end` finds its end."""
        reader, reasoning, at_start = self._reader, self._expected.reasoning, True
        while (yield from self._has_more(None if at_start else "text")):
            if skip_end and (yield from skip_end()):
                return
            start = reader.position
            if self._is_thought_unclosed and (yield from reader.skip(reasoning.tags[1])):
                self._is_thought_unclosed = False
                yield from reader.skip_space()
                continue
            if self._expected.thinks_anywhere and (yield from self._read_later_thought()):
                continue
            if form and (form.opener or at_start):
                yield from reader.skip_space()
                opened = yield from self._skip_opener(form)
                if (opened or (form.prompt_opens and at_start)) and (
                    yield from self._read_calls(form, opened and bool(form.opener))
                ):
                    continue
                if self._expected.forced and (
                    reader.cut_within(form.opener) or (form.prompt_opens and reader.cut_off)
                ):
                    return
            reader.position, at_start = start, False
            yield from reader.copy("text", past_space=bool(form and form.opener))

    def _skip_last(self, tag: str) -> ParseStep[bool]:
        """Moves past `tag` if only whitespace follows it."""
        reader, start = self._reader, self._reader.position
        if (yield from reader.skip(tag)):
            yield from reader.skip_space()
            if not (yield from reader.peek()):
                return True
        reader.position = start
        return reader.cut_within(tag)

    def _skip_opener(self, form: CallFormat) -> ParseStep[bool]:
        """A grammar guards only what follows the real opener, so under one nothing else counts."""
        reader = self._reader
        if (yield from reader.skip(form.opener)):
            return True
        if self._expected.enforced or self._expected.constrained:
            return False
        if form.other_opener and (yield from reader.skip(form.other_opener)):
            return True
        return bool(form.implied_opener) and (yield from reader.comes_next(form.implied_opener))

    def _read_reasoning(self) -> ParseStep[bool]:
        """Returns whether the reply has any."""
        reader, expected = self._reader, self._expected
        start_tag, start = expected.reasoning.tags[0], reader.position
        if expected.thinking == "optional":
            yield from reader.skip_space()
            self.is_reasoning = yield from reader.skip(start_tag)
            if not self.is_reasoning:
                reader.position = start
        if not self.is_reasoning:
            return False
        yield from self._read_thought()
        return True

    def _read_later_thought(self) -> ParseStep[bool]:
        """Reads a thought within the text, or a start tag that is cut after its marker."""
        reader, reasoning = self._reader, self._expected.reasoning
        if not (yield from reader.comes_next(reasoning.markers[0])):
            return False
        if (yield from reader.skip(reasoning.tags[0])):
            self.is_reasoning = True
            yield from self._read_thought()
            return True
        if is_cut := reader.cut_within(reasoning.tags[0]):
            reader.position = len(reader.chars)
        return is_cut

    def _read_thought(self) -> ParseStep[None]:
        """Reads from just after the start tag, up to a call or past the end tag."""
        reader, end_tag = self._reader, self._expected.reasoning.tags[1]
        yield from reader.skip_space()
        while self.is_reasoning and (yield from self._has_more("reasoning")):
            start = reader.position
            yield from reader.skip_space()
            if (yield from reader.skip(end_tag)):
                self.is_reasoning = False
                if (yield from reader.skip("\n")):
                    yield from reader.skip("\n")
            elif (yield from self._call_comes_next()):
                self.is_reasoning, self._is_thought_unclosed = False, True
            else:
                reader.position = start
                yield from reader.copy("reasoning", past_space=True)

    def _call_comes_next(self) -> ParseStep[bool]:
        """A thought may mention the opener, so only a call to one of the tools ends it."""
        reader, expected, form = self._reader, self._expected, self._expected.calls
        if not (form and form.ends_reasoning and (yield from reader.comes_next(form.opener))):
            return False
        if expected.enforced or expected.constrained:  # the grammar knows only these spellings
            for head in form.heads(expected.names):
                if (yield from reader.comes_next(head)):
                    return True
            return False
        start = reader.position
        yield from reader.skip_one_of(form.opener)
        name = yield from form.read_head(reader)
        reader.position = start
        return name is not None

    def _read_calls(self, form: CallFormat, has_opener: bool) -> ParseStep[bool]:
        """Reads all the calls that follow one opener. Returns False if there are none."""
        reader = self._reader
        # Mistral lists its calls, and so does many a model that is taught the generic format.
        listed = yield from reader.skip_one_of("[" if has_opener else "")
        found, end = False, reader.position
        while (yield from reader.try_call(form.read_call(reader, first=not found))):
            found = True
            closed = listed and form.closer != "]" and (yield from reader.skip_one_of("]"))
            if (yield from reader.skip_one_of(form.closer)):
                return True
            if reader.cut_within(form.closer):
                reader.position = len(reader.chars)
                return True
            if closed:
                return True
            yield from reader.skip_one_of(*form.commas)
            end = reader.position
        # Under a grammar only the token limit can break a call, so its start is not shown as text.
        # Where calls are listed up to an `end`, that holds for the later ones too.
        begun = has_opener or (not form.opener and reader.chars[end : end + 1] == ["{"])
        unfinished = self._expected.enforced and reader.cut_off and begun
        unfinished = unfinished and (not found or bool(form.end))
        reader.position = len(reader.chars) if unfinished else end
        return found or unfinished

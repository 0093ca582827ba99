"""Groups one choice's events into content blocks of reasoning, text and tool calls."""

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, NamedTuple

from ..events import Event
from .parser import ReplyFormat, ReplyParser
from .reader import Part

# A stream cannot take a call back, so one that no grammar guards is held until it is whole, unless
# its arguments grow longer than this.
HELD_CHARACTERS = 200


@dataclass(eq=False)
class ContentBlock:
    kind: Literal["reasoning", "text", "call"]
    index: int  # its position among the turn's blocks
    name: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    whole: bool = True  # false if it was cut off, or is a call that proved malformed
    events: list[Event] = field(default_factory=list)  # a text block's tokens, for their logprobs

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(NamedTuple):
    """What an event did to a block. Streaming protocols send a frame or a delta for each."""

    action: Literal["open", "add", "close"]
    block: ContentBlock
    text: str = ""
    events: tuple[Event, ...] = ()


class Turn:
    """An assistant's turn, as it is being generated. Every chat protocol writes from one."""

    def __init__(self, expected: ReplyFormat, *, stream: bool) -> None:
        max_held_chars = math.inf if not stream else 0 if expected.enforced else HELD_CHARACTERS
        self._parser = ReplyParser(expected, max_held_chars)
        self._open: ContentBlock | None = None
        self._pending_events: list[Event] = []
        self.blocks: list[ContentBlock] = []
        self.token_ids: list[int] = []
        self.reasoning_tokens = 0
        self.last: Event | None = None

    @property
    def cut_off(self) -> bool:
        return self.last is not None and self.last.finish_reason in (
            "length",
            "repetition",
            "abort",
        )

    @property
    def calls_tools(self) -> bool:
        """Whether the model ended the reply itself, with calls that can all be run."""
        calls = [block.whole for block in self.blocks if block.kind == "call"]
        return bool(calls) and all(calls) and not self.cut_off

    def of_kind(self, kind: str) -> list[ContentBlock]:
        return [block for block in self.blocks if block.kind == kind]

    def joined(self, kind: str) -> str:
        """All of its text or reasoning, for a message that has one field for each."""
        return "".join(self.lead(block) + block.text for block in self.of_kind(kind))

    def lead(self, block: ContentBlock) -> str:
        """In a joined text, a newline stands where calls came between its words."""
        earlier = self.blocks[: block.index]
        since = [*takewhile(lambda each: each.kind == "call", reversed(earlier))]
        before = earlier[: len(earlier) - len(since)]
        follows_text = block.kind == "text" and bool(before) and before[-1].kind == "text"
        return "\n" * (follows_text and any(call.whole for call in since))

    def add(self, event: Event) -> list[Change]:
        self.last, was_reasoning = event, self._parser.is_reasoning
        was_in_header = self._parser.is_in_header
        if event.finish_reason:
            parts = self._parser.finish(event.text, cut_off=self.cut_off)
        else:
            parts = self._parser.feed(event.text)
        if event.token_id is not None:
            self.token_ids.append(event.token_id)
            self.reasoning_tokens += was_reasoning or self._parser.is_reasoning
            self._pending_events += [event] if event.piece else []
        changes = [change for part in parts for change in self._apply(part)]
        if parts or was_reasoning or was_in_header:
            self._pending_events.clear()
        if event.finish_reason and self._open:
            self._open.whole = not self.cut_off
            changes += self._close()
        return changes

    def _apply(self, part: Part) -> Iterator[Change]:
        if part.kind in ("end", "cut", "retract"):
            assert self._open is not None
            self._open.whole = part.kind == "end"
            yield from self._close()
            return
        if part.kind != "arguments" and not (self._open and self._open.kind == part.kind):
            yield from self._close()
            self._open = ContentBlock(
                part.kind, len(self.blocks), part.text if part.kind == "call" else ""
            )
            self.blocks.append(self._open)
            yield Change("open", self._open)
        if part.kind != "call":
            assert self._open is not None
            events, self._pending_events = (
                (self._pending_events, []) if part.kind == "text" else ([], self._pending_events)
            )
            self._open.pieces.append(part.text)
            self._open.events += events
            yield Change("add", self._open, part.text, tuple(events))

    def _close(self) -> Iterator[Change]:
        if self._open is not None:
            block, self._open = self._open, None
            yield Change("close", block)

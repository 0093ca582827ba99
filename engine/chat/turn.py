"""Groups one choice's events into content blocks of reasoning, text and tool calls."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, takewhile
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from ..events import Event
from .parser import ReplyFormat, ReplyParser

# A stream cannot take a call back, so one that no grammar guards is held until it is whole, unless
# its arguments grow longer than this.
HELD_CHARACTERS = 200


@dataclass(eq=False, slots=True)
class ContentBlock:
    kind: Literal["reasoning", "text", "call"]
    index: int  # its position among the turn's blocks
    name: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    whole: bool = True  # false if it was cut off, or is a call that proved malformed
    malformed: bool = False  # it proved so before any limit ended the reply
    events: list[Event] = field(default_factory=list)  # a text block's tokens, for their logprobs

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(NamedTuple):
    """What an event did to a block. Streaming protocols send a frame or a delta for each."""

    action: Literal["open", "add", "close"]
    block: ContentBlock
    text: str = ""
    events: Sequence[Event] = ()


class Turn:
    """An assistant's turn, as it is being generated. Every chat protocol writes from one."""

    def __init__(self, expected: ReplyFormat, *, stream: bool, keeps_events: bool = False) -> None:
        """`keeps_events` gives text blocks their tokens, for a protocol with logprobs there."""
        self._keeps_events = keeps_events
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

    def add_all(self, events: list[Event]) -> list[Change]:
        """As `add` for each, but what they add to a block in a row is one change."""
        if len(events) == 1:
            return self.add(events[0])
        joined, changes = [], (change for event in events for change in self.add(event))
        for (action, block), same in groupby(changes, itemgetter(0, 1)):
            _, _, texts, tokens = zip(*same, strict=True)
            joined.append(Change(action, block, "".join(texts), [*chain.from_iterable(tokens)]))
        return joined

    def add(self, event: Event) -> list[Change]:
        parser, changes = self._parser, list[Change]()
        self.last, was_reasoning, was_in_header = event, parser.is_reasoning, parser.is_in_header
        if event.finish_reason:
            parts = parser.finish(event.text, cut_off=self.cut_off)
        else:
            parts = parser.feed(event.text)
        if event.token_id is not None:
            self.token_ids.append(event.token_id)
            self.reasoning_tokens += was_reasoning or parser.is_reasoning
            if event.piece and self._keeps_events:
                self._pending_events.append(event)
        for kind, text in parts:
            self._apply(kind, text, changes)
        if parts or was_reasoning or was_in_header:
            self._pending_events.clear()
        if event.finish_reason and self._open:
            self._open.whole = not self.cut_off
            self._close(changes)
        return changes

    def _apply(self, kind: Any, text: str, changes: list[Change]) -> None:
        block = self._open
        if kind in ("end", "cut", "retract"):
            assert block is not None
            block.whole, block.malformed = kind == "end", kind == "retract" and not self.cut_off
            self._close(changes)
            return
        if block is None or kind not in (block.kind, "arguments"):
            self._close(changes)
            block = self._open = ContentBlock(
                kind, len(self.blocks), text if kind == "call" else ""
            )
            self.blocks.append(block)
            changes.append(Change("open", block))
        if kind != "call":
            events = ()
            if kind == "text" and self._pending_events:
                events, self._pending_events = self._pending_events, []
                block.events += events
            block.pieces.append(text)
            changes.append(Change("add", block, text, events))

    def _close(self, changes: list[Change]) -> None:
        if self._open is not None:
            changes.append(Change("close", self._open))
            self._open = None

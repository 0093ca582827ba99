"""Follows JSON byte by byte, and remembers what each guarded container has held so far."""

import json
from bisect import bisect_left
from decimal import Decimal
from typing import NamedTuple

WHITESPACE = b" \t\n"
_WORDS = (b"true", b"false", b"null")
_IN_SCALAR = b"0123456789.+-E" + b"".join(_WORDS)
_QUOTE, _BACKSLASH = b'"\\'


class Container(NamedTuple):
    start: int  # where its latest item or key starts in the text
    is_array: bool
    guarded: bool
    seen: tuple[bytes, ...] = ()  # its items or keys, sorted
    settled: bool = False  # the latest one is complete, and so in `seen`


class Scanner(NamedTuple):
    """An immutable state, so that any number of continuations can be tried from it.

    The text has no whitespace and one spelling for each scalar, so equal values have equal bytes.
    """

    stack: tuple[Container, ...] = ()  # empty outside every guarded container
    text: bytes = b""
    scalar: bytes = b""  # the unfinished one, as written
    escaping: bool = False
    spaced: bool = False  # whitespace came last, after which a grammar may permit less

    @property
    def in_string(self) -> bool:
        return self.scalar.startswith(b'"')

    def step(self, byte: int, opens_guarded: bool = False) -> "Scanner | None":
        """Return the state after `byte`, or None if that repeats an item or a key.

        Text that is not JSON ends the scan, since some other branch of the grammar has won.
        """
        stack, text, scalar, escaping, _ = self
        if not (stack or opens_guarded):
            return self
        written = bytes([byte])
        if self.in_string:
            if byte == _QUOTE and not escaping:
                return self._finish(scalar + written)
            escaping = byte == _BACKSLASH and not escaping
            return Scanner(stack, text, scalar + written, escaping) if byte >= 32 else Scanner()
        if byte in _IN_SCALAR:
            if scalar + written in _WORDS:
                return self._finish(scalar + written)
            if byte in b"eE" and scalar[-1:].isdigit() and self._in_set():
                return None  # after 0e, every way to go on would be another 0
            return Scanner(stack, text, scalar + written)
        if scalar:
            ended = self._finish(scalar)
            return ended and ended.step(byte, opens_guarded)
        if byte in WHITESPACE:
            return Scanner(stack, text, spaced=True)
        if byte == _QUOTE:
            return Scanner(stack, text, written)
        text += written
        if byte in b"[{":
            return Scanner((*stack, Container(len(text), written == b"[", opens_guarded)), text)
        if byte in b"]}":
            return Scanner(stack[:-1], text)._settle() if stack[1:] else Scanner()
        if written == b",":
            return Scanner((*stack[:-1], stack[-1]._replace(start=len(text), settled=False)), text)
        return Scanner(stack, text) if written == b":" else Scanner()

    def risks(self) -> tuple[tuple[Container, bytes], ...]:
        """Return each container whose unfinished item or key is the start of an earlier one."""
        found = []
        for container in self.stack:
            if container.seen and not container.settled:
                for spelling in _spellings(self.scalar):
                    begun = self.text[container.start :] + spelling
                    index = bisect_left(container.seen, begun)
                    if index < len(container.seen) and container.seen[index].startswith(begun):
                        found.append((container, begun))
        return tuple(found)

    def risky_bytes(self) -> set[int]:
        """Return the bytes that may lead on towards a repeat."""
        if not (risks := self.risks()):
            return set()
        found = set(b"\\" if self.in_string else WHITESPACE + b"-.0,]}")
        for container, begun in risks:
            for item in container.seen[bisect_left(container.seen, begun) :]:
                if not item.startswith(begun):
                    break
                found.update(item[len(begun) : len(begun) + 1])
        return found

    def _in_set(self) -> bool:
        return any(container.guarded and container.is_array for container in self.stack)

    def _finish(self, scalar: bytes) -> "Scanner | None":
        canonical = _canonical(scalar)
        return Scanner(self.stack, self.text + canonical)._settle() if canonical else Scanner()

    def _settle(self) -> "Scanner | None":
        """Record the value that has just ended, if it is a guarded item or key."""
        top = self.stack[-1]
        if top.settled or not top.guarded:
            return self
        item = self.text[top.start :]
        spellings = {item, _canonical(item) if b"{" in item else item}  # the order of keys is moot
        if not spellings.isdisjoint(top.seen):
            return None
        top = top._replace(seen=tuple(sorted([*top.seen, *spellings])), settled=True)
        return Scanner((*self.stack[:-1], top), self.text)


def _canonical(written: bytes) -> bytes:
    """Return the one spelling of a JSON value, or nothing if it is not JSON."""
    try:
        value = json.loads(written.decode())
        if isinstance(value, float):
            return f"{Decimal(int(value) if value.is_integer() else repr(value)):f}".encode()
        return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode()
    except ValueError:
        return b""


def _spellings(scalar: bytes) -> set[bytes]:
    """Return an unfinished scalar as written, and as it would be spelled if it ended here."""
    if scalar.startswith(b'"'):
        return {(b"\\" in scalar and _canonical(scalar + b'"')[:-1]) or scalar}
    return {scalar, _canonical(scalar.removesuffix(b".")) or scalar}

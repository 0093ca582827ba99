"""Takes out of a mask the tokens that repeat an item or a key, or leave no way but to repeat one.

Few tokens can do either: those that go on spelling an earlier item, and those that end a value.
Only they are tried, on the grammar's own matcher, which is rolled back after each, even
if the time runs out.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...constraints import GrammarError
from ..forced import ByteTokens
from . import CAPTURE
from .scanner import Scanner

if TYPE_CHECKING:
    import xgrammar

# The bytes to try in search of a new value, the likeliest first. Whitespace never helps.
_OUTSIDE_STRINGS = b'123456789"[{]},:0.-truefalsn'
_INSIDE_STRINGS = bytes(dict.fromkeys([*range(48, 245), *range(32, 48)]))
_FLOAT_DIGITS = 16  # further digits may not change a number's value
_STRING_HEAD = re.compile(rb'(?s)(?:[^"\\]|\\.)*')
_ENDS_A_VALUE = re.compile(rb'(?s)[],}]|".*"|^[-.\d]*[eE]')


class _Groups(NamedTuple):
    """Tokens in groups, each of which one member can stand for."""

    tokens: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(cls, keys: dict[int, bytes]) -> "_Groups":
        numbers = {key: number for number, key in enumerate(set(keys.values()))}
        return cls(np.array(list(keys), int), np.array([numbers[k] for k in keys.values()], int))


class TokenIndex:
    """The vocabulary, arranged for the guard."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces, self.byte_tokens = pieces, ByteTokens(pieces)
        order = sorted(range(len(pieces)), key=pieces.__getitem__)
        self._order, self._sorted = np.array(order), [pieces[token] for token in order]
        quoting = {token: piece for token, piece in enumerate(pieces) if b'"' in piece}
        # Tokens that end a string alike are one group. If several are permitted, each leaves the
        # others' values unused, so what comes before the quote does not matter.
        self.in_string = _Groups.of({t: _STRING_HEAD.sub(b"", p, 1) for t, p in quoting.items()})
        self.after_backslash = _Groups.of(quoting)
        self.elsewhere = _Groups.of(
            {t: re.sub(rb"\s+$", b"", p) for t, p in enumerate(pieces) if _ENDS_A_VALUE.search(p)}
        )

    def starting_with(self, prefix: bytes) -> np.ndarray:
        first = bisect_left(self._sorted, prefix)
        return self._order[first : bisect_left(self._sorted, prefix + b"\xff\xff", first)]


class GuardState(NamedTuple):
    """The caches are a part of the state, since they hold only for the current item or string."""

    scanner: Scanner
    viable: dict[object, bool]
    cleared: set[int]


class DistinctGuard:
    """It belongs to one sequence. `index` is called only once a guarded container opens."""

    def __init__(self, matcher: "xgrammar.GrammarMatcher", index: Callable[[], TokenIndex]) -> None:
        self._matcher, self._index = matcher, index
        self._scanner = Scanner()
        self._viable: dict[object, bool] = {}  # by the state's risks, for the current item
        self._cleared: set[int] = set()  # groups of tokens known to be safe in the current string
        self._check_time: Callable[[], None] = lambda: None

    def follow(self, piece: bytes) -> None:
        """Read a token's bytes, before the matcher accepts it."""
        if not (self._scanner.stack or b"[" in piece or b"{" in piece):
            return
        for offset in range(len(piece)):
            before = self._scanner
            after = self._step(before, piece, offset)
            if after is None:
                raise GrammarError("an item or a key was repeated").for_request()
            if before.escaping or after.escaping or not after.in_string:
                self._cleared.clear()
            if len(after.stack) != len(before.stack) or len(self._viable) > 10_000:
                self._viable.clear()
            self._scanner = after

    def restrict(self, mask: np.ndarray, check_time: Callable[[], None]) -> None:
        """Clear the bits of the tokens that may not come next."""
        if not self._scanner.stack:
            return
        self._check_time, index = check_time, self._index()
        permitted = np.unpackbits(mask.view(np.uint8), bitorder="little")
        self._ban_repeats(self._scanner, b"", permitted, index)
        self._ban_endings(permitted, index)
        mask[:] = np.packbits(permitted, bitorder="little").view(np.int32)
        if not (mask.any() or self._matcher.is_completed()):
            raise GrammarError("no distinct item or key is left to write").for_request()

    def save(self) -> GuardState:
        return GuardState(self._scanner, self._viable.copy(), self._cleared.copy())

    def restore(self, state: GuardState) -> None:
        """Go back to an earlier state, which may be used only once."""
        self._scanner, self._viable, self._cleared = state

    def _step(self, state: Scanner, text: bytes, offset: int) -> Scanner | None:
        """Scan one byte of `text`. The matcher stands at the start of that text."""
        opens = text[offset] in b"[{" and not state.in_string
        if opens:
            opens = self._openings(text[: offset + 1]) > self._openings(text[:offset])
        return state.step(text[offset], opens)

    def _openings(self, text: bytes) -> int:
        """Count the guarded containers that have opened by the end of `text`."""
        moved = bool(text) and self._matcher.accept_string(text)
        count = sum(name == CAPTURE for name, _ in self._matcher.get_captures())
        if moved:
            self._matcher.rollback()
        return count

    def _ban_repeats(
        self, state: Scanner, prefix: bytes, permitted: np.ndarray, index: TokenIndex
    ) -> None:
        """Walk the tokens that start with `prefix`, as far as they spell an earlier item."""
        for byte in state.risky_bytes():
            longer = prefix + bytes([byte])
            tokens = index.starting_with(longer)
            if not permitted[tokens].any():
                continue
            after = self._step(state, longer[-1:], 0)
            if self._matcher.accept_string(longer[-1:]):
                try:
                    if after is not None and self._is_viable(after):
                        self._ban_repeats(after, longer, permitted, index)
                    else:
                        permitted[tokens] = 0
                finally:
                    self._matcher.rollback()

    def _ban_endings(self, permitted: np.ndarray, index: TokenIndex) -> None:
        """Try the tokens that end a value, since a comma is a dead end once every value is used."""
        state = self._scanner
        in_string = index.after_backslash if state.escaping else index.in_string
        tokens, groups = in_string if state.in_string else index.elsewhere
        chosen = permitted[tokens] == 1
        tokens, groups = tokens[chosen], groups[chosen]
        for group, first in zip(*np.unique(groups, return_index=True), strict=True):
            if group in self._cleared:
                continue
            if not self._may_follow(state, index.pieces[tokens[first]]):
                permitted[tokens[groups == group]] = 0
            elif state.in_string:
                self._cleared.add(group)

    def _may_follow(self, state: Scanner | None, text: bytes) -> bool:
        for offset in range(len(text)):
            state = state and self._step(state, text, offset)
        if state is None or not self._matcher.accept_string(text):
            return False
        try:
            return self._is_viable(state)
        finally:
            self._matcher.rollback()

    def _is_viable(self, state: Scanner) -> bool:
        """Whether the grammar can go on from `state`, where the matcher is, to something new."""
        if not (risks := state.risks()):
            return True
        if (key := (risks, state.scalar, state.spaced)) not in self._viable:
            self._check_time()
            self._viable[key] = any(self._may_follow(state, text) for text in self._ways_on(state))
        return self._viable[key]

    def _ways_on(self, state: Scanner) -> list[bytes]:
        # Every earlier item lies within the text, so no repeat can be longer than that.
        most, byte_tokens = len(state.text), self._index().byte_tokens
        if forced := byte_tokens.forced(self._matcher, most, self._check_time):
            return [forced]
        if not state.in_string and b"." in state.scalar and len(state.scalar) > _FLOAT_DIGITS:
            return [b",", b"]", b"}"]
        return [bytes([b]) for b in (_INSIDE_STRINGS if state.in_string else _OUTSIDE_STRINGS)]

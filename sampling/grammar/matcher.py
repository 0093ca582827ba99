"""Tracks one sequence's place in its grammar. It belongs to the sequence, and never to a slot."""

import time

import numpy as np

from .. import bitmask
from ..constraints import GrammarError
from ..rows import PreparedParams
from .compiler import Grammar
from .distinct.guard import DistinctGuard
from .escapes import EscapeCounter

# Limits in CPU time for one token. Under an ambiguous grammar, each costs more than the last.
FILL_SECONDS = 1.0
STOP_CHECK_SECONDS = 0.02  # the only matching that the engine's thread does


class GrammarMatcher:
    """`fill` does the matching, on another thread; nothing else may be called while it runs.

    xgrammar sees no real token as a stop token. Which ones may end the text is decided here, since
    that differs between requests, and a stop id may also be an ordinary part of the text.
    """

    def __init__(self, grammar: Grammar, prepared: PreparedParams) -> None:
        import xgrammar

        self.grammar = grammar
        self._prepared = prepared
        self._matcher = xgrammar.GrammarMatcher(grammar.compiled)
        self._feed = EscapeCounter(self._matcher)
        self._guard = DistinctGuard(self._matcher, lambda: grammar.vocabulary.index)
        self._bytes, self._tokens = bytearray(), 0
        self._unmatched: int | None = None
        # A stop string may start inside a token, so a second matcher follows byte by byte.
        self._by_byte = (
            EscapeCounter(xgrammar.GrammarMatcher(grammar.compiled))
            if prepared.params.stop
            else None
        )
        self._followed = self._characters = 0
        self._complete_lengths = {0} if self._matcher.is_completed() else set()  # in characters
        self.wants_fill = True
        # These four are the results of `fill`.
        self.complete = False  # the text so far satisfies the grammar
        self.fill_seconds = 0.0
        self.error: Exception | None = None
        self.mask: np.ndarray | None = None

    def advance(self, token: int) -> None:
        self._bytes += self.grammar.vocabulary.pieces[token]
        self._tokens += 1
        self._unmatched, self.mask, self.wants_fill = token, None, True

    def may_end_at(self, length: int) -> bool:
        """Whether a stop string may cut the text to `length` characters, by the grammar."""
        if length >= self._characters:
            self._follow_bytes(time.thread_time() + STOP_CHECK_SECONDS)
        return length in self._complete_lengths

    def text(self, length: int) -> str:
        return self._bytes.decode(errors="replace")[:length]

    def fill(self) -> None:
        started = time.thread_time()
        try:
            mask = self._next_mask(started + FILL_SECONDS * self.grammar.vocabulary.scale)
        except Exception as error:
            self.error, mask = error, np.zeros(0, np.int32)
        self.fill_seconds = time.thread_time() - started
        self.mask = mask  # set last, since the engine waits for it

    def _next_mask(self, deadline: float) -> np.ndarray:
        prepared, vocabulary = self._prepared, self.grammar.vocabulary
        if (token := self._unmatched) is not None:
            self._guard.follow(vocabulary.pieces[token])
            if not self._feed.accept_token(token, vocabulary.pieces[token]):
                raise ValueError(f"the grammar refused the token {token}, though permitted")
        self._follow_bytes(deadline)
        size = len(vocabulary.pieces)
        words, mask = -(-size // 32), np.zeros(size // 32 + 1, np.int32)
        self._matcher.fill_next_token_bitmask(mask)
        _check(deadline)
        text = (
            vocabulary.text_mask_after_ed if self._bytes.endswith(b"\xed") else vocabulary.text_mask
        )
        mask = mask[:words] & text[:words]  # xgrammar may set bits for its stop token, and past it
        self._guard.restrict(mask, lambda: _check(deadline))
        self.complete = self._matcher.is_completed()
        if self.complete:
            may_stop = self._tokens >= prepared.params.min_tokens
            ending = prepared.end_ids | prepared.stop_ids if may_stop else prepared.end_ids
            mask |= bitmask.pack(ending, size)[:words]
        return mask

    def _follow_bytes(self, deadline: float) -> None:
        while self._by_byte is not None and self._followed < len(self._bytes):
            _check(deadline)
            byte = self._bytes[self._followed]
            self._followed += 1
            self._characters += byte & 0xC0 != 0x80
            if self._by_byte.accept_byte(byte) and self._by_byte.matcher.is_completed():
                self._complete_lengths.add(self._characters)


def _check(deadline: float) -> None:
    if time.thread_time() > deadline:
        raise GrammarError(
            "it is so ambiguous that one token takes too long; simplify it"
        ).for_request()

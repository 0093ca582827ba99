"""Tracks one sequence's place in its grammar. It belongs to the sequence, and never to a slot."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import bitmask
from ..constraints import GrammarError
from ..rows import PreparedParams
from .compiler import Grammar
from .distinct.guard import DistinctGuard, GuardState
from .escapes import EscapeCounter, FeedState

# Limits in CPU time for one token. Under an ambiguous grammar, each costs more than the last.
FILL_SECONDS = 1.0
STOP_CHECK_SECONDS = 0.02  # the only matching that the engine's thread does
# No draft's mask is started after the first of these times, and one is given up at the second.
LOOKAHEAD_SECONDS = 0.005
LOOKAHEAD_LIMIT_SECONDS = 0.02


def _never() -> bool:
    return False


class _Checkpoint(NamedTuple):
    feed: FeedState
    guard: GuardState
    by_byte: FeedState | None
    followed: int
    characters: int


class _Draft(NamedTuple):
    """A draft that has been matched ahead of the text."""

    token: int
    before: _Checkpoint  # where matching goes back to if another token comes
    mask: np.ndarray
    complete: bool


class GrammarMatcher:
    """`fill` does the matching, on another thread; nothing else may be called while it runs.

    xgrammar sees no real token as a stop token. Which ones may end the text is decided here, since
    that differs between requests, and a stop id may also be an ordinary part of the text.

    After `expect`, matching runs ahead of the text. It stays there for as long as the tokens that
    come equal the drafts, and is rolled back at the first that differs.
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
        # The lengths at which the text is complete: in characters, to the same length in bytes.
        self._complete_lengths = {0: 0} if self._matcher.is_completed() else {}
        self._expected: list[int] = []
        self._must_hurry: Callable[[], bool] = _never
        self._ahead: deque[_Draft] = deque()
        self._known_mask: np.ndarray | None = None  # for the text so far
        self.wants_fill = True
        # These five are the results of `fill`.
        self.complete = False  # the text so far satisfies the grammar
        self.fill_seconds = 0.0  # for the last mask that was not a draft's
        self.error: Exception | None = None
        self.draft_masks: list[np.ndarray] = []  # the one at j follows the drafts up to j
        self.mask: np.ndarray | None = None

    def expect(self, drafts: list[int], must_hurry: Callable[[], bool] = _never) -> None:
        """Asks the next `fill` for the mask after each draft too.

        `draft_masks` stops short at a draft that is not permitted or would end the reply, at an
        error, when the time is up, and once `must_hurry` says so.
        """
        self._must_hurry = must_hurry
        self._expected, self.mask, self.wants_fill = drafts, None, True

    def advance(self, token: int) -> None:
        """A `fill` must come before the next call, unless `token` is a draft that has a mask."""
        if self._ahead and self._ahead[0].token == token:
            _, _, self._known_mask, self.complete = self._ahead.popleft()
        else:
            self._drop_drafts()
            self._unmatched, self._known_mask = token, None
        self._bytes += self.grammar.vocabulary.pieces[token]
        self._tokens += 1
        self.mask, self.wants_fill = None, True

    def may_end_at(self, length: int) -> bool:
        """Whether a stop string may cut the text to `length` characters, by the grammar."""
        if length >= self._characters:
            self._follow_bytes(time.thread_time() + STOP_CHECK_SECONDS)
        size = self._complete_lengths.get(length)
        return size is not None and size <= len(self._bytes)

    def text(self, length: int) -> str:
        return self._bytes.decode(errors="replace")[:length]

    def fill(self) -> None:
        started = time.thread_time()
        drafts, self._expected, self.draft_masks = self._expected, [], []
        try:
            self._drop_drafts()
            if self._known_mask is None:
                limit = FILL_SECONDS * self.grammar.vocabulary.scale
                self._known_mask = self._next_mask(started + limit)
                self.fill_seconds = time.thread_time() - started
            if drafts and self.error is None:
                self._look_ahead(drafts, self._known_mask)
                self.draft_masks = [draft.mask for draft in self._ahead]
        except Exception as error:
            self.error, self._known_mask = error, np.zeros(0, np.int32)
        self.mask = self._known_mask  # set last, since the engine waits for it

    def _look_ahead(self, drafts: list[int], mask: np.ndarray) -> None:
        """Matches the drafts as if they were text, and then takes them out of the text again."""
        vocabulary, started = self.grammar.vocabulary, time.thread_time()
        size, tokens, complete = len(self._bytes), self._tokens, self.complete
        for token in drafts:
            is_late = time.thread_time() - started > LOOKAHEAD_SECONDS * vocabulary.scale
            if is_late or self._must_hurry() or not self._continues(token, mask):
                break
            before = self._save()
            self._bytes += vocabulary.pieces[token]
            self._tokens += 1
            self._unmatched = token
            try:
                mask = self._next_mask(started + LOOKAHEAD_LIMIT_SECONDS * vocabulary.scale)
            except Exception:  # if the text does get here, an ordinary fill meets the error again
                self._restore(before)
                break
            self._ahead.append(_Draft(token, before, mask, self.complete))
        del self._bytes[size:]
        self._tokens, self.complete, self._unmatched = tokens, complete, None

    def _continues(self, token: int, mask: np.ndarray) -> bool:
        """Whether `mask` permits `token`, and the reply would go on after it."""
        prepared = self._prepared
        if not 0 <= token < len(self.grammar.vocabulary.pieces) or token in prepared.end_ids:
            return False
        may_stop = self.complete and self._tokens >= prepared.params.min_tokens
        if may_stop and token in prepared.stop_ids:
            return False
        return bool(int(mask[token // 32]) >> token % 32 & 1)

    def _drop_drafts(self) -> None:
        if self._ahead:
            self._restore(self._ahead[0].before)
            self._ahead.clear()

    def _save(self) -> _Checkpoint:
        by_byte = self._by_byte and self._by_byte.save()
        return _Checkpoint(
            self._feed.save(), self._guard.save(), by_byte, self._followed, self._characters
        )

    def _restore(self, saved: _Checkpoint) -> None:
        self._feed.restore(saved.feed)
        self._guard.restore(saved.guard)
        if self._by_byte is not None and saved.by_byte is not None:
            self._by_byte.restore(saved.by_byte)
            self._followed, self._characters = saved.followed, saved.characters
            lengths = self._complete_lengths
            while lengths and next(reversed(lengths.values())) > saved.followed:
                lengths.popitem()

    def _next_mask(self, deadline: float) -> np.ndarray:
        prepared, vocabulary = self._prepared, self.grammar.vocabulary
        if (token := self._unmatched) is not None:
            self._guard.follow(vocabulary.pieces[token])
            if not self._feed.accept_token(token, vocabulary.pieces[token]):
                raise ValueError(f"the grammar refused the token {token}, though permitted")
        self._follow_bytes(deadline)
        size = len(vocabulary.pieces)
        words = bitmask.grammar_word_count(size)
        mask = np.zeros(bitmask.matcher_word_count(size), np.int32)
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
                self._complete_lengths.setdefault(self._characters, self._followed)


def _check(deadline: float) -> None:
    if time.thread_time() > deadline:
        raise GrammarError(
            "it is so ambiguous that one token takes too long; simplify it"
        ).for_request()

"""Reads ahead in a sequence's grammar, for the text that it forces and the tokens that it permits.

xgrammar's `find_jump_forward_string` is not used, since nothing bounds it: it never returns for
`root ::= "a" root`, and takes most of a second for the regex `(a{1000}){1000}`. A step waits for
its guesses, so forced text is read a byte at a time, from the masks.
"""

from functools import lru_cache
from time import thread_time

import numpy as np

from ...sampling.grammar.compiler import Grammar
from ...sampling.grammar.escapes import EscapeCounter
from ..tokenizer.tokenizer import Tokenizer

MOST_BYTES = 64  # of forced text that is read at once
# Limits in CPU time, for a vocabulary whose scale is 1. A mask's first use costs about 1 ms.
GUESS_SECONDS = 0.004  # after which a guess is cut short
TOKEN_SECONDS = 0.001  # the credit that each token of the output earns
MOST_CREDIT_SECONDS = 0.05
# Where two of these may come next, nothing is forced. That spares the masks of free text, which
# are the costly ones.
_PROBES = (b" ", b"e", b"1", b"\n", b'"', b"a", b"0")


class Speller:
    """Turns text into tokens. There is one for the engine."""

    def __init__(self, tokenizer: Tokenizer, pieces: list[bytes]) -> None:
        self._tokenizer, self._pieces = tokenizer, pieces
        self._byte_tokens = {piece[0]: t for t, piece in enumerate(pieces) if len(piece) == 1}
        self._bytes = bytes(self._byte_tokens)
        tokens = np.array([*self._byte_tokens.values()], int)
        self._words, self._bits = tokens // 32, (1 << tokens % 32).astype(np.int32)
        self.spell = lru_cache(4096)(self._spell)

    def only_byte(self, mask: np.ndarray) -> bytes:
        """The byte that every permitted token starts with, if there is one."""
        (found,) = (mask[self._words] & self._bits).nonzero()
        return self._bytes[found[0] : found[0] + 1] if len(found) == 1 else b""

    def _spell(self, text: bytes) -> tuple[int, ...]:
        """The tokens that a model would write for `text`, or its start, in the middle of a reply.

        Some tokenizers put a space before a text, so a second try encodes it after an anchor.
        """
        if not text:
            return ()
        best, longest = ((self._byte_tokens[text[0]],) if text[0] in self._byte_tokens else ()), 0
        for anchor in b"", b"\n":
            tokens = self._tokenizer.encode((anchor + text).decode(errors="ignore"))
            pieces = [self._pieces[t] if t < len(self._pieces) else b"" for t in tokens]
            first = last = pieces.index(anchor) + 1 if anchor and anchor in pieces else 0
            length = 0
            while last < len(pieces) and pieces[last] and text.startswith(pieces[last], length):
                length, last = length + len(pieces[last]), last + 1
            if length > longest:
                best, longest = tuple(tokens[first:last]), length
            if length == len(text):
                break
        return best


class Scout:
    """A matcher of its own for one sequence, since other threads use the sequence's.

    A guess is `follow`, then any number of `accept`s, and then `rewind`. The scout does not know
    of `uniqueItems` or repeated keys, so the real mask may refuse a token that it permits.
    """

    def __init__(self, grammar: Grammar, speller: Speller, prompt_length: int) -> None:
        import xgrammar

        self._matcher = xgrammar.GrammarMatcher(grammar.compiled)
        self._feed, self._speller = EscapeCounter(self._matcher), speller
        self.pieces, self._scale = grammar.vocabulary.pieces, grammar.vocabulary.scale
        self._mask = np.zeros(len(self.pieces) // 32 + 1, np.int32)
        self._followed, self._ahead = prompt_length, 0
        self._credit, self._started = MOST_CREDIT_SECONDS, 0.0

    @property
    def is_late(self) -> bool:
        return self._spent() > GUESS_SECONDS

    @property
    def is_too_slow(self) -> bool:
        return self._credit < 0

    def follow(self, tokens: list[int]) -> bool:
        """Whether it has caught up with `tokens` in time. If not, the next call goes on."""
        self._started = thread_time()
        while self._followed < len(tokens):
            if self.is_late:
                return False
            token = tokens[self._followed]
            if not self._feed.accept_token(token, self.pieces[token]):
                raise ValueError(f"the grammar refused the token {token}")
            self._followed += 1
            self._credit += TOKEN_SECONDS
        return True

    def permits(self, token: int) -> bool:
        return bool(piece := self.pieces[token]) and self._permits(piece)

    def accept(self, token: int) -> bool:
        accepted = self._matcher.accept_string(self.pieces[token])
        self._ahead += accepted
        return accepted

    def forced(self, after: bytes = b"") -> bytes:
        """The text that must come next, or that must come after the text `after`."""
        matcher, text = self._matcher, b""
        if after and not matcher.accept_string(after):
            return b""
        permitted = filter(self._permits, _PROBES)
        if not (next(permitted, None) and next(permitted, None)):
            while len(text) < MOST_BYTES and not (matcher.is_completed() or self.is_late):
                matcher.fill_next_token_bitmask(self._mask)
                byte = self._speller.only_byte(self._mask)
                if not (byte and matcher.accept_string(byte)):
                    break
                text += byte
        if steps := len(text) + bool(after):
            matcher.rollback(steps)
        return text

    def rewind(self) -> None:
        """Takes back the accepted tokens, and pays for the time since `follow`."""
        if self._ahead:
            self._matcher.rollback(self._ahead)
        self._ahead, self._credit = 0, min(self._credit - self._spent(), MOST_CREDIT_SECONDS)

    def _permits(self, text: bytes) -> bool:
        if accepted := self._matcher.accept_string(text):
            self._matcher.rollback()
        return accepted

    def _spent(self) -> float:
        return (thread_time() - self._started) / self._scale

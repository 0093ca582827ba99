"""Reads ahead in a sequence's grammar, for the text that it forces and the tokens it permits."""

from functools import lru_cache
from time import thread_time

from ...sampling.grammar.compiler import Grammar
from ...sampling.grammar.escapes import EscapeCounter
from ...sampling.grammar.forced import ByteTokens, permits
from ..tokenizer.tokenizer import Tokenizer

MOST_BYTES = 64  # of forced text that is read at once
# Limits in CPU time, for a vocabulary whose scale is 1. A mask's first use costs about 1 ms.
GUESS_SECONDS = 0.004  # after which a guess is cut short
TOKEN_SECONDS = 0.001  # the credit that each token of the output earns
MOST_CREDIT_SECONDS = 0.05


class Speller:
    """Turns text into tokens. There is one for the engine."""

    def __init__(self, tokenizer: Tokenizer, pieces: list[bytes]) -> None:
        self._tokenizer, self._pieces = tokenizer, pieces
        self.byte_tokens = ByteTokens(pieces)
        self.spell = lru_cache(4096)(self._spell)

    def _spell(self, text: bytes) -> tuple[int, ...]:
        """The tokens that a model would write for `text`, or its start, in the middle of a reply.

        Some tokenizers put a space before a text, so a second try encodes it after an anchor.
        """
        if not text:
            return ()
        of_byte = self.byte_tokens.of_byte
        best, longest = ((of_byte[text[0]],) if text[0] in of_byte else ()), 0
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
        return bool(piece := self.pieces[token]) and permits(self._matcher, piece)

    def accept(self, token: int) -> bool:
        accepted = self._matcher.accept_string(self.pieces[token])
        self._ahead += accepted
        return accepted

    def forced(self, after: bytes = b"") -> bytes:
        """The text that must come next, or that must come after the text `after`."""
        if after and not self._matcher.accept_string(after):
            return b""
        text = self._speller.byte_tokens.forced(self._matcher, MOST_BYTES, lambda: self.is_late)
        if after:
            self._matcher.rollback()
        return text

    def rewind(self) -> None:
        """Takes back the accepted tokens, and pays for the time since `follow`."""
        if self._ahead:
            self._matcher.rollback(self._ahead)
        self._ahead, self._credit = 0, min(self._credit - self._spent(), MOST_CREDIT_SECONDS)

    def _spent(self) -> float:
        return (thread_time() - self._started) / self._scale

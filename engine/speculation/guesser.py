"""Guesses a sequence's next tokens on the host, and says how likely each is to be right."""

from typing import NamedTuple

from ..scheduler.sequence import Sequence
from ..tokenizer.tokenizer import Tokenizer


class Guess(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that each token is right, given that those before it are


class Guesser:
    """`lookup` is the shortest and longest n-gram to match, or None for forced text alone."""

    def __init__(self, lookup: tuple[int, int] | None, tokenizer: Tokenizer | None) -> None:
        self._lookup, self._tokenizer = lookup, tokenizer

    def guess(self, sequence: Sequence, count: int) -> Guess:
        """Up to `count` tokens that may follow `sequence.tokens`."""
        return Guess([], [])

    def forget(self, sequence: Sequence) -> None:
        """Frees what was kept for a sequence that has ended."""

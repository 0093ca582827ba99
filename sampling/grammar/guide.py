"""One generation's place in its grammar. It belongs to the generation, never to a slot."""

import time

import numpy as np

from .. import bitmask
from ..rows import Recipe
from .compiler import Grammar
from .spec import GrammarError

FILL_SECONDS = 1.0  # of CPU time; under an ambiguous grammar, masks slow as the text grows


class Guide:
    """`fill` may run on another thread; nothing else may be called while it does.

    xgrammar sees no real token as a stop token. Which ones may end the text is decided here, since
    that differs between requests, and a stop id may also be an ordinary part of the text.
    """

    def __init__(self, grammar: Grammar, recipe: Recipe) -> None:
        import xgrammar

        self.grammar = grammar
        self._recipe = recipe
        self._matcher = xgrammar.GrammarMatcher(grammar.compiled)
        # A stop string may start inside a token, so a second matcher follows byte by byte.
        self._by_byte = xgrammar.GrammarMatcher(grammar.compiled) if recipe.params.stop else None
        self.complete = self._matcher.is_completed()  # the text so far satisfies the grammar
        self._complete_lengths = {0} if self.complete else set()  # in characters
        self._bytes, self._characters, self._tokens = bytearray(), 0, 0
        self.mask: np.ndarray | None = None  # for the next token, once filled
        self.fill_seconds = 0.0  # of CPU time, for the last mask
        self.error: Exception | None = None

    def advance(self, token: int) -> None:
        if not self._matcher.accept_token(token):
            raise ValueError(f"the grammar refused the token {token}, which its mask permitted")
        piece = self.grammar.lexicon.pieces[token]
        self._bytes += piece
        self._tokens += 1
        self.complete, self.mask = self._matcher.is_completed(), None
        if self._by_byte is not None:
            for byte in piece:
                self._characters += byte & 0xC0 != 0x80
                if self._by_byte.accept_string(bytes([byte])) and self._by_byte.is_completed():
                    self._complete_lengths.add(self._characters)

    def may_end_at(self, length: int) -> bool:
        """The first `length` characters satisfy the grammar. Kept only under stop strings."""
        return length in self._complete_lengths

    def text(self, length: int) -> str:
        return self._bytes.decode(errors="replace")[:length]

    def fill(self) -> None:
        started, recipe, lexicon = time.thread_time(), self._recipe, self.grammar.lexicon
        size = len(lexicon.pieces)
        words, mask = -(-size // 32), np.zeros(size // 32 + 1, np.int32)
        try:
            self._matcher.fill_next_token_bitmask(mask)
        except Exception as error:
            self.error = error
        text = lexicon.text_mask_after_ed if self._bytes.endswith(b"\xed") else lexicon.text_mask
        mask = mask[:words] & text[:words]  # xgrammar may set bits for its stop token, and past it
        if self.complete:
            may_stop = self._tokens >= recipe.params.min_tokens
            ending = recipe.end_ids | recipe.stop_ids if may_stop else recipe.end_ids
            mask |= bitmask.pack(ending, size)[:words]
        self.fill_seconds = time.thread_time() - started
        if self.fill_seconds > FILL_SECONDS * self.grammar.lexicon.scale:
            why = "it is so ambiguous that one token's mask takes over a second; simplify it"
            self.error = GrammarError(why).for_request()
        self.mask = mask  # last, since this is what the engine waits for

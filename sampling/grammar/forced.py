"""Finds the text that a grammar forces.

xgrammar's `find_jump_forward_string` is not used, since nothing bounds it: it never returns for
`root ::= "a" root`, and takes most of a second for the regex `(a{1000}){1000}`. So forced text is
read a byte at a time, from the masks.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ..bitmask import matcher_word_count

if TYPE_CHECKING:
    import xgrammar

# Where two of these may come next, nothing is forced. That spares the masks of free text, which
# are the costly ones.
_PROBES = (b" ", b"e", b"1", b"\n", b'"', b"a", b"0")


def permits(matcher: "xgrammar.GrammarMatcher", text: bytes) -> bool:
    if accepted := matcher.accept_string(text):
        matcher.rollback()
    return accepted


class ByteTokens:
    """A vocabulary's tokens of one byte. Their bits in a mask say which bytes may come next."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.of_byte = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self._bytes, self._mask_words = bytes(self.of_byte), matcher_word_count(len(pieces))
        tokens = np.array([*self.of_byte.values()], int)
        self._words, self._bits = tokens // 32, (1 << tokens % 32).astype(np.int32)

    def forced(
        self, matcher: "xgrammar.GrammarMatcher", most: int, is_late: Callable[[], bool | None]
    ) -> bytes:
        """Up to `most` bytes of the text that must come next.

        The matcher ends where it began, even if `is_late` raises an error.
        """
        permitted = filter(partial(permits, matcher), _PROBES)
        if next(permitted, None) and next(permitted, None):
            return b""
        text, mask = b"", np.zeros(self._mask_words, np.int32)
        try:
            while len(text) < most and not (matcher.is_completed() or is_late()):
                matcher.fill_next_token_bitmask(mask)
                (found,) = (mask[self._words] & self._bits).nonzero()
                byte = self._bytes[found[0] : found[0] + 1] if len(found) == 1 else b""
                if not (byte and matcher.accept_string(byte)):
                    break
                text += byte
        finally:
            if text:
                matcher.rollback(len(text))
        return text

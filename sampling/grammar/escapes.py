r"""Makes an escape in a bounded JSON string count as one character.

xgrammar's `max_chars` counts text as written, so `\n` would count twice. The grammar therefore
marks each such escape with a capture, and the matcher swaps it for a stand-in of one character.
The stand-in is a surrogate. No token may write one, and in a JSON string a rule accepts one only
where it accepts every character, so the swap never lets invalid text through.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xgrammar

CAPTURE = "tokenloom_escape"
_STAND_IN = b"\xed\xa0\x80"
_LONGEST = len(r"\ud83d\ude00")


class EscapeCounter:
    """Feeds text to a matcher. Near a backslash it goes byte by byte, so that it can roll back."""

    def __init__(self, matcher: "xgrammar.GrammarMatcher") -> None:
        self.matcher = matcher
        self._watched = 0  # how many more bytes may belong to an escape

    def accept_token(self, token: int, piece: bytes) -> bool:
        if self._watched or b"\\" in piece:
            return all(map(self.accept_byte, piece))
        return self.matcher.accept_token(token)

    def accept_byte(self, byte: int) -> bool:
        matcher = self.matcher
        if not matcher.accept_string(bytes([byte])):
            return False
        self._watched = _LONGEST if byte == ord("\\") else max(self._watched - 1, 0)
        if self._watched and (captures := matcher.get_captures()) and captures[-1][0] == CAPTURE:
            matcher.rollback(len(captures[-1][1]))
            self._watched = 0
            return matcher.accept_string(_STAND_IN)
        return True

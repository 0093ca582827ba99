r"""Makes an escape in a bounded JSON string count as one character.

xgrammar's `max_chars` counts text as written, so `\n` would count twice. The grammar therefore
marks each such escape with a capture, and the matcher swaps it for a stand-in of one character.
The stand-in is a surrogate. No token may write one, and in a JSON string a rule accepts one only
where it accepts every character, so the swap never lets invalid text through.
"""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import xgrammar

CAPTURE = "tokenloom_escape"
_STAND_IN = b"\xed\xa0\x80"
_LONGEST = len(r"\ud83d\ude00")


class FeedState(NamedTuple):
    steps: int
    swaps: int
    watched: int


class EscapeCounter:
    """Feeds text to a matcher. Near a backslash it goes byte by byte, so that it can roll back."""

    def __init__(self, matcher: "xgrammar.GrammarMatcher") -> None:
        self.matcher = matcher
        self._watched = 0  # how many more bytes may belong to an escape
        self._steps = 0  # in the matcher's history, where a token or a string is one step
        self._swaps: list[tuple[int, bytes]] = []  # each escape, after the steps that precede it

    def accept_token(self, token: int, piece: bytes) -> bool:
        if self._watched or b"\\" in piece:
            return all(map(self.accept_byte, piece))
        accepted = self.matcher.accept_token(token)
        self._steps += accepted
        return accepted

    def accept_byte(self, byte: int) -> bool:
        matcher = self.matcher
        if not self._accept(bytes([byte])):
            return False
        self._watched = _LONGEST if byte == ord("\\") else max(self._watched - 1, 0)
        if self._watched and (captures := matcher.get_captures()) and captures[-1][0] == CAPTURE:
            escape = captures[-1][1]
            self._roll_back_to(self._steps - len(escape))
            self._swaps.append((self._steps, escape))
            self._watched = 0
            return self._accept(_STAND_IN)
        return True

    def save(self) -> FeedState:
        return FeedState(self._steps, len(self._swaps), self._watched)

    def restore(self, state: FeedState) -> None:
        """Goes back to an earlier state, which may lie inside an escape that was swapped since."""
        while len(self._swaps) > state.swaps:
            steps, escape = self._swaps.pop()
            self._roll_back_to(steps)
            for byte in escape:
                self._accept(bytes([byte]))
        self._roll_back_to(state.steps)
        self._watched = state.watched

    def _accept(self, text: bytes) -> bool:
        accepted = self.matcher.accept_string(text)
        self._steps += accepted
        return accepted

    def _roll_back_to(self, steps: int) -> None:
        if steps < self._steps:
            self.matcher.rollback(self._steps - steps)
            self._steps = steps

"""Turns a choice's token bytes into text that is safe to send at once."""

from codecs import utf_8_decode
from collections.abc import Callable, Iterator


class IncrementalDetokenizer:
    """Holds back half a character, and any suffix that may grow into a stop string.

    The work for a token depends on the stop strings, never on the length of the text so far.
    """

    __slots__ = (
        *("length", "_undecoded", "_stops", "_held", "_openers"),
        *("_include_stop", "_may_end_at"),
    )

    def __init__(
        self,
        stops: tuple[str, ...] = (),
        *,
        include_stop: bool = False,
        may_end_at: Callable[[int], bool] | None = None,
    ) -> None:
        """A stop string counts only if `may_end_at` accepts the length it would leave."""
        self._may_end_at = may_end_at
        self._stops = stops
        self._openers = frozenset(stop[0] for stop in stops)
        self._include_stop = include_stop
        self._undecoded = b""  # the start of a character
        self._held = ""
        self.length = 0  # characters decoded, whether sent or held, less any cut by a stop

    def add(self, piece: bytes, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text to send now, and the stop string that `piece` completed, if any."""
        piece = self._undecoded + piece
        new, used = utf_8_decode(piece, "replace", False)
        self._undecoded = piece[used:]
        self.length += len(new)
        if not self._stops or not new or (not self._held and self._openers.isdisjoint(new)):
            return new, None
        seen, text = len(self._held), self._held + new
        if may_stop and (found := min(self._new_stops(text, seen), default=None)):
            _, stop, kept = found
            self.length -= len(text) - kept
            self._held = ""
            return text[:kept], stop
        cut = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut], None

    def _new_stops(self, text: str, seen: int) -> Iterator[tuple[int, str, int]]:
        """Yields (start, stop string, length of text kept) for each stop that ends past `seen`."""
        for stop in self._stops:
            start = text.find(stop, max(0, seen - len(stop) + 1))
            while start >= 0:
                kept = start + len(stop) if self._include_stop else start
                if self._may_end_at is None or self._may_end_at(self.length - len(text) + kept):
                    yield start, stop, kept
                start = text.find(stop, start + 1)

    def flush(self) -> str:
        """Returns the text held back for a stop string. An unfinished character is dropped."""
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    """Finds where the longest suffix of `text` that is a prefix of `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start

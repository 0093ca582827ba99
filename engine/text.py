"""Turns a choice's token bytes into text that is safe to send at once."""

import codecs

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """Holds back half a character, and any ending that may grow into a stop string.

    The work for a token depends on the stop strings, never on the length of the text so far.
    """

    def __init__(self, stops: tuple[str, ...] = (), *, include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._decoder = _Utf8Decoder("replace")
        self._held = ""
        self.length = 0  # characters decoded, whether sent or held

    def add(self, piece: bytes, *, may_stop: bool = True) -> tuple[str, str | None]:
        """The text to send now, and the stop string that ends it, if one was just completed."""
        new = self._decoder.decode(piece)
        self.length += len(new)
        if not self._stops or not new:
            return new, None
        seen, text = len(self._held), self._held + new
        if may_stop:
            starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
            if found := [(start, stop) for start, stop in starts if start >= 0]:
                start, stop = min(found)
                self._held = ""
                return text[: start + len(stop) if self._include_stop else start], stop
        cut = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        """What was held for a stop string. A character cut off by the end is dropped."""
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; its length if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start

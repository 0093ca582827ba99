"""Splits a batch file, JSON Lines or a JSON array, into the text of each request.

Only one request at a time is held in memory.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ...engine.errors import StartupError

# Undecodable bytes become a lone surrogate, so that they spoil only their own entry.
UNDECODABLE = "\udcff"
codecs.register_error("tokenloom.mark", lambda error: (UNDECODABLE, error.end))  # pyright: ignore

_CHUNK = 2**16
_ARRAY_START = re.compile(r"[\s\ufeff]*\[\s*[{\]]")
_BETWEEN_ITEMS = re.compile(r"[\s\ufeff,\[\]]*")  # so joined arrays, and a last comma, are read too
_DECODER = json.JSONDecoder(strict=False)


def read_entries(path: Path, longest: int) -> Iterator[tuple[int, str]]:
    """Yields each entry with the number of the line that it starts on."""
    with path.open("rb") as raw:
        stream = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "tokenloom.mark")
        is_array = _ARRAY_START.match(stream.read(_CHUNK))
        stream.seek(0)
        yield from _items(stream, longest, path) if is_array else _lines(stream, longest)


def _lines(stream: TextIO, longest: int) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank. One longer than `longest` is cut just past that."""
    for number, text in enumerate(iter(lambda: stream.readline(longest + 1), ""), 1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = stream.readline(2**20)
        if text := text.removesuffix("\n").lstrip("\ufeff \t"):  # joined files have inner BOMs
            yield number, text


def _items(stream: TextIO, longest: int, path: Path) -> Iterator[tuple[int, str]]:
    """Raises `StartupError` at broken JSON, since nothing then shows where the next item starts."""
    text, line, unclosed = "", 1, 0
    while True:
        gap = _BETWEEN_ITEMS.match(text)[0]  # pyright: ignore[reportOptionalSubscript]
        text, line = text[len(gap) :], line + gap.count("\n")
        unclosed += gap.count("[") - gap.count("]")
        try:
            end = _DECODER.raw_decode(text)[1]
        except (ValueError, RecursionError) as error:
            if len(text) <= longest and (more := stream.read(max(_CHUNK, len(text)))):
                text += more
                continue
            if not text and not unclosed:
                return
            reason = getattr(error, "msg", "a value is too large") if text else "it is not closed"
            if len(text) > longest:
                reason += f", or the item from line {line} is over {longest:,} characters"
            line += getattr(error, "lineno", 1) - 1
            raise StartupError(f"{path} is not a valid JSON array: line {line}: {reason}") from None
        yield line, text[:end]
        text, line = text[end:], line + text.count("\n", 0, end)

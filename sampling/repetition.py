"""Notices an output that is stuck in a loop. It only watches: no token is changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .checks import check_integer
from .errors import invalid, refuse

MAX_PATTERN_SIZE = 1024
_KEYS = {
    "max_pattern_size": MAX_PATTERN_SIZE,
    "min_pattern_size": MAX_PATTERN_SIZE,
    "min_count": 2**31,
}


def check_repetition_detection(field: str, value: Any) -> dict[str, int]:
    if not isinstance(value, Mapping) or not value.keys() <= _KEYS.keys():
        raise refuse(field, f"an object with the keys {', '.join(_KEYS)}", value)
    checked = {
        key: 0 if value.get(key) is None else check_integer(f"{field}.{key}", value[key], 0, most)
        for key, most in _KEYS.items()
    }
    if checked["min_pattern_size"] > checked["max_pattern_size"]:
        raise invalid(field, ": min_pattern_size exceeds max_pattern_size")
    if checked["max_pattern_size"] and checked["min_count"] < 2:
        raise invalid(field, ": min_count must be at least 2")
    return checked


class RepetitionDetector:
    """A token costs one pass over the pattern sizes, however long the output or large the count."""

    def __init__(self, max_pattern_size: int, min_pattern_size: int, min_count: int) -> None:
        self._first = max(1, min_pattern_size) - 1
        self._recent = np.full(max_pattern_size, -1, np.int64)  # the latest first
        # For each size, how many tokens in a row have equalled the one that far before them.
        self._runs = np.zeros(max_pattern_size - self._first, np.int64)
        self._needed = np.arange(self._first + 1, max_pattern_size + 1) * (min_count - 1)

    def add(self, token: int) -> bool:
        """Adds a token, and says whether the output now ends in `min_count` copies of a pattern."""
        self._runs += 1
        self._runs *= self._recent[self._first :] == token
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._runs >= self._needed).any())

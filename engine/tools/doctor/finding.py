"""What a check reports."""

from collections.abc import Callable
from typing import NamedTuple


class Finding(NamedTuple):
    measure: str
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value <= self.limit  # so NaN fails


Check = tuple[str, Callable[[], Finding]]

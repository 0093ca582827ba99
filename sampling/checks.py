"""Checks on the values that users give, and the types that options and flags are declared with."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal

from .errors import invalid, refuse


def check_integer(field: str, value: Any, low: float, high: float = math.inf) -> int:
    """A whole number may be written as a float."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_whole or not low <= int(value) <= high:
        raise refuse(field, _integer_range(low, high), value)
    return int(value)


def _integer_range(low: float, high: float) -> str:
    return "an integer" + f" from {low}" * (low != -math.inf) + f" to {high}" * (high != math.inf)


def check_boolean(field: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refuse(field, "true or false", value)
    return value


def check_text(field: str, value: Any) -> str:
    if not isinstance(value, str):
        raise refuse(field, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        reason = f" is not valid Unicode: half a surrogate pair at index {error.start}"
        raise invalid(field, reason) from None
    return value


def check_list(field: str, value: Any, most: float = math.inf) -> tuple[Any, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise refuse(field, "a list", value)
    items = tuple(value)
    if len(items) > most:
        raise invalid(field, f" has {len(items):,} entries; the limit is {most:,}")
    return items


def check_token_ids(field: str, value: Any, vocab_size: float = math.inf) -> tuple[int, ...]:
    """JAX clamps a bad index in silence, so every id is checked here, on the host."""
    ids = check_list(field, value.tolist() if hasattr(value, "tolist") else value)
    if not all(type(token) is int for token in ids):
        ids = tuple(check_integer(field, token, 0) for token in ids)
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        bad = next(token for token in ids if not 0 <= token < vocab_size)
        known = "" if vocab_size == math.inf else f" (0 to {vocab_size - 1:,})"
        raise invalid(field, f" holds the token id {bad}, which is outside the vocabulary{known}")
    return ids


@dataclass(frozen=True)
class Integer:
    low: float = -math.inf
    high: float = math.inf
    json_type: ClassVar[Any] = int

    def check(self, field: str, value: Any) -> int:
        return check_integer(field, value, self.low, self.high)

    def __str__(self) -> str:
        return _integer_range(self.low, self.high)


@dataclass(frozen=True)
class Number:
    low: float
    high: float = math.inf
    above: bool = False  # `low` itself is out of range
    json_type: ClassVar[Any] = float

    def check(self, field: str, value: Any) -> float:
        if isinstance(value, Real) and not isinstance(value, bool):
            try:
                number = float(value)
            except OverflowError:
                number = math.inf
            high_enough = number > self.low if self.above else number >= self.low
            if math.isfinite(number) and high_enough and number <= self.high:
                return number
        raise refuse(field, str(self), value)

    def __str__(self) -> str:
        if not self.above:
            return f"a number from {self.low:g} to {self.high:g}"
        upper = "" if self.high == math.inf else f" and at most {self.high:g}"
        return f"a number above {self.low:g}{upper}"


@dataclass(frozen=True)
class OneOf:
    choices: tuple[str, ...]

    @property
    def json_type(self) -> Any:
        return Literal[self.choices]

    def check(self, field: str, value: Any) -> str:
        if value not in self.choices:
            raise refuse(field, str(self), value)
        return value

    def __str__(self) -> str:
        choices = self.choices
        return " or ".join(choices) if len(choices) == 2 else f"one of {', '.join(choices)}"


@dataclass(frozen=True)
class Checked:
    """Any other type. `check` takes the field and its value, and returns its own copy of that."""

    json_type: Any
    check: Callable[[str, Any], Any]


ValueType = Integer | Number | OneOf | Checked
BOOLEAN = Checked(bool, check_boolean)

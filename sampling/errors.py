"""The one error for bad input, and the checks that raise it."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any


class InvalidRequestError(ValueError):
    """A prompt or option that cannot be applied. `field` names it."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(field, message)
        self.field = field
        self.message = message

    def __str__(self) -> str:
        return self.message


def refuse(field: str, wanted: str, value: Any) -> InvalidRequestError:
    return InvalidRequestError(field, f"{field} must be {wanted}, got {reprlib.repr(value)}")


def check_integer(field: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        upper = "" if high == math.inf else f" to {high}"
        raise refuse(field, f"an integer from {low}{upper}", value)
    return int(value)


def check_number(field: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """A finite number in [low, high], or in (low, high] with `above`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if math.isfinite(number) and low <= number <= high and not (above and number == low):
            return number
    if not above:
        raise refuse(field, f"a number from {low:g} to {high:g}", value)
    upper = "" if high == math.inf else f" and at most {high:g}"
    raise refuse(field, f"a number above {low:g}{upper}", value)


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
        message = f"{field} is not valid Unicode: half a surrogate pair at index {error.start}"
        raise InvalidRequestError(field, message) from None
    return value


def check_list(field: str, value: Any, most: float = math.inf) -> tuple[Any, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise refuse(field, "a list", value)
    items = tuple(value)
    if len(items) > most:
        raise InvalidRequestError(
            field, f"{field} has {len(items):,} entries; the limit is {most:,}"
        )
    return items


def check_token_ids(field: str, value: Any, vocab_size: float = math.inf) -> tuple[int, ...]:
    """JAX clamps a bad index in silence, so every id is checked here, on the host."""
    ids = check_list(field, value.tolist() if hasattr(value, "tolist") else value)
    if not all(type(token) is int for token in ids):
        ids = tuple(check_integer(field, token, 0) for token in ids)
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        bad = next(token for token in ids if not 0 <= token < vocab_size)
        known = "" if vocab_size == math.inf else f" (0 to {vocab_size - 1:,})"
        message = f"{field} holds the token id {bad}, which is outside the vocabulary{known}"
        raise InvalidRequestError(field, message)
    return ids

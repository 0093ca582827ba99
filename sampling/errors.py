"""The errors for bad input."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Self


class FieldPath(str):
    """Marks the part of a message that names a field, so that a route can show its own name."""


class InvalidRequestError(ValueError):
    """A prompt or option that cannot be applied. `field` is its path in the request."""

    def __init__(self, field: str, message: str | Sequence[str]) -> None:
        self.field = field
        self.parts = (message,) if isinstance(message, str) else tuple(message)
        self.message = "".join(self.parts)
        self.prompt_index: int | None = None  # set if the request has several prompts
        super().__init__(field, self.message)

    def __str__(self) -> str:
        return self.message


class ContextLengthError(InvalidRequestError):
    """A prompt, with the `wanted` tokens of its reply, is longer than `limit`.

    Clients react to this one, so each protocol gives it the code and words that they look for.
    For a text that was too long to tokenise whole, `prompt_tokens` is a lower bound.
    """

    prompt_tokens: int
    wanted: int
    limit: int

    def sized(self, prompt_tokens: int, wanted: int, limit: int) -> Self:
        self.prompt_tokens, self.wanted, self.limit = prompt_tokens, wanted, limit
        return self


def invalid(field: str, predicate: str) -> InvalidRequestError:
    """An error whose message is the field's path and then `predicate`, such as " is empty"."""
    return InvalidRequestError(field, (FieldPath(field), predicate))


def refuse(field: str, wanted: str, value: Any) -> InvalidRequestError:
    return invalid(field, f" must be {wanted}, got {reprlib.repr(value)}")


def rename_fields(error: InvalidRequestError, names: Mapping[str, str]) -> InvalidRequestError:
    """The same error, for a caller that has other `names` for the top-level fields."""
    head, dot, rest = error.field.partition(".")
    field = names.get(head, head) + dot + rest

    def spell(path: FieldPath) -> str:
        indexed = path == "prompt" and error.prompt_index is not None
        return (field if path == error.field else path) + f"[{error.prompt_index}]" * indexed

    parts = [spell(part) if isinstance(part, FieldPath) else part for part in error.parts]
    renamed = type(error)(field, parts)
    if isinstance(renamed, ContextLengthError) and isinstance(error, ContextLengthError):
        renamed.sized(error.prompt_tokens, error.wanted, error.limit)
    return renamed

"""A subschema, and the errors that point at one."""

from collections.abc import Iterable, Sequence
from typing import Any

from ...constraints import GrammarError


class Schema(dict[str, Any]):
    """A subschema in draft 2020-12's keywords, which jsonschema can validate with.

    Its own subschemas are `Schema`s too, booleans included. Schemas compare by identity.
    """

    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__  # pyright: ignore

    def __init__(self, keywords: dict[str, Any], path: str, *, implied: bool = False) -> None:
        super().__init__(keywords)
        self.path = path  # its JSON pointer in the user's document
        self.implied = implied  # it spells out what another keyword means

    @property
    def is_false(self) -> bool:
        return "not" in self and not self["not"]

    def optional(self, keyword: str) -> list["Schema"]:
        """Return the subschema under `keyword` as a list of one, or an empty list."""
        return [self[keyword]] if keyword in self else []


TRUE = Schema({}, "#", implied=True)
FALSE = Schema({"not": TRUE}, "#", implied=True)

Keyword = tuple[Schema, str]


class KeywordError(GrammarError):
    """A refusal that dropping the `culprits` would lift."""

    def __init__(self, message: str, culprits: Iterable[Keyword] = ()) -> None:
        super().__init__(message)
        self.culprits = list(culprits)

    def __reduce__(self) -> tuple[Any, ...]:
        return GrammarError, self.args  # the schemas stay in the worker


def cannot_enforce(
    keyword: str, schema: Schema, why: object = "it is not supported"
) -> KeywordError:
    return KeywordError(f"cannot enforce {keyword} at {schema.path}: {why}", [(schema, keyword)])


def pointer(keys: Sequence[str | int]) -> str:
    """Return the JSON pointer for a path of keys, without the leading `#`."""
    return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in keys)


def keys_of(path: str) -> list[str]:
    return [key.replace("~1", "/").replace("~0", "~") for key in path.split("/")[1:]]

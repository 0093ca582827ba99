"""Writes JSON. No one call takes long, since other clients wait for the interpreter meanwhile."""

import json
from collections.abc import Iterable
from itertools import islice
from typing import Any

import orjson

ITEMS_AT_ONCE = 256
_GAP = b"\0"  # JSON never holds it unescaped
_LINE_BREAKS = [(char.encode(), json.dumps(char)[1:-1].encode()) for char in "\x85\u2028\u2029"]


class Encoded:
    """A value that is JSON already. It may stand anywhere in another."""

    __slots__ = ("parts",)

    def __init__(self, parts: list[bytes]) -> None:
        self.parts = parts


def to_json(value: Any) -> bytes:
    """Unicode's line breaks are escaped, since some clients split a stream at them."""
    try:
        text = orjson.dumps(value, _as_fragment)
    except orjson.JSONEncodeError:  # a client's own value: a huge integer, or half a surrogate pair
        return json.dumps(value, separators=(",", ":"), default=_as_objects).encode()
    if not text.isascii():
        for char, escape in _LINE_BREAKS:
            text = text.replace(char, escape)
    return text


def to_parts(value: Any) -> list[bytes]:
    """As `to_json`, but what is `Encoded` in it is not copied."""
    inner: list[Encoded] = []
    try:
        text = orjson.dumps(value, lambda each: inner.append(each) or orjson.Fragment(_GAP))
    except orjson.JSONEncodeError:
        return [to_json(value)]
    first, *others = text.split(_GAP)
    return [
        first,
        *(p for own, rest in zip(inner, others, strict=True) for p in (*own.parts, rest)),
    ]


def lean_list(items: Iterable[Any], at_once: int = ITEMS_AT_ONCE) -> list[Any] | Encoded:
    """A long list is encoded as its items are made, so that they are never all in memory."""
    items, parts = iter(items), []
    if len(some := list(islice(items, at_once))) < at_once:
        return some
    while some:
        own = to_parts(some)
        own[0] = (b"," if parts else b"[") + own[0][1:]
        own[-1] = own[-1][:-1]
        parts += own
        some = list(islice(items, at_once))
    return Encoded([*parts, b"]"])


def _as_fragment(value: Encoded) -> orjson.Fragment:
    return orjson.Fragment(b"".join(value.parts))


def _as_objects(value: Encoded) -> Any:
    return json.loads(b"".join(value.parts))

"""Reads a regex with Python's own parser, since jsonschema judges patterns by Python's `re`.

Where dialects disagree, as on whether `\\w` is ASCII, the result matches only what all of them do.
Under a negation that takes the opposite reading, which is called `wide` here.
"""

import math
import re
import warnings
from dataclasses import dataclass, replace
from functools import cache
from re import _parser  # pyright: ignore[reportAttributeAccessIssue]
from string import ascii_letters, digits
from typing import Any

from ..spec import MAX_REGEX_CHARACTERS, GrammarError
from . import patterns as p
from .patterns import ANYTHING, EMPTY, NOTHING, Pattern, Ranges

_NON_ASCII = ((128, p.END),)
_ASCII_CLASSES = {"DIGIT": digits, "SPACE": " \t\n\r\f\v", "WORD": ascii_letters + digits + "_"}
_UNSUPPORTED = {
    "AT": "word boundaries",
    "ASSERT": "lookbehinds",
    "ASSERT_NOT": "lookbehinds",
    "GROUPREF": "backreferences",
    "GROUPREF_EXISTS": "conditionals",
    "ATOMIC_GROUP": "atomic groups",
    "POSSESSIVE_REPEAT": "possessive repeats",
}


def whole_match(regex: str) -> Pattern:
    items, reader = _parse(regex)
    return reader.read(items, EMPTY, at_start=True)


def any_match(regex: str, *, wide: bool = False) -> Pattern:
    """Texts that hold a match. With `wide`, all that any dialect might say so of."""
    items, reader = _parse(regex)
    reader = replace(reader, wide=wide)
    later = p.sequence(ANYTHING, p.ANY_CHARACTER, reader.read(items, ANYTHING, at_start=False))
    return p.either(reader.read(items, ANYTHING, at_start=True), later)


def _parse(regex: str) -> tuple[Any, "_Reader"]:
    if len(regex) > MAX_REGEX_CHARACTERS:
        raise GrammarError(f"the regex is longer than {MAX_REGEX_CHARACTERS:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            items = _parser.parse(regex)
    except (re.error, OverflowError) as error:
        raise GrammarError(f"the regex is not valid in Python's dialect: {error}") from None
    return items, _Reader(items.state.flags)


def _walk(value: Any) -> list[tuple[Any, Any]]:
    """Every operation at any depth."""
    if isinstance(value, _parser.SubPattern):
        return [found for item in value for found in (item, *_walk(item[1]))]
    return [f for inner in value for f in _walk(inner)] if isinstance(value, list | tuple) else []


def _looks_around(items: Any) -> bool:
    return any(str(op) in ("AT", "ASSERT", "ASSERT_NOT") for op, _ in _walk(items))


@dataclass(frozen=True)
class _Reader:
    flags: int
    wide: bool = False

    def read(self, items: Any, rest: Pattern, at_start: bool | None) -> Pattern:
        """`items` and then `rest`, which anchors and lookaheads constrain too.

        `at_start` says whether the text starts here; None if that cannot be told.
        """
        starts = []
        for item in items:
            starts.append(at_start)
            least, most = (
                _parser.SubPattern(items.state, [item]).getwidth()
                if at_start is not False
                else (0, 0)
            )
            at_start = False if least else None if most else at_start
        for (op, value), start in reversed(list(zip(items, starts, strict=True))):
            rest = self._item(str(op), value, rest, start)
        return rest

    def _item(self, op: str, value: Any, rest: Pattern, at_start: bool | None) -> Pattern:
        match op:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                return p.sequence(p.chars(self._class(op, value)), rest)
            case "SUBPATTERN":
                _, added, removed, items = value
                reader = replace(self, flags=(self.flags | added) & ~removed)
                return reader.read(items, rest, at_start)
            case "BRANCH" if _looks_around(value):
                return p.either(*(self.read(items, rest, at_start) for items in value[1]))
            case "BRANCH":
                return p.sequence(p.either(*(self.read(i, EMPTY, False) for i in value[1])), rest)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = value
                if not _looks_around(items):
                    most = math.inf if most == _parser.MAXREPEAT else most
                    return p.sequence(p.repeat(self.read(items, EMPTY, False), least, most), rest)
                if (least, most) != (0, 1):
                    raise GrammarError("anchors and lookaheads inside a repeat are not supported")
                return p.either(self.read(items, rest, at_start), rest)
            case "AT" if self.flags & re.MULTILINE:
                raise GrammarError("anchors under the multiline flag are not supported")
            case "AT" if str(value).startswith("AT_BEGINNING"):
                return rest if (self.wide if at_start is None else at_start) else NOTHING
            case "AT" if str(value).startswith("AT_END"):
                return p.both(rest, p.repeat(p.one_of("\n"), 0, 1) if self.wide else EMPTY)
            case "ASSERT" if value[0] == 1:
                return p.both(rest, self.read(value[1], ANYTHING, at_start))
            case "ASSERT_NOT" if value[0] == 1:
                ahead = self._opposite().read(value[1], ANYTHING, at_start)
                return p.both(rest, p.complement(ahead))
            case "FAILURE":
                return NOTHING
            case _:
                raise GrammarError(f"{_UNSUPPORTED.get(op, op)} are not supported in a regex")

    def _opposite(self) -> "_Reader":
        return replace(self, wide=not self.wide)

    def _class(self, op: str, value: Any) -> Ranges:
        match op:
            case "ANY":
                return p.invert(p.ranges_of("" if self.flags & re.DOTALL else "\n"))
            case "LITERAL":
                return self._fold_case(((value, value + 1),))
            case "RANGE":
                return self._fold_case(((value[0], value[1] + 1),))
            case "NOT_LITERAL":
                return p.invert(self._opposite()._class("LITERAL", value))
            case "CATEGORY":
                name = str(value).rpartition("_")[2]
                if "_NOT_" in str(value):
                    return p.invert(_category(name, not self.wide))
                return _category(name, self.wide)
            case _ if str(value[0][0]) == "NEGATE":
                return p.invert(self._opposite()._class("IN", value[1:]))
            case _:
                return p.merge(r for inner, v in value for r in self._class(str(inner), v))

    def _fold_case(self, ranges: Ranges) -> Ranges:
        if not self.flags & re.IGNORECASE:
            return ranges
        letters = [letter for letter in ascii_letters if p.holds(ranges, ord(letter))]
        folded = [*ranges, *p.ranges_of("".join(letters).swapcase())]
        if self.wide:  # Unicode folds four letters of its own to i, k and s
            folded += p.ranges_of("\u0130\u0131\u017f\u212a")
            if ranges[-1][1] > 128:
                folded += [*_NON_ASCII, *p.ranges_of("iksIKS")]
        return p.merge(folded)


@cache
def _category(name: str, wide: bool) -> Ranges:
    narrow = p.ranges_of(_ASCII_CLASSES[name])
    if not wide:
        return narrow
    if name == "WORD":  # its true members lie in some 700 ranges
        return narrow + _NON_ASCII
    belongs = str.isdecimal if name == "DIGIT" else str.isspace
    return p.ranges_of(filter(belongs, map(chr, range(0x20000))))

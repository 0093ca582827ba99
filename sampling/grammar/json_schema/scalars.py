"""Converts the string and number keywords of a schema to grammar rules."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager

from ...constraints import GrammarError
from ..ebnf import GrammarBuilder, Rule, quoted
from ..regex import patterns as p
from ..regex.converter import JSON_ESCAPE, MAX_STATES, PatternConverter
from ..regex.dfa import build_dfa
from ..regex.parser import fullmatch_pattern, search_pattern
from ..regex.patterns import Pattern
from .document import Conjunction, Document
from .formats import format_pattern
from .keywords import KEYWORDS_BY_TYPE
from .numbers import Bound, number_pattern
from .schema import Keyword, KeywordError

QUOTE = quoted('"')
_ANY_STRING = rf'"([^"\\\x00-\x1f]|\\({JSON_ESCAPE}))*"'
# When a type's keywords fail together, these are suspected, one after another.
_SUSPECTS = ("patternProperties", "propertyNames", "pattern", "multipleOf", "format")


@contextmanager
def keyword_errors(conjunction: Conjunction, kind: str) -> Iterator[None]:
    """Prefix any `GrammarError` with the keywords that constrain type `kind`, and their path."""
    try:
        yield
    except GrammarError as error:
        place, culprits = _blame(conjunction, kind)
        raise KeywordError(f"cannot enforce {place}: {error}", culprits) from None


def empty_reason(conjunction: Conjunction, kind: str) -> KeywordError:
    place, culprits = _blame(conjunction, kind)
    return KeywordError(f"no {kind} satisfies {place}", culprits)


def _blame(conjunction: Conjunction, kind: str) -> tuple[str, list[Keyword]]:
    """Return the keywords for `kind` and their path in words, and the ones to drop first."""
    known = KEYWORDS_BY_TYPE["number" if kind == "integer" else kind]
    used = [(n, key) for n in conjunction.nodes for key in n if key in known and not n.implied]
    names = ", ".join(dict.fromkeys(key for _, key in used))
    groups = [[each for each in used if each[1] == suspect] for suspect in _SUSPECTS]
    groups.append([each for each in used if each[1].startswith(("min", "max", "exclusive"))])
    groups.append([each for each in used if each[1] == "required"])
    path = used[-1][0].path if used else conjunction.path
    return f"{names} at {path}", next(filter(None, groups), used)


def size_limits(conjunction: Conjunction, suffix: str) -> tuple[int, float]:
    """Return the tightest `min<suffix>` and `max<suffix>`, for Length, Items or Properties.

    A maximum of a billion or more counts as no limit, and the minimum is capped there.
    """
    maximum = min(map(int, conjunction.values(f"max{suffix}")), default=math.inf)
    minimum = max(map(int, conjunction.values(f"min{suffix}")), default=0)
    return min(minimum, 10**9), maximum if maximum < 10**9 else math.inf


def string_pattern(document: Document, conjunction: Conjunction) -> Pattern:
    """Return the strings that satisfy every `pattern`, `format` and content keyword."""
    own = p.intersection(*(search_pattern(regex.source) for regex in conjunction.values("pattern")))
    names = conjunction.values("format") + conjunction.values("contentEncoding")
    formats = [format_pattern(name, has_pattern=own is not p.ANYTHING) for name in names]
    if content := conjunction.values("contentSchema"):
        formats.append(p.union(*(_scalar_text(document, c) for c in document.expand(content))))
    combined = p.intersection(own, *formats)
    # A format that contradicts the pattern is dropped. Zod describes a time without a zone by a
    # pattern, next to a format that requires a zone.
    if own not in (p.ANYTHING, combined) and build_dfa(combined, MAX_STATES) == {}:
        return own
    return combined


def _scalar_text(document: Document, conjunction: Conjunction) -> Pattern:
    """Return the JSON texts of a conjunction's values if they are regular, or else any text."""
    types, values = conjunction.generated_types(), document.enum_values(conjunction)
    if types in (["integer"], ["number"]) and values is None:
        return _number_pattern(conjunction, types[0])
    if types == ["boolean"] and values is None:
        values = [True, False]
    return p.ANYTHING if values is None else p.union(*map(p.literal, map(json.dumps, values)))


def _number_pattern(conjunction: Conjunction, kind: str) -> Pattern:
    lows, highs = _bounds(conjunction, "minimum"), _bounds(conjunction, "maximum")
    return number_pattern(lows, highs, conjunction.values("multipleOf"), integer=kind == "integer")


class ScalarConverter:
    def __init__(self, document: Document, builder: GrammarBuilder, strings: Pattern) -> None:
        self._document, self._builder, self._within = document, builder, strings
        self._raw = PatternConverter(builder, in_json=False)
        self._escaped = PatternConverter(builder, in_json=True)
        self._strings: dict[tuple[Pattern, int, float], Rule] = {}

    def string(self, conjunction: Conjunction) -> Rule:
        minimum, maximum = size_limits(conjunction, "Length")
        with keyword_errors(conjunction, "string"):
            text = self.text(string_pattern(self._document, conjunction), minimum, maximum)
        return self._builder.add([text], empty_reason=empty_reason(conjunction, "string"))

    def text(self, pattern: Pattern, minimum: int = 0, maximum: float = math.inf) -> Rule:
        """Return a rule for a quoted JSON string whose decoded value matches `pattern`."""
        if (key := (p.intersection(pattern, self._within), minimum, maximum)) not in self._strings:
            if key == (p.ANYTHING, 0, math.inf):
                self._strings[key] = self._raw.rule(fullmatch_pattern(_ANY_STRING))
            else:
                self._strings[key] = self._builder.add([QUOTE, self._escaped.bounded(*key), QUOTE])
        return self._strings[key]

    def number(self, conjunction: Conjunction, kind: str) -> Rule:
        with keyword_errors(conjunction, kind):
            rule = self._raw.rule(_number_pattern(conjunction, kind))
            return self._builder.add([rule], empty_reason=empty_reason(conjunction, kind))


def _bounds(conjunction: Conjunction, keyword: str) -> list[Bound]:
    exclusive = conjunction.values(f"exclusive{keyword.title()}")
    inclusive = conjunction.values(keyword)
    return [Bound(value, True) for value in inclusive] + [Bound(v, False) for v in exclusive]

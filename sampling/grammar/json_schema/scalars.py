"""Converts the string and number keywords of a schema to grammar rules."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ...constraints import GrammarError
from ..ebnf import GrammarBuilder, Rule, quoted
from ..regex import patterns as p
from ..regex.converter import MAX_STATES, PatternConverter
from ..regex.dfa import build_dfa
from ..regex.parser import fullmatch_pattern, search_pattern
from ..regex.patterns import Pattern
from .document import KEYWORDS_BY_TYPE, Conjunction, cannot_enforce
from .formats import FORMATS, FORMATS_WITH_PATTERN
from .numbers import Bound, number_pattern

QUOTE = quoted('"')
# The text between a JSON string's quotes. Lone surrogates are left out, since parsers refuse them.
_ANY_STRING_BODY = (
    r'([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?i:[\da-cef][\da-f]|d[0-7])(?i:[\da-f]{2})'
    r"|\\u(?i:d[89ab][\da-f]{2})\\u(?i:d[c-f][\da-f]{2}))*"
)


@contextmanager
def keyword_errors(conjunction: Conjunction, kind: str) -> Iterator[None]:
    """Prefix any `GrammarError` with the keywords that constrain type `kind`, and their path."""
    try:
        yield
    except GrammarError as error:
        raise cannot_enforce(*_keywords_and_path(conjunction, kind), error) from None


def empty_reason(conjunction: Conjunction, kind: str) -> str:
    return "no {} satisfies {} at {}".format(kind, *_keywords_and_path(conjunction, kind))


def _keywords_and_path(conjunction: Conjunction, kind: str) -> tuple[str, str]:
    known = KEYWORDS_BY_TYPE["number" if kind == "integer" else kind]
    used = [(key, node.path) for node in conjunction.nodes for key in node.schema if key in known]
    return ", ".join(dict(used)), used[-1][1] if used else conjunction.path


def size_limits(conjunction: Conjunction, suffix: str) -> tuple[int, float]:
    """Return the tightest `min<suffix>` and `max<suffix>`, for Length, Items or Properties.

    A maximum of a billion or more counts as no limit, and the minimum is capped there.
    """
    maximum = min(map(int, conjunction.values(f"max{suffix}")), default=math.inf)
    minimum = max(map(int, conjunction.values(f"min{suffix}")), default=0)
    return min(minimum, 10**9), maximum if maximum < 10**9 else math.inf


def string_pattern(conjunction: Conjunction) -> Pattern:
    """Return the strings that satisfy every `pattern` and `format` keyword.

    An unknown format is only an annotation, as the standard says.
    """
    own = p.intersection(*map(search_pattern, conjunction.values("pattern")))
    formats = FORMATS if own is p.ANYTHING else FORMATS | FORMATS_WITH_PATTERN
    combined = p.intersection(
        own, *(fullmatch_pattern(formats[n]) for n in conjunction.values("format") if n in formats)
    )
    # A format that contradicts the pattern is dropped. Zod describes a time without a zone by a
    # pattern, next to a format that requires a zone.
    if own not in (p.ANYTHING, combined) and build_dfa(combined, MAX_STATES) == {}:
        return own
    return combined


class ScalarConverter:
    def __init__(self, builder: GrammarBuilder) -> None:
        self._builder = builder
        self._raw = PatternConverter(builder, in_json=False)
        self._escaped = PatternConverter(builder, in_json=True)
        self._strings: dict[tuple[Pattern, int, float], Rule] = {}

    def string(self, conjunction: Conjunction) -> Rule:
        minimum, maximum = size_limits(conjunction, "Length")
        with keyword_errors(conjunction, "string"):
            text = self.text(string_pattern(conjunction), minimum, maximum)
        return self._builder.add([text], empty_reason=empty_reason(conjunction, "string"))

    def text(self, pattern: Pattern, minimum: int = 0, maximum: float = math.inf) -> Rule:
        """Return a rule for a quoted JSON string whose decoded value matches `pattern`."""
        if (key := (pattern, minimum, maximum)) not in self._strings:
            if key == (p.ANYTHING, 0, math.inf):
                self._strings[key] = self._raw.rule(fullmatch_pattern(f'"{_ANY_STRING_BODY}"'))
            else:
                body = self._escaped.bounded(*key)
                # xgrammar counts a repeated class quickly only if the closing quote is in the same
                # rule, so a body with one alternative is inlined.
                inline = len(body.alternatives) == 1 and body.max_chars is None
                inside = body.alternatives[0] if inline else [body]
                self._strings[key] = self._builder.add([QUOTE, *inside, QUOTE])
        return self._strings[key]

    def number(self, conjunction: Conjunction, kind: str) -> Rule:
        lows, highs = _bounds(conjunction, "minimum"), _bounds(conjunction, "maximum")
        steps = conjunction.values("multipleOf")
        with keyword_errors(conjunction, kind):
            rule = self._raw.rule(number_pattern(lows, highs, steps, integer=kind == "integer"))
            return self._builder.add([rule], empty_reason=empty_reason(conjunction, kind))


def _bounds(conjunction: Conjunction, keyword: str) -> list[Bound]:
    bounds = []
    for node in conjunction.nodes:
        exclusive = node.schema.get(f"exclusive{keyword.title()}")  # a boolean in draft 4
        if keyword in node.schema:
            bounds.append(Bound(node.schema[keyword], inclusive=exclusive is not True))
        if not isinstance(exclusive, bool | None):
            bounds.append(Bound(exclusive, inclusive=False))
    return bounds

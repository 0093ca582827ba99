"""Grammar rules for the strings and numbers of a schema."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ..ebnf import Rule, Rules, quoted
from ..regex import patterns as p
from ..regex.converter import MAX_STATES, Speller
from ..regex.dfa import automaton
from ..regex.parser import any_match, whole_match
from ..regex.patterns import Pattern
from ..spec import GrammarError
from .document import KEYWORDS_BY_TYPE, Case, cannot_enforce
from .formats import BESIDE_A_PATTERN, FORMATS
from .numbers import Bound, numbers

QUOTE = quoted('"')
# Between a JSON string's quotes. Half a surrogate pair is left out, since parsers refuse it.
_ANY_STRING_BODY = (
    r'([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?i:[\da-cef][\da-f]|d[0-7])(?i:[\da-f]{2})'
    r"|\\u(?i:d[89ab][\da-f]{2})\\u(?i:d[c-f][\da-f]{2}))*"
)


@contextmanager
def blaming(case: Case, kind: str) -> Iterator[None]:
    """Names the case's keywords for `kind`, and their path, in any refusal."""
    try:
        yield
    except GrammarError as error:
        raise cannot_enforce(*_keywords_and_path(case, kind), error) from None


def why_empty(case: Case, kind: str) -> str:
    return "no {} satisfies {} at {}".format(kind, *_keywords_and_path(case, kind))


def _keywords_and_path(case: Case, kind: str) -> tuple[str, str]:
    known = KEYWORDS_BY_TYPE["number" if kind == "integer" else kind]
    used = [(key, node.path) for node in case.nodes for key in node.schema if key in known]
    return ", ".join(dict(used)), used[-1][1] if used else case.path


def size_limits(case: Case, what: str) -> tuple[int, float]:
    """From `minLength` and `maxLength`, or their like. A billion is as good as no limit."""
    most = min(map(int, case.values(f"max{what}")), default=math.inf)
    least = max(map(int, case.values(f"min{what}")), default=0)
    return min(least, 10**9), most if most < 10**9 else math.inf


def string_pattern(case: Case) -> Pattern:
    """Of `pattern` and `format`. An unknown format is an annotation, as the standard has it."""
    own = p.both(*map(any_match, case.values("pattern")))
    formats = FORMATS if own is p.ANYTHING else FORMATS | BESIDE_A_PATTERN
    both = p.both(own, *(whole_match(formats[n]) for n in case.values("format") if n in formats))
    # Zod spells a time with no zone as a pattern, beside a format that needs one.
    return own if own not in (p.ANYTHING, both) and automaton(both, MAX_STATES) == {} else both


class Scalars:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._bare = Speller(rules, in_json=False)
        self._escaped = Speller(rules, in_json=True)
        self._strings: dict[tuple[Pattern, int, float], Rule] = {}

    def string(self, case: Case) -> Rule:
        least, most = size_limits(case, "Length")
        with blaming(case, "string"):
            text = self.text(string_pattern(case), least, most)
        return self._rules.add([text], why_empty=why_empty(case, "string"))

    def text(self, pattern: Pattern, least: int = 0, most: float = math.inf) -> Rule:
        """A JSON string whose value matches."""
        if (key := (pattern, least, most)) not in self._strings:
            if key == (p.ANYTHING, 0, math.inf):
                self._strings[key] = self._bare.rule(whole_match(f'"{_ANY_STRING_BODY}"'))
            else:
                body = self._escaped.bounded(*key)
                # xgrammar counts a class fast only if the same rule holds what ends the run.
                inline = len(body.options) == 1 and body.most_characters is None
                inside = body.options[0] if inline else [body]
                self._strings[key] = self._rules.add([QUOTE, *inside, QUOTE])
        return self._strings[key]

    def number(self, case: Case, kind: str) -> Rule:
        lows, highs = _bounds(case, "minimum"), _bounds(case, "maximum")
        with blaming(case, kind):
            pattern = numbers(lows, highs, case.values("multipleOf"), whole=kind == "integer")
            return self._rules.add([self._bare.rule(pattern)], why_empty=why_empty(case, kind))


def _bounds(case: Case, keyword: str) -> list[Bound]:
    bounds = []
    for node in case.nodes:
        exclusive = node.schema.get(f"exclusive{keyword.title()}")  # a boolean in draft 4
        if keyword in node.schema:
            bounds.append(Bound(node.schema[keyword], inclusive=exclusive is not True))
        if not isinstance(exclusive, bool | None):
            bounds.append(Bound(exclusive, inclusive=False))
    return bounds

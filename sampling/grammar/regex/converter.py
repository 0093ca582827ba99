"""Converts a pattern to EBNF rules, either for raw text or for the inside of a JSON string.

A small pattern becomes one rule for each state of its DFA. Such a grammar is unambiguous, so
xgrammar fills its masks quickly, but the first mask of each state takes milliseconds. A large
pattern is therefore converted operator by operator, if it uses only operators that EBNF has.
"""

import json
import math

from ...constraints import GrammarError
from ..ebnf import GrammarBuilder, Repeat, Rule, Symbol, char_class, quoted
from . import patterns as p
from .dfa import Dfa, build_dfa, max_distances_to_accept
from .parser import fullmatch_pattern
from .patterns import Pattern, Ranges

MAX_STATES_IF_BASIC = 300  # past this, a basic pattern is converted operator by operator
MAX_STATES = 2500
FEW_REPEATS = 8  # a broad class repeated at most this often is unrolled into states
SHORT_TEXT = 32  # a maximum length up to this is always counted exactly
LONG_TEXT = 256  # from this maximum length on, free text uses xgrammar's `max_chars`

_MUST_ESCAPE = ((0, 32), *p.ranges_of('"\\'))
_SHORT_ESCAPES = dict(zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True))


def regex_to_ebnf(regex: str) -> str:
    builder = GrammarBuilder()
    return builder.to_ebnf(PatternConverter(builder, in_json=False).rule(fullmatch_pattern(regex)))


class PatternConverter:
    """Adds the rules for patterns to a grammar. With `in_json`, characters are JSON-escaped."""

    def __init__(self, builder: GrammarBuilder, *, in_json: bool) -> None:
        self._builder = builder
        self._in_json = in_json
        self._converted: dict[Pattern, Rule] = {}

    def rule(self, pattern: Pattern) -> Rule:
        if pattern not in self._converted:
            self._converted[pattern] = self._convert(pattern)
        return self._converted[pattern]

    def bounded(self, pattern: Pattern, min_length: int, max_length: float) -> Rule:
        """Return a rule for the matches whose length is within the bounds.

        If counting up to `max_length` takes too many states, the rule enforces a lower maximum.
        """
        if pattern is p.ANYTHING and (max_length < LONG_TEXT or min_length > LONG_TEXT):
            return self.rule(p.repeat(p.ANY_CHARACTER, min_length, max_length))
        if pattern.min_length < min_length:
            pattern = p.intersection(pattern, p.repeat(p.ANY_CHARACTER, min_length))
        if pattern.max_length <= max_length:
            return self.rule(pattern)
        states = build_dfa(pattern, MAX_STATES) or {}
        if states and max_length > SHORT_TEXT:
            # xgrammar lets a rule run past `max_chars` until it reaches an accepting state, so the
            # budget leaves room for the longest such overrun.
            first, later = max_distances_to_accept(states)
            if (budget := max_length - later) >= max(first, max_length / 2):
                rule = self._builder.add([self._from_dfa(states)])
                rule.max_chars = int(budget)
                return rule
        # Count the length in the DFA itself. Each position needs a copy of the states reachable
        # there, which is seldom all of them. The limit is halved until the DFA fits.
        affordable = 2 * MAX_STATES // max(len(states), 1)
        limit = min(max_length, 512, max(affordable, SHORT_TEXT + min_length))
        while limit >= max(min_length, SHORT_TEXT):
            if counted := build_dfa(_up_to(pattern, limit), MAX_STATES):
                return self._from_dfa(counted)
            limit //= 2
        return self.rule(_up_to(pattern, max_length))

    def _convert(self, pattern: Pattern) -> Rule:
        if _is_counted_broad_class(pattern):
            # xgrammar counts repeats quickly only for a single character class, so in a JSON string
            # the characters that need an escape are left out.
            ranges = p.subtract(pattern.parts[0].ranges, _MUST_ESCAPE if self._in_json else ())
            character = self._builder.add([char_class(ranges)])
            return self._builder.add([Repeat(character, *pattern.counts)])
        states = build_dfa(pattern, MAX_STATES_IF_BASIC if pattern.is_basic else MAX_STATES)
        if states is not None:
            return self._from_dfa(states)
        if not pattern.is_basic:
            raise GrammarError(f"it needs an automaton of more than {MAX_STATES:,} states")
        if pattern.kind == "repeat":
            return self._builder.add([Repeat(self.rule(pattern.parts[0]), *pattern.counts)])
        if pattern.kind == "concat":
            return self._builder.add([self.rule(part) for part in pattern.parts])
        return self._builder.add(*([self.rule(part)] for part in pattern.parts))

    def _from_dfa(self, states: Dfa) -> Rule:
        rules = {state: self._builder.add() for state in states}
        for state, (accepting, transitions) in states.items():
            rules[state].alternatives += [[]] if accepting else []
            for target, ranges in transitions.items():
                rules[state].alternatives += [
                    [*encoding, rules[target]] for encoding in self._encodings(ranges)
                ]
        return next(iter(rules.values()), None) or self._builder.add()

    def _encodings(self, ranges: Ranges) -> list[list[Symbol]]:
        r"""Return the alternatives that match one character from `ranges`.

        In JSON each character has at most one encoding. Otherwise an additional property could take
        the name of a declared one by escaping it, as "\u0061" for "a".
        """
        if not self._in_json:
            return [[char_class(ranges)]]
        encodings: list[list[Symbol]] = []
        if unescaped := p.subtract(ranges, _MUST_ESCAPE):
            encodings.append([char_class(unescaped)])
        if characters := [v for k, v in _SHORT_ESCAPES.items() if p.contains(ranges, ord(k))]:
            encodings.append([quoted("\\"), char_class(p.ranges_of(characters))])
        return encodings or [[quoted(json.dumps(chr(ranges[0][0]))[1:-1])]]


def _up_to(pattern: Pattern, length: float) -> Pattern:
    return p.intersection(pattern, p.repeat(p.ANY_CHARACTER, 0, length))


def _is_counted_broad_class(pattern: Pattern) -> bool:
    """Whether the pattern repeats a class like `.` or `[^x]` with a large bound on the count."""
    if pattern.kind != "repeat" or not p.contains(pattern.parts[0].ranges, p.CODE_POINT_END - 1):
        return False
    min_count, max_count = pattern.counts
    return min_count > LONG_TEXT or FEW_REPEATS < max_count < math.inf

"""Converts a pattern to EBNF rules, either for raw text or for the inside of a JSON string.

A small pattern becomes one rule for each state of its DFA. Such a grammar is unambiguous, so
xgrammar fills its masks quickly, but the first mask of each state takes milliseconds. A large
pattern is therefore converted operator by operator, if it uses only operators that EBNF has.
"""

import json
import math

from ...constraints import GrammarError
from .. import escapes
from ..ebnf import GrammarBuilder, Repeat, Rule, Symbol, char_class, quoted
from . import patterns as p
from .dfa import Dfa, build_dfa, max_distances_to_accept
from .parser import fullmatch_pattern
from .patterns import Pattern, Ranges

MAX_STATES_IF_BASIC = 300  # past this, a basic pattern is converted operator by operator
MAX_STATES = 2500
FEW_REPEATS = 8  # a broad class repeated at most this often is unrolled into states
SHORT_TEXT = 32  # a maximum length up to this is always counted exactly
LONG_TEXT = 256  # a broad class with a higher minimum is counted by xgrammar

# What may follow a backslash in JSON. Lone surrogates are left out, since parsers refuse them.
JSON_ESCAPE = (
    r'["\\/bfnrt]|u(?i:[\da-cef][\da-f]|d[0-7])(?i:[\da-f]{2})'
    r"|u(?i:d[89ab][\da-f]{2})\\u(?i:d[c-f][\da-f]{2})"
)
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
        self._raw = PatternConverter(builder, in_json=False) if in_json else self
        self._converted: dict[Pattern, Rule] = {}

    def rule(self, pattern: Pattern) -> Rule:
        if pattern not in self._converted:
            self._converted[pattern] = self._convert(pattern)
        return self._converted[pattern]

    def bounded(self, pattern: Pattern, min_length: int, max_length: float) -> Rule:
        """Return a rule for the matches whose length is within the bounds.

        If counting up to `max_length` takes too many states, the rule enforces a lower maximum.
        """
        if _is_broad_repeat(pattern):
            low, high = pattern.counts
            low, high = max(low, min_length), min(high, max_length)
            return self._counted(pattern.parts[0], low, high, exact=high - low <= SHORT_TEXT)
        has_tail = pattern.kind == "concat" and bool(pattern.parts)  # the empty text has none
        if has_tail and _is_broad_repeat(tail := pattern.parts[-1]):
            head = p.concat(*pattern.parts[:-1])
            if head.min_length == head.max_length and tail.counts[1] > SHORT_TEXT:
                # The tail's maximum is then one on the whole length, which needs no states.
                max_length = min(max_length, pattern.max_length)
                pattern = p.concat(head, p.repeat(tail.parts[0], tail.counts[0]))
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

    def _counted(self, character: Pattern, low: int, high: float, *, exact: bool) -> Rule:
        """Return a rule for `low` to `high` characters of a broad class.

        xgrammar's own repeats are quick only for a plain class, which leaves no room for escapes.
        So the minimum is counted in states, and the maximum too if it must be `exact`. Otherwise it
        is left to `max_chars`, which holds only if the rule has one place to start: a whole string.
        """
        if low > high:
            return self._builder.add()
        if low > MAX_STATES:
            extra = low - MAX_STATES
            rest = self._counted(character, MAX_STATES, high - extra, exact=exact)
            return self._builder.add([self._unescaped(character, extra, extra), rest])
        encodings = looping = self._encodings(character.ranges)
        budgeted = not exact and high < math.inf
        if budgeted and self._in_json and character is p.ANY_CHARACTER:
            plain, escape = encodings
            looping = [plain, [self._builder.add(escape, capture=escapes.CAPTURE)]]
        rule = self._builder.add([])
        if not exact:
            rule.alternatives += [[*encoding, rule] for encoding in looping]
        if budgeted:
            rule = self._builder.add([rule])
            rule.max_chars = int(high - low)
        for count in reversed(range(int(high) if exact else low)):
            ending = [[]] if count >= low else []
            rule = self._builder.add(*ending, *([*encoding, rule] for encoding in encodings))
        return rule

    def _unescaped(self, character: Pattern, low: int, high: float) -> Rule:
        """Return xgrammar's own repeat of a class, less the characters that need an escape."""
        ranges = p.subtract(character.ranges, _MUST_ESCAPE if self._in_json else ())
        exact = self._in_json and character is not p.ANY_CHARACTER
        single = self._builder.add([char_class(ranges, exact=exact)])
        return self._builder.add([Repeat(single, low, high)])

    def _convert(self, pattern: Pattern) -> Rule:
        if _is_broad_repeat(pattern):
            (character,), (low, high) = pattern.parts, pattern.counts
            is_quick = not self._in_json and char_class(character.ranges).startswith("[^")
            is_long = low > LONG_TEXT or FEW_REPEATS < high < math.inf
            if (is_quick and is_long) or MAX_STATES < high < math.inf:
                return self._unescaped(character, low, high)
            return self._counted(character, low, high, exact=high < math.inf)
        states = build_dfa(pattern, MAX_STATES_IF_BASIC if pattern.is_basic else MAX_STATES)
        if states is not None:
            return self._from_dfa(states)
        if not pattern.is_basic:
            raise GrammarError(f"it needs an automaton of more than {MAX_STATES:,} states")
        if pattern.kind == "repeat":
            return self._builder.add([Repeat(self.rule(pattern.parts[0]), *pattern.counts)])
        if pattern.kind == "concat":
            return self._builder.add([self.rule(part) for part in pattern.parts])
        return self._builder.add(*([self._branch(part)] for part in pattern.parts))

    def _branch(self, pattern: Pattern) -> Symbol:
        """A fixed text is one terminal, since xgrammar is slow with hundreds of parallel rules."""
        if (text := _fixed_text(pattern)) is None:
            return self.rule(pattern)
        return quoted(json.dumps(text, ensure_ascii=False)[1:-1] if self._in_json else text)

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

        In JSON each character has at most one encoding, unless any character will do. Otherwise an
        additional property could take the name of a declared one, as "\u0061" for "a".
        """
        if not self._in_json:
            return [[char_class(ranges)]]
        encodings: list[list[Symbol]] = []
        if unescaped := p.subtract(ranges, _MUST_ESCAPE):
            encodings.append([char_class(unescaped, exact=ranges != p.ANY_CHARACTER.ranges)])
        if ranges == p.ANY_CHARACTER.ranges:
            encodings.append([quoted("\\"), self._raw.rule(fullmatch_pattern(JSON_ESCAPE))])
        elif characters := [v for k, v in _SHORT_ESCAPES.items() if p.contains(ranges, ord(k))]:
            encodings.append([quoted("\\"), char_class(p.ranges_of(characters))])
        return encodings or [[quoted(json.dumps(chr(ranges[0][0]))[1:-1])]]


def _up_to(pattern: Pattern, length: float) -> Pattern:
    return p.intersection(pattern, p.repeat(p.ANY_CHARACTER, 0, length))


def _fixed_text(pattern: Pattern) -> str | None:
    ranges = [part.ranges for part in pattern.parts]
    if pattern.kind == "concat" and all(len(r) == 1 and r[0][1] - r[0][0] == 1 for r in ranges):
        return "".join(chr(r[0][0]) for r in ranges)
    return None


def _is_broad_repeat(pattern: Pattern) -> bool:
    r"""Whether the pattern repeats a class that goes beyond ASCII, such as `.` or `\p{L}`."""
    ranges = pattern.parts[0].ranges if pattern.kind == "repeat" else ()
    return bool(ranges) and ranges[-1][1] > 128

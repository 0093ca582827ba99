"""Writes a pattern as grammar rules, as it stands or as the inside of a JSON string.

An automaton is unambiguous, so its masks fill fast, but each state's first mask takes milliseconds.
So a large pattern is written in its own shape, where a grammar can express that.
"""

import json
import math

from ..ebnf import Repeat, Rule, Rules, Symbol, char_class, quoted
from ..spec import GrammarError
from . import patterns as p
from .dfa import Automaton, automaton, longest_detours
from .parser import whole_match
from .patterns import Pattern, Ranges

FEW_STATES = 300
MAX_STATES = 2500
FEW_REPEATS = 8
SHORT_TEXT = 32
LONG_TEXT = 256

_MUST_ESCAPE = ((0, 32), *p.ranges_of('"\\'))
_SHORT_ESCAPES = dict(zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True))


def regex_to_ebnf(regex: str) -> str:
    rules = Rules()
    return rules.to_ebnf(Speller(rules, in_json=False).rule(whole_match(regex)))


class Speller:
    def __init__(self, rules: Rules, *, in_json: bool) -> None:
        self._rules = rules
        self._in_json = in_json
        self._written: dict[Pattern, Rule] = {}

    def rule(self, pattern: Pattern) -> Rule:
        if pattern not in self._written:
            self._written[pattern] = self._write(pattern)
        return self._written[pattern]

    def bounded(self, pattern: Pattern, least: int, most: float) -> Rule:
        """The matches within these lengths. Where that takes too many states, the shorter ones."""
        if pattern is p.ANYTHING and (most < LONG_TEXT or least > LONG_TEXT):
            return self.rule(p.repeat(p.ANY_CHARACTER, least, most))
        if pattern.shortest < least:
            pattern = p.both(pattern, p.repeat(p.ANY_CHARACTER, least))
        if pattern.longest <= most:
            return self.rule(pattern)
        states = automaton(pattern, MAX_STATES) or {}
        if states and most > SHORT_TEXT:
            # xgrammar overruns a rule's budget until the rule can end, so leave room for that.
            first, later = longest_detours(states)
            if (budget := most - later) >= max(first, most / 2):
                rule = self._rules.add([self._from_automaton(states)])
                rule.most_characters = int(budget)
                return rule
        # Each length takes a copy of the states that can be there, which is seldom all of them.
        limit = min(most, 512, max(2 * MAX_STATES // max(len(states), 1), SHORT_TEXT + least))
        while limit >= max(least, SHORT_TEXT):
            if counted := automaton(_up_to(pattern, limit), MAX_STATES):
                return self._from_automaton(counted)
            limit //= 2
        return self.rule(_up_to(pattern, most))

    def _write(self, pattern: Pattern) -> Rule:
        if _counts_broad_class(pattern):
            # Only a bare class is counted fast, so in JSON this goes without escapes.
            ranges = p.subtract(pattern.parts[0].ranges, _MUST_ESCAPE if self._in_json else ())
            return self._rules.add([Repeat(self._rules.add([char_class(ranges)]), *pattern.counts)])
        states = automaton(pattern, FEW_STATES if pattern.plain else MAX_STATES)
        if states is not None:
            return self._from_automaton(states)
        if not pattern.plain:
            raise GrammarError(f"it needs an automaton of more than {MAX_STATES:,} states")
        if pattern.kind == "repeat":
            return self._rules.add([Repeat(self.rule(pattern.parts[0]), *pattern.counts)])
        if pattern.kind == "sequence":
            return self._rules.add([self.rule(part) for part in pattern.parts])
        return self._rules.add(*([self.rule(part)] for part in pattern.parts))

    def _from_automaton(self, states: Automaton) -> Rule:
        rules = {state: self._rules.add() for state in states}
        for state, (accepts, moves) in states.items():
            rules[state].options += [[]] if accepts else []
            for target, ranges in moves.items():
                rules[state].options += [[*way, rules[target]] for way in self._spellings(ranges)]
        return next(iter(rules.values()), None) or self._rules.add()

    def _spellings(self, ranges: Ranges) -> list[list[Symbol]]:
        """One spelling for each character, so that a key cannot pass as another."""
        if not self._in_json:
            return [[char_class(ranges)]]
        ways: list[list[Symbol]] = []
        if bare := p.subtract(ranges, _MUST_ESCAPE):
            ways.append([char_class(bare)])
        if letters := [v for k, v in _SHORT_ESCAPES.items() if p.holds(ranges, ord(k))]:
            ways.append([quoted("\\"), char_class(p.ranges_of(letters))])
        return ways or [[quoted(json.dumps(chr(ranges[0][0]))[1:-1])]]


def _up_to(pattern: Pattern, length: float) -> Pattern:
    return p.both(pattern, p.repeat(p.ANY_CHARACTER, 0, length))


def _counts_broad_class(pattern: Pattern) -> bool:
    if pattern.kind != "repeat" or not p.holds(pattern.parts[0].ranges, p.END - 1):
        return False
    least, most = pattern.counts
    return least > LONG_TEXT or FEW_REPEATS < most < math.inf

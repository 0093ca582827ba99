"""Builds a context-free grammar rule by rule, and prints it in xgrammar's EBNF."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..constraints import GrammarError
from .regex.patterns import SURROGATES, Ranges, invert, merge

MAX_RULES = 20_000


@dataclass(eq=False)
class Rule:
    name: str
    alternatives: list[Sequence["Symbol"]] = field(default_factory=list)
    max_chars: int | None = None  # after this many, xgrammar ends the rule as soon as it can
    capture: str = ""  # xgrammar reports each match of the rule under this name
    empty_reason: GrammarError | None = None  # raised if the rule turns out to match nothing


class Repeat(NamedTuple):
    rule: Rule
    min_count: int
    max_count: float


Symbol = str | Rule | Repeat  # a str is a terminal, already in EBNF syntax


def _escape(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\U{code:08x}"


def quoted(text: str) -> str:
    """Return the EBNF terminal that matches exactly `text`."""
    return '"' + "".join(_escape(ord(character)) for character in text) + '"'


def char_class(ranges: Ranges, *, exact: bool = False) -> str:
    """Unless it is `exact`, the class may also match surrogates, which no token may write."""
    # xgrammar counts repeats of a class a hundred times faster if it is a negated ASCII class.
    excluded = invert(merge([*ranges, SURROGATES]))
    negated = not exact and bool(excluded) and excluded[-1][1] <= 128
    spans = (f"{_escape(a)}-{_escape(b - 1)}" for a, b in (excluded if negated else ranges))
    return f"[{'^' * negated}{''.join(spans)}]"


def _references(symbols: Sequence[Symbol]) -> list[Rule]:
    return [s if isinstance(s, Rule) else s.rule for s in symbols if not isinstance(s, str)]


class GrammarBuilder:
    def __init__(self) -> None:
        self._rules: list[Rule] = []

    def add(
        self,
        *alternatives: Sequence[Symbol],
        capture: str = "",
        empty_reason: GrammarError | None = None,
    ) -> Rule:
        """Add a rule. It matches nothing until it has alternatives, which may be appended later."""
        if len(self._rules) == MAX_RULES:
            raise GrammarError(f"it needs more than {MAX_RULES:,} grammar rules")
        rule = Rule(f"r{len(self._rules)}", list(alternatives), None, capture, empty_reason)
        self._rules.append(rule)
        return rule

    def repeat(self, rule: Rule, min_count: int, max_count: float) -> Rule:
        """Add a rule that repeats `rule`.

        With a `min_count` of 0, the empty string is an alternative of its own, so it survives even
        if `rule` matches nothing and is pruned.
        """
        alternatives: list[list[Symbol]] = [] if min_count else [[]]
        if max(min_count, 1) <= max_count:
            alternatives.append([Repeat(rule, max(min_count, 1), max_count)])
        return self.add(*alternatives)

    def to_ebnf(self, root: Rule) -> str:
        """Return the EBNF of the rules reachable from `root`.

        Alternatives that use an unproductive rule are pruned, so every prefix that the grammar
        accepts can be completed.
        """
        productive = self._productive()
        if root not in productive:
            raise self._empty_reason(root, productive)
        lines, reached, seen = [f"root ::= {root.name}"], [root], {root}
        for rule in reached:
            alternatives = [
                alt for alt in rule.alternatives if productive.issuperset(_references(alt))
            ]
            body = " | ".join(" ".join(map(_format_symbol, alt)) or '""' for alt in alternatives)
            budget = "" if rule.max_chars is None else f"[max_chars={rule.max_chars}]"
            option = f'[capture="{rule.capture}"]' if rule.capture else budget
            lines.append(f"{rule.name}{option} ::= {body}")
            fresh = dict.fromkeys(
                r for alt in alternatives for r in _references(alt) if r not in seen
            )
            reached += fresh
            seen.update(fresh)
        return "\n".join(lines)

    def _productive(self) -> set[Rule]:
        """Return the rules that derive at least one finite string."""
        users: dict[Rule, list[tuple[Rule, set[Rule]]]] = {rule: [] for rule in self._rules}
        ready = []
        for rule in self._rules:
            for missing in (set(_references(alt)) for alt in rule.alternatives):
                ready += [] if missing else [rule]
                for needed in missing:
                    users[needed].append((rule, missing))
        for rule in ready:
            for user, missing in users.pop(rule, ()):
                missing.remove(rule)
                ready += [] if missing else [user]
        return set(ready)

    def _empty_reason(self, root: Rule, productive: set[Rule]) -> GrammarError:
        """Follow unproductive rules down from `root`, and return the innermost `empty_reason`."""
        why, seen, rule = GrammarError("no text satisfies it"), set(), root
        while rule is not None:
            why = rule.empty_reason or why
            seen.add(rule)
            inner = (needed for alt in rule.alternatives for needed in _references(alt))
            rule = next((r for r in inner if r not in productive and r not in seen), None)
        return why


def _format_symbol(symbol: Symbol) -> str:
    if isinstance(symbol, Repeat):
        max_count = "" if symbol.max_count == math.inf else int(symbol.max_count)
        return f"{symbol.rule.name}{{{symbol.min_count},{max_count}}}"
    return symbol if isinstance(symbol, str) else symbol.name

"""A context-free grammar under construction, and its text in xgrammar's EBNF."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .regex.patterns import SURROGATES, Ranges, invert, merge
from .spec import GrammarError

MAX_RULES = 20_000


@dataclass(eq=False)
class Rule:
    name: str
    options: list[Sequence["Symbol"]] = field(default_factory=list)
    most_characters: int | None = None  # past these, the rule ends as soon as it can
    why_empty: str | None = None  # for the user, should it turn out to match nothing


class Repeat(NamedTuple):
    rule: Rule
    least: int
    most: float


Symbol = str | Rule | Repeat  # a string is a terminal, in EBNF


def _escape(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\U{code:08x}"


def quoted(text: str) -> str:
    return '"' + "".join(_escape(ord(letter)) for letter in text) + '"'


def char_class(ranges: Ranges) -> str:
    # xgrammar counts repeats of a class a hundred times faster in the form "all but some ASCII".
    excluded = invert(merge([*ranges, SURROGATES]))
    negated = bool(excluded) and excluded[-1][1] <= 128
    spans = (f"{_escape(a)}-{_escape(b - 1)}" for a, b in (excluded if negated else ranges))
    return f"[{'^' * negated}{''.join(spans)}]"


def _needs(option: Sequence[Symbol]) -> list[Rule]:
    return [s if isinstance(s, Rule) else s.rule for s in option if not isinstance(s, str)]


class Rules:
    def __init__(self) -> None:
        self._rules: list[Rule] = []

    def add(self, *options: Sequence[Symbol], why_empty: str | None = None) -> Rule:
        if len(self._rules) == MAX_RULES:
            raise GrammarError(f"it needs more than {MAX_RULES:,} grammar rules")
        self._rules.append(Rule(f"r{len(self._rules)}", list(options), why_empty=why_empty))
        return self._rules[-1]

    def repeat(self, rule: Rule, least: int, most: float) -> Rule:
        """It still matches the empty text if `least` is 0 and `rule` matches nothing."""
        options: list[list[Symbol]] = [] if least else [[]]
        if max(least, 1) <= most:
            options.append([Repeat(rule, max(least, 1), most)])
        return self.add(*options)

    def to_ebnf(self, root: Rule) -> str:
        """Without the options that can never be finished, so a model meets no dead end."""
        live = self._live()
        if root not in live:
            raise GrammarError(self._why_empty(root, live))
        lines, reached, seen = [f"root ::= {root.name}"], [root], {root}
        for rule in reached:
            options = [option for option in rule.options if live.issuperset(_needs(option))]
            body = " | ".join(" ".join(map(_spell, option)) or '""' for option in options)
            budget = "" if rule.most_characters is None else f"[max_chars={rule.most_characters}]"
            lines.append(f"{rule.name}{budget} ::= {body}")
            fresh = dict.fromkeys(r for option in options for r in _needs(option) if r not in seen)
            reached += fresh
            seen.update(fresh)
        return "\n".join(lines)

    def _live(self) -> set[Rule]:
        users: dict[Rule, list[tuple[Rule, set[Rule]]]] = {rule: [] for rule in self._rules}
        ready = []
        for rule in self._rules:
            for missing in (set(_needs(option)) for option in rule.options):
                ready += [] if missing else [rule]
                for needed in missing:
                    users[needed].append((rule, missing))
        for rule in ready:
            for user, missing in users.pop(rule, ()):
                missing.remove(rule)
                ready += [] if missing else [user]
        return set(ready)

    def _why_empty(self, root: Rule, live: set[Rule]) -> str:
        """The innermost reason on a path of rules that match nothing."""
        why, seen, rule = "no text satisfies it", set(), root
        while rule is not None:
            why = rule.why_empty or why
            seen.add(rule)
            inner = (needed for option in rule.options for needed in _needs(option))
            rule = next((r for r in inner if r not in live and r not in seen), None)
        return why


def _spell(symbol: Symbol) -> str:
    if isinstance(symbol, Repeat):
        most = "" if symbol.most == math.inf else int(symbol.most)
        return f"{symbol.rule.name}{{{symbol.least},{most}}}"
    return symbol if isinstance(symbol, str) else symbol.name

"""Regular languages with intersection and complement, and their derivatives.

Patterns are interned, so equal ones are identical. The caches behind that only grow, which is fine
in a worker that compiles one grammar and exits.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal

Ranges = tuple[tuple[int, int], ...]  # of code points: sorted, apart, and each without its end
END = 0x110000
SURROGATES = (0xD800, 0xE000)


def merge(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return tuple(merged)


def invert(ranges: Iterable[tuple[int, int]]) -> Ranges:
    edges = [0, *(edge for pair in merge(ranges) for edge in pair), END]
    return merge(zip(edges[::2], edges[1::2], strict=True))


def subtract(ranges: Ranges, removed: Iterable[tuple[int, int]]) -> Ranges:
    return invert([*invert(ranges), *removed])


def ranges_of(letters: Iterable[str]) -> Ranges:
    return merge((ord(letter), ord(letter) + 1) for letter in letters)


def holds(ranges: Ranges, code: int) -> bool:
    return any(start <= code < end for start, end in ranges)


Kind = Literal["chars", "sequence", "either", "both", "complement", "repeat", "residue"]


@dataclass(frozen=True, eq=False)
class Pattern:
    kind: Kind
    parts: tuple["Pattern", ...]
    ranges: Ranges
    counts: tuple[int, float]  # a repeat's least and most; a residue's value so far and divisor
    nullable: bool
    shortest: float  # bounds on the length of a match, not always tight
    longest: float
    plain: bool  # a context-free grammar can spell it out as it stands


def _pattern(
    kind: Kind,
    parts: tuple[Pattern, ...] = (),
    ranges: Ranges = (),
    counts: tuple[int, float] = (0, 0),
) -> Pattern:
    return _interned(kind, parts, ranges, counts)  # a cache tells a default from the same value


@cache
def _interned(
    kind: Kind, parts: tuple[Pattern, ...], ranges: Ranges, counts: tuple[int, float]
) -> Pattern:
    nullables = [part.nullable for part in parts]
    lows, highs = [part.shortest for part in parts], [part.longest for part in parts]
    match kind:
        case "chars":
            facts = False, 1, 1
        case "sequence":
            facts = all(nullables), sum(lows), sum(highs)
        case "either":
            facts = any(nullables), min(lows, default=0), max(highs, default=0)
        case "both":
            facts = all(nullables), max(lows), min(highs)
        case "complement":
            facts = not nullables[0], 0, math.inf
        case "repeat":
            facts = nullables[0] or not counts[0], lows[0] * counts[0], highs[0] * counts[1]
        case "residue":
            facts = holds(ranges, counts[0]), 0, math.inf
    plain = kind in ("chars", "sequence", "either", "repeat") and all(p.plain for p in parts)
    return Pattern(kind, parts, ranges, counts, *facts, plain)


NOTHING = _pattern("either")
EMPTY = _pattern("sequence")


def chars(ranges: Ranges) -> Pattern:
    ranges = subtract(ranges, [SURROGATES])
    return _pattern("chars", ranges=ranges) if ranges else NOTHING


@cache
def one_of(letters: str) -> Pattern:
    return chars(ranges_of(letters))


def literal(text: str) -> Pattern:
    return sequence(*map(one_of, text))


def _flatten(kind: Kind, patterns: Iterable[Pattern]) -> list[Pattern]:
    return [part for p in patterns for part in (p.parts if p.kind == kind else [p])]


def sequence(*patterns: Pattern) -> Pattern:
    parts = _flatten("sequence", patterns)
    if NOTHING in parts:
        return NOTHING
    return parts[0] if len(parts) == 1 else _pattern("sequence", tuple(parts))


def either(*patterns: Pattern) -> Pattern:
    parts = sorted(set(_flatten("either", patterns)), key=id)
    if ANYTHING in parts:
        return ANYTHING
    return parts[0] if len(parts) == 1 else _pattern("either", tuple(parts))


def both(*patterns: Pattern) -> Pattern:
    parts = sorted(set(_flatten("both", patterns)) - {ANYTHING}, key=id)
    if NOTHING in parts:
        return NOTHING
    if EMPTY in parts:
        return EMPTY if all(part.nullable for part in parts) else NOTHING
    if len(parts) > 1:
        return _pattern("both", tuple(parts))
    return parts[0] if parts else ANYTHING


def complement(pattern: Pattern) -> Pattern:
    if pattern in (NOTHING, ANYTHING):
        return ANYTHING if pattern is NOTHING else NOTHING
    return _pattern("complement", (pattern,))


def repeat(pattern: Pattern, least: int = 0, most: float = math.inf) -> Pattern:
    if least > most or (least and pattern is NOTHING):
        return NOTHING
    if not most or pattern in (NOTHING, EMPTY):
        return EMPTY
    if least == most == 1:
        return pattern
    return _pattern("repeat", (pattern,), counts=(0 if pattern.nullable else least, most))


def leaving(remainder: int, divisor: int) -> Pattern:
    """Strings of decimal digits whose value leaves this remainder."""
    return _pattern("residue", ranges=((remainder, remainder + 1),), counts=(0, divisor))


ANY_CHARACTER = chars(((0, END),))
ANYTHING = repeat(ANY_CHARACTER)


def _leading(pattern: Pattern) -> tuple[Pattern, ...]:
    """The parts that may match the first character."""
    if pattern.kind != "sequence":
        return pattern.parts
    solid = (index for index, part in enumerate(pattern.parts) if not part.nullable)
    return pattern.parts[: next(solid, len(pattern.parts)) + 1]


@cache
def edges(pattern: Pattern) -> frozenset[int]:
    """Between two neighbouring edges, all first characters have the same derivative."""
    if pattern.kind == "residue":
        return frozenset(range(ord("0"), ord("9") + 2))
    own = frozenset(edge for pair in pattern.ranges for edge in pair)
    return own.union(*map(edges, _leading(pattern)))


@cache
def derive(pattern: Pattern, code: int) -> Pattern:
    """What may follow the character `code`."""
    derived = [derive(part, code) for part in _leading(pattern)]
    first, second = pattern.counts
    match pattern.kind:
        case "chars":
            return EMPTY if holds(pattern.ranges, code) else NOTHING
        case "sequence":
            return either(*(sequence(d, *pattern.parts[i + 1 :]) for i, d in enumerate(derived)))
        case "either":
            return either(*derived)
        case "both":
            return both(*derived)
        case "complement":
            return complement(derived[0])
        case "repeat":
            return sequence(derived[0], repeat(pattern.parts[0], max(first - 1, 0), second - 1))
        case "residue":
            digit = code - ord("0")
            so_far = (10 * first + digit) % int(second), second
            return _pattern("residue", (), pattern.ranges, so_far) if 0 <= digit <= 9 else NOTHING

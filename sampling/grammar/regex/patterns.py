"""Regular expressions with intersection and complement, and their Brzozowski derivatives.

Patterns are interned, so two with the same structure are the same object. The intern table and the
other caches only grow, which is fine in a worker that compiles one grammar and exits.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal

# A set of code points, as sorted half-open intervals that neither overlap nor touch.
Ranges = tuple[tuple[int, int], ...]
CODE_POINT_END = 0x110000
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
    edges = [0, *(edge for pair in merge(ranges) for edge in pair), CODE_POINT_END]
    return merge(zip(edges[::2], edges[1::2], strict=True))


def subtract(ranges: Ranges, removed: Iterable[tuple[int, int]]) -> Ranges:
    return invert([*invert(ranges), *removed])


def ranges_of(characters: Iterable[str]) -> Ranges:
    return merge((ord(character), ord(character) + 1) for character in characters)


def contains(ranges: Ranges, code: int) -> bool:
    index = bisect_left(ranges, (code + 1,))
    return index > 0 and code < ranges[index - 1][1]


Kind = Literal[
    "chars", "concat", "union", "intersection", "complement", "repeat", "residue", "after"
]


@dataclass(frozen=True, eq=False)
class Pattern:
    kind: Kind
    parts: tuple["Pattern", ...]
    ranges: Ranges  # the code points of `chars`, or the divisor of a `residue` past a point
    counts: tuple[int, float]  # `repeat`: (min, max). `residue`: (remainder so far, divisor)
    nullable: bool  # it matches the empty string
    min_length: float  # bounds on the length of a match, not always tight
    max_length: float
    is_basic: bool  # it has no intersection, complement or residue, so it maps directly to EBNF
    looks_back: bool  # it holds an `after`


def _pattern(
    kind: Kind,
    parts: tuple[Pattern, ...] = (),
    ranges: Ranges = (),
    counts: tuple[int, float] = (0, 0),
) -> Pattern:
    # `cache` keys an omitted argument and its default differently, so all four are always passed.
    return _interned(kind, parts, ranges, counts)


@cache
def _interned(
    kind: Kind, parts: tuple[Pattern, ...], ranges: Ranges, counts: tuple[int, float]
) -> Pattern:
    nullables = [part.nullable for part in parts]
    lows, highs = [part.min_length for part in parts], [part.max_length for part in parts]
    match kind:
        case "chars":
            properties = False, 1, 1
        case "concat":
            properties = all(nullables), sum(lows), sum(highs)
        case "union" | "after":
            properties = any(nullables), min(lows, default=0), max(highs, default=0)
        case "intersection":
            properties = all(nullables), max(lows), min(highs)
        case "complement":
            properties = not nullables[0], 0, math.inf
        case "repeat":
            properties = nullables[0] or not counts[0], lows[0] * counts[0], highs[0] * counts[1]
        case "residue":
            properties = counts[0] == 0, 0, math.inf
    is_basic = kind in ("chars", "concat", "union", "repeat") and all(p.is_basic for p in parts)
    looks_back = kind == "after" or any(part.looks_back for part in parts)
    return Pattern(kind, parts, ranges, counts, *properties, is_basic, looks_back)


NOTHING = _pattern("union")  # matches no string
EPSILON = _pattern("concat")  # matches only the empty string


def chars(ranges: Ranges) -> Pattern:
    """Match one character from `ranges`. Surrogates are left out, since UTF-8 has none."""
    ranges = subtract(ranges, [SURROGATES])
    return _pattern("chars", ranges=ranges) if ranges else NOTHING


@cache
def any_of(characters: str) -> Pattern:
    return chars(ranges_of(characters))


def literal(text: str) -> Pattern:
    return concat(*map(any_of, text))


def _flatten(kind: Kind, patterns: Iterable[Pattern]) -> list[Pattern]:
    return [part for p in patterns for part in (p.parts if p.kind == kind else [p])]


def concat(*patterns: Pattern) -> Pattern:
    parts = _flatten("concat", patterns)
    if NOTHING in parts:
        return NOTHING
    return parts[0] if len(parts) == 1 else _pattern("concat", tuple(parts))


def union(*patterns: Pattern) -> Pattern:
    parts = sorted(set(_flatten("union", patterns)), key=id)
    if ANYTHING in parts:
        return ANYTHING
    return parts[0] if len(parts) == 1 else _pattern("union", tuple(parts))


def intersection(*patterns: Pattern) -> Pattern:
    parts = sorted(set(_flatten("intersection", patterns)) - {ANYTHING}, key=id)
    if NOTHING in parts:
        return NOTHING
    if EPSILON in parts and not any(part.looks_back for part in parts):
        return EPSILON if all(part.nullable for part in parts) else NOTHING
    if len(parts) > 1:
        return _pattern("intersection", tuple(parts))
    return parts[0] if parts else ANYTHING


def complement(pattern: Pattern) -> Pattern:
    if pattern in (NOTHING, ANYTHING):
        return ANYTHING if pattern is NOTHING else NOTHING
    return _pattern("complement", (pattern,))


def repeat(pattern: Pattern, min_count: int = 0, max_count: float = math.inf) -> Pattern:
    if min_count > max_count or (min_count and pattern is NOTHING):
        return NOTHING
    if not max_count or pattern in (NOTHING, EPSILON):
        return EPSILON
    if min_count == max_count == 1:
        return pattern
    return _pattern("repeat", (pattern,), counts=(0 if pattern.nullable else min_count, max_count))


def multiple_of(divisor: int, past_point: int = 1) -> Pattern:
    """Match the strings of digits whose value is a multiple of `divisor`.

    A point is skipped, and the remainder so far is carried on modulo `past_point`.
    """
    return _pattern("residue", ranges=((past_point, past_point),), counts=(0, divisor))


ANY_CHARACTER = chars(((0, CODE_POINT_END),))
ANYTHING = repeat(ANY_CHARACTER)


# The three kinds of character that word boundaries tell apart. Dialects disagree on the last.
WORD = ranges_of(c for c in map(chr, range(128)) if c.isalnum() or c == "_")
NOT_WORD = subtract(((0, 128),), WORD)
NOT_ASCII = ((128, CODE_POINT_END),)
CHARACTER_KINDS = (NOT_WORD, WORD, NOT_ASCII)


def after(*choices: Pattern) -> Pattern:
    """Match one of `choices`, by the kind of the character before it. Nothing may follow this."""
    return _pattern("after", choices)


@cache
def settle(pattern: Pattern, kind: int) -> Pattern:
    """Resolve each `after` at the start of `pattern`, given the kind of the character before it."""
    if not pattern.looks_back:
        return pattern
    if pattern.kind == "after":
        return settle(pattern.parts[kind], kind)
    if pattern.kind == "concat":
        head, tail = concat(*pattern.parts[:-1]), pattern.parts[-1]
        if not head.nullable:
            return pattern
        not_empty = intersection(head, repeat(ANY_CHARACTER, 1))
        return union(concat(not_empty, tail), settle(tail, kind))
    combine = {"union": union, "intersection": intersection, "complement": complement}
    return combine[pattern.kind](*(settle(part, kind) for part in pattern.parts))


def step(pattern: Pattern, code: int) -> Pattern:
    """Return the derivative of a settled pattern, settled in its turn."""
    rest = derivative(pattern, code)
    if not rest.looks_back:
        return rest
    return settle(rest, [contains(ranges, code) for ranges in CHARACTER_KINDS].index(True))


def _leading(pattern: Pattern) -> tuple[Pattern, ...]:
    """Return the parts that can match the first character."""
    if pattern.kind != "concat":
        return pattern.parts
    non_nullable = (index for index, part in enumerate(pattern.parts) if not part.nullable)
    return pattern.parts[: next(non_nullable, len(pattern.parts)) + 1]


@cache
def class_boundaries(pattern: Pattern) -> frozenset[int]:
    """Return the code points at which the derivative can change.

    All characters between two adjacent boundaries have the same derivative, so the DFA construction
    tries only one of them.
    """
    if pattern.kind == "residue":
        return frozenset(range(ord("."), ord("9") + 2))
    ranges = pattern.ranges + (WORD + NOT_ASCII if pattern.looks_back else ())
    own = frozenset(edge for pair in ranges for edge in pair)
    return own.union(*map(class_boundaries, _leading(pattern)))


@cache
def derivative(pattern: Pattern, code: int) -> Pattern:
    """Return the pattern for the rest of a match whose first character is `code`."""
    derived = [derivative(part, code) for part in _leading(pattern)]
    match pattern.kind:
        case "chars":
            return EPSILON if contains(pattern.ranges, code) else NOTHING
        case "concat":
            return union(*(concat(d, *pattern.parts[i + 1 :]) for i, d in enumerate(derived)))
        case "union" | "after":  # a settled pattern never starts with an `after`
            return union(*derived)
        case "intersection":
            return intersection(*derived)
        case "complement":
            return complement(derived[0])
        case "repeat":
            min_count, max_count = pattern.counts
            return concat(
                derived[0], repeat(pattern.parts[0], max(min_count - 1, 0), max_count - 1)
            )
        case "residue" if code == ord("."):
            divisor = pattern.ranges[0][0]
            return _pattern("residue", (), pattern.ranges, (pattern.counts[0] % divisor, divisor))
        case "residue":
            remainder, divisor = pattern.counts
            digit = code - ord("0")
            so_far = (10 * remainder + digit) % int(divisor), divisor
            return _pattern("residue", (), pattern.ranges, so_far) if 0 <= digit <= 9 else NOTHING

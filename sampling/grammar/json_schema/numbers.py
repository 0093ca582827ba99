"""Builds the pattern for the JSON numbers that satisfy a schema's bounds and `multipleOf`."""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from string import digits
from typing import NamedTuple

from ...constraints import GrammarError
from ..regex import patterns as p
from ..regex.parser import fullmatch_pattern
from ..regex.patterns import Pattern

MAX_DIVISOR = 2500
MAX_LISTED_MULTIPLES = 10_000
# A float cannot tell whether a longer number is a multiple of a fraction.
MAX_WHOLE_DIGITS = 12
HUGE = 10**40

_DIGIT = p.any_of(digits)
_DIGITS = p.repeat(_DIGIT)
_MINUS, _POINT = p.any_of("-"), p.any_of(".")
_INTEGER = fullmatch_pattern(r"0|[1-9]\d*")
_NOT_MINUS_ZERO = fullmatch_pattern(r"(?!-0\.?0*$).*")
# A fraction has at most 15 digits in all. Distinct decimals of that length parse to distinct
# floats, so an exclusive bound still holds after parsing.
_FRACTIONAL = fullmatch_pattern(r"(?=.{3,16}$)(0|[1-9]\d*)\.\d+")
_ANY_NUMBER = fullmatch_pattern(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d\d?)?")


class Bound(NamedTuple):
    value: float
    inclusive: bool


def number_pattern(
    lows: Sequence[Bound], highs: Sequence[Bound], steps: Sequence[float], *, integer: bool
) -> Pattern:
    """Match the numbers that are within all the bounds and are multiples of all the `steps`."""
    if not (lows or highs or steps or integer):
        return _ANY_NUMBER
    # Bounds are clamped to HUGE, since one near the largest float needs thousands of DFA states.
    if all(low.value < HUGE / 10 for low in lows):
        highs = [min(high, Bound(HUGE, True)) for high in highs]
    if all(high.value > -HUGE / 10 for high in highs):
        lows = [max(low, Bound(-HUGE, True)) for low in lows]
    in_range = p.intersection(
        _NOT_MINUS_ZERO,
        *(_above(*low) for low in lows),
        *(p.complement(_above(value, not inclusive)) for value, inclusive in highs),
    )
    if not steps:
        magnitude = _INTEGER if integer else p.union(_INTEGER, _FRACTIONAL)
    else:
        fractions = [Fraction(repr(step)) for step in [*steps, *[1] * integer]]
        step = Fraction(
            math.lcm(*(each.numerator for each in fractions)),
            math.gcd(*(each.denominator for each in fractions)),
        )
        reach = max(map(abs, (max(lows).value, min(highs).value))) if lows and highs else math.inf
        is_listed = step.numerator > 100 and reach <= step * MAX_LISTED_MULTIPLES
        magnitude = _listed_multiples(step, reach) if is_listed else _multiples(step)
    return p.intersection(in_range, p.concat(p.repeat(_MINUS, 0, 1), magnitude))


def _multiples(step: Fraction) -> Pattern:
    """Match the unsigned multiples of `step`, in decimal arithmetic.

    A number with n decimals is its digits over 10**n, so it is a multiple if its digits are a
    multiple of the numerator of step * 10**n.
    """
    if step % 1000 == 0:  # a round step ends in a run of zeros, which needs few states
        zero = p.literal("0")
        return p.intersection(_INTEGER, p.union(zero, p.concat(_multiples(step / 10), zero)))
    if step.numerator > MAX_DIVISOR:
        raise GrammarError(
            f"a step with so many digits needs bounds within {MAX_LISTED_MULTIPLES:,} steps of 0"
        )
    magnitudes = []
    for places in range(15):
        most = math.inf if step.denominator == 1 else min(MAX_WHOLE_DIGITS, 15 - places)
        whole = p.intersection(_INTEGER, p.repeat(_DIGIT, 1, most))
        decimals = p.concat(_POINT, p.repeat(_DIGIT, places, places)) if places else p.EPSILON
        scaled = step * 10**places
        divisible = p.multiple_of(step.numerator, scaled.numerator)
        magnitudes.append(p.intersection(p.concat(whole, decimals), divisible))
        if scaled.denominator == 1:
            break
    return p.union(*magnitudes)


def _listed_multiples(step: Fraction, reach: float) -> Pattern:
    multiples = (count * step for count in range(int(Fraction(repr(reach)) / step) + 1))
    return p.union(*(p.literal(f"{Decimal(m.numerator) / m.denominator:f}") for m in multiples))


def _above(value: float, inclusive: bool) -> Pattern:
    """Match the numbers above `value`.

    The result is right only for well-formed numbers with no exponent and no negative zero, so the
    caller must intersect it with those.
    """
    if value >= 0:
        return _magnitude_above(value, inclusive)
    smaller_magnitude = p.complement(_magnitude_above(value, not inclusive))
    return p.union(p.concat(_DIGIT, p.ANYTHING), p.concat(_MINUS, smaller_magnitude))


def _magnitude_above(value: float, inclusive: bool) -> Pattern:
    """Match the unsigned numbers above `abs(value)`, by comparing digit by digit."""
    exact = Decimal(abs(int(value)) if value == int(value) else repr(abs(value)))
    whole, _, fraction = f"{exact:f}".partition(".")
    any_fraction = p.repeat(p.concat(_POINT, _DIGITS), 0, 1)

    def extend(digit: str, if_greater: Pattern, if_equal: Pattern) -> Pattern:
        greater = p.any_of(digits[int(digit) + 1 :])
        return p.union(p.concat(greater, if_greater), p.concat(p.any_of(digit), if_equal))

    rest = _DIGITS if inclusive else fullmatch_pattern(r"0*[1-9]\d*")
    for digit in reversed(fraction):
        rest = extend(digit, _DIGITS, rest)
    rest = p.union(p.concat(_POINT, rest), p.EPSILON if rest.nullable else p.NOTHING)
    for later, digit in enumerate(reversed(whole)):
        rest = extend(digit, p.concat(p.repeat(_DIGIT, later, later), any_fraction), rest)
    return p.union(rest, p.concat(p.repeat(_DIGIT, len(whole) + 1), any_fraction))

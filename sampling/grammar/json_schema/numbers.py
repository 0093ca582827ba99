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

MAX_LISTED_MULTIPLES = 10_000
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
    # Validators divide in floating point, where 0.07 is not a multiple of 0.01. So for a step that
    # is not a short binary fraction, the multiples that pass that division are enumerated.
    if any(Fraction(step).denominator > 1024 for step in steps):
        return p.intersection(in_range, _enumerated_multiples(lows, highs, steps, integer))
    if not steps:
        magnitude = _INTEGER if integer else p.union(_INTEGER, _FRACTIONAL)
    else:
        magnitude = _exact_multiples([Fraction(step) for step in steps], integer)
    return p.intersection(in_range, p.concat(p.repeat(_MINUS, 0, 1), magnitude))


def _exact_multiples(steps: list[Fraction], integer: bool) -> Pattern:
    """Match the unsigned common multiples of `steps`, by the remainder of the integer part.

    For example, the multiples of 2.5 are the integers 5n, and the integers 5n + 2 followed by ".5".
    """
    numerator = math.lcm(*(step.numerator for step in steps))
    denominator = math.gcd(*(step.denominator for step in steps))
    magnitudes = [p.intersection(_INTEGER, p.congruent_to(0, numerator))]
    for count in range(1, 1 if integer else denominator):
        units, rest = divmod(count * numerator, denominator)
        ending = p.literal(str(Decimal(rest / denominator))[1:])
        magnitudes.append(
            p.intersection(_FRACTIONAL, p.concat(p.congruent_to(units, numerator), ending))
        )
    return p.union(*magnitudes)


def _enumerated_multiples(
    lows: Sequence[Bound], highs: Sequence[Bound], steps: Sequence[float], integer: bool
) -> Pattern:
    step = Decimal(repr(max(steps)))
    low = Decimal(max((bound.value for bound in lows), default=-math.inf)) / step
    high = Decimal(min((bound.value for bound in highs), default=math.inf)) / step
    if high - low > MAX_LISTED_MULTIPLES + 1:
        raise GrammarError(
            f"multipleOf {step} is not exact in binary, so it needs a minimum and a maximum at "
            f"most {MAX_LISTED_MULTIPLES:,} steps apart"
        )
    values = ((count * step).normalize() for count in range(math.floor(low), math.ceil(high) + 1))
    return p.union(
        *(
            p.literal(f"{value:f}")
            for value in values
            if all((float(value) / each).is_integer() for each in steps)
            and not (integer and value != int(value))
        )
    )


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

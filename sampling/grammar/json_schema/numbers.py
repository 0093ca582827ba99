"""The JSON numbers within bounds, as a pattern."""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from string import digits
from typing import NamedTuple

from ..regex import patterns as p
from ..regex.parser import whole_match
from ..regex.patterns import Pattern
from ..spec import GrammarError

MAX_LISTED_MULTIPLES = 10_000
HUGE = 10**40

_DIGIT = p.one_of(digits)
_DIGITS = p.repeat(_DIGIT)
_MINUS, _POINT = p.one_of("-"), p.one_of(".")
_WHOLE = whole_match(r"0|[1-9]\d*")
_NOT_MINUS_ZERO = whole_match(r"(?!-0\.?0*$).*")
# Up to 15 digits, distinct decimals are distinct floats, so an exclusive bound holds once parsed.
_FRACTIONAL = whole_match(r"(?=.{3,16}$)(0|[1-9]\d*)\.\d+")
_ANY_NUMBER = whole_match(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d\d?)?")


class Bound(NamedTuple):
    value: float
    inclusive: bool


def numbers(
    lows: Sequence[Bound], highs: Sequence[Bound], steps: Sequence[float], *, whole: bool
) -> Pattern:
    if not (lows or highs or steps or whole):
        return _ANY_NUMBER
    # A bound near the largest float would take thousands of states, for no use.
    if all(low.value < HUGE / 10 for low in lows):
        highs = [min(high, Bound(HUGE, True)) for high in highs]
    if all(high.value > -HUGE / 10 for high in highs):
        lows = [max(low, Bound(-HUGE, True)) for low in lows]
    in_range = p.both(
        _NOT_MINUS_ZERO,
        *(_above(*low) for low in lows),
        *(p.complement(_above(value, not inclusive)) for value, inclusive in highs),
    )
    # Validators divide in floating point, by which 0.07 is no multiple of 0.01.
    if any(Fraction(step).denominator > 1024 for step in steps):
        return p.both(in_range, _listed_multiples(lows, highs, steps, whole))
    if not steps:
        size = _WHOLE if whole else p.either(_WHOLE, _FRACTIONAL)
    else:
        size = _exact_multiples([Fraction(step) for step in steps], whole)
    return p.both(in_range, p.sequence(p.repeat(_MINUS, 0, 1), size))


def _exact_multiples(steps: list[Fraction], whole: bool) -> Pattern:
    """Of every step. Those of 2.5 are 5n, and 5n + 2 followed by ".5"."""
    top, bottom = math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps))
    sizes = [p.both(_WHOLE, p.leaving(0, top))]
    for count in range(1, 1 if whole else bottom):
        units, rest = divmod(count * top, bottom)
        ending = p.literal(str(Decimal(rest / bottom))[1:])
        sizes.append(p.both(_FRACTIONAL, p.sequence(p.leaving(units, top), ending)))
    return p.either(*sizes)


def _listed_multiples(
    lows: Sequence[Bound], highs: Sequence[Bound], steps: Sequence[float], whole: bool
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
    return p.either(
        *(
            p.literal(f"{value:f}")
            for value in values
            if all((float(value) / each).is_integer() for each in steps)
            and not (whole and value != int(value))
        )
    )


def _above(value: float, inclusive: bool) -> Pattern:
    """Among well-formed numbers with no exponent and no negative zero."""
    if value >= 0:
        return _size_above(value, inclusive)
    smaller_size = p.complement(_size_above(value, not inclusive))
    return p.either(p.sequence(_DIGIT, p.ANYTHING), p.sequence(_MINUS, smaller_size))


def _size_above(value: float, inclusive: bool) -> Pattern:
    exact = Decimal(abs(int(value)) if value == int(value) else repr(abs(value)))
    whole, _, fraction = f"{exact:f}".partition(".")
    any_fraction = p.repeat(p.sequence(_POINT, _DIGITS), 0, 1)

    def extend(digit: str, if_greater: Pattern, if_equal: Pattern) -> Pattern:
        greater = p.one_of(digits[int(digit) + 1 :])
        return p.either(p.sequence(greater, if_greater), p.sequence(p.one_of(digit), if_equal))

    rest = _DIGITS if inclusive else whole_match(r"0*[1-9]\d*")
    for digit in reversed(fraction):
        rest = extend(digit, _DIGITS, rest)
    rest = p.either(p.sequence(_POINT, rest), p.EMPTY if rest.nullable else p.NOTHING)
    for later, digit in enumerate(reversed(whole)):
        rest = extend(digit, p.sequence(p.repeat(_DIGIT, later, later), any_fraction), rest)
    return p.either(rest, p.sequence(p.repeat(_DIGIT, len(whole) + 1), any_fraction))

"""Real numbers known to about 48 bits, in float32 arithmetic alone. docs/exact.md has the proofs.

Each function takes a `Math` of float32 values. Where one cannot keep its promise, as after an overflow, it
gives a NaN.
"""

from collections.abc import Callable
from functools import reduce
from math import nan
from typing import Any, Final, NamedTuple

from cute_vsum.ir.functions import Math

# An exact mean or root is defined by steps in float64, which together move it by less than this part.
FLOAT64_STEPS: Final = 2.0**-50
ROUGH_INVERSE: Final = 1.25  # a true inverse is at most so many times an estimate of ours
DIVISOR_TOLERANCE: Final = 2.0**-32  # of its width, since a mean's gradient uses one of its bounds


class Enclosure(NamedTuple):
    """A number from `value - below` up to `value + above`. Either may be negative, and None stands for 0."""

    value: Any
    above: Any = None
    below: Any = None


def two_sum(add: Callable[[Any, Any], Any], left: Any, right: Any) -> tuple[Any, Any]:
    """Return the rounded sum of two floats, and what it lost (Knuth).

    `add` must be one that no compiler fuses with a product that made an operand.
    """
    total = add(left, right)
    share = add(total, -left)
    return total, add(left, share - total) + add(right, -share)


def add(m: Math, left: Enclosure, right: Enclosure) -> Enclosure:
    total, lost = two_sum(m.add, left.value, right.value)
    return Enclosure(
        total, _upward(m, left.above, right.above, lost), _upward(m, left.below, right.below, -lost)
    )


def times(m: Math, own: Enclosure, factor: Any) -> Enclosure:
    product = m.multiply(own.value, factor)
    above, below = m.fma_upward(own.value, factor, -product), m.fma_upward(-own.value, factor, product)
    if own.above is not None:
        above = m.fma_upward(abs(factor), m.where(factor < 0, own.below, own.above), above)
        below = m.fma_upward(abs(factor), m.where(factor < 0, own.above, own.below), below)
    return Enclosure(product, above, below)


def negated(own: Enclosure) -> Enclosure:
    return Enclosure(0 - own.value, own.below, own.above)  # a zero stays positive


def quotient(m: Math, total: Enclosure, divisor: Enclosure) -> tuple[Enclosure, Any]:
    """Long division, to two digits. Also tell whether the divisor is zero, and the quotient then void."""
    divisor = _normalized(m, divisor)
    inverse, is_float = m.rough_inverse(divisor.value), (divisor.above == 0) & (divisor.below == 0)
    first = m.fma(_upper(m, total), inverse, m.full_like(inverse, 0))
    rest = add(m, total, times(m, divisor, -first))
    second = m.multiply(_upper(m, rest), inverse)
    # This step makes it exact wherever it can be, and so decides ties.
    second = m.fma(m.fma(-second, divisor.value, _upper(m, rest)), inverse, second)
    error = _error(m, add(m, rest, times(m, divisor, -second)), inverse)
    is_plain = (error == 0) & is_float & ((second == 0) | (abs(second) * 2.0**26 >= abs(first)))
    error = m.where(is_plain, error, _with_float64_steps(m, error, first))
    is_sure = _width(m, divisor) * (1 / DIVISOR_TOLERANCE) <= abs(divisor.value)
    return _about(m, first, second, m.where(is_sure, error, nan)), is_float & (divisor.value == 0)


def root(m: Math, total: Enclosure) -> Enclosure:
    total = _normalized(m, total)
    inverse = m.where(total.value == 0, 0.0, m.rough_inverse_root(total.value)) * 0.5  # of twice the root
    first = m.multiply(total.value, inverse + inverse)
    first = m.fma(m.fma(-first, first, total.value), inverse, first)
    rest = add(m, total, times(m, Enclosure(first), -first))
    second = m.multiply(_upper(m, rest), inverse)
    error = _error(m, add(m, rest, times(m, Enclosure(first + first, second, -second), -second)), inverse)
    error = m.where((error == 0) & (second == 0), error, _with_float64_steps(m, error, first))
    is_sure = (_width(m, total) * 2.0**10 <= total.value) & ((total.value == 0) | (total.value > 2.0**-100))
    return _about(m, first, second, m.where(is_sure, error, nan))


def ends(m: Math, own: Enclosure, to_odd: bool) -> list[Any]:
    """Return both ends as float32: the nearest, or rounded to odd on their way to a narrower type."""
    offsets = -own.below, own.above
    if not to_odd:
        return [m.add(own.value, offset) for offset in offsets]
    pairs = ((-m.add_upward(-own.value, -offset), m.add_upward(own.value, offset)) for offset in offsets)
    return [m.where(m.is_odd(down), down, up) for down, up in pairs]


def _upward(m: Math, *terms: Any) -> Any:
    return reduce(m.add_upward, [term for term in terms if term is not None])


def _upper(m: Math, own: Enclosure) -> Any:
    return m.add(own.value, own.above)


def _width(m: Math, own: Enclosure) -> Any:
    return m.add_upward(own.above, own.below)


def _normalized(m: Math, own: Enclosure) -> Enclosure:
    """Move the value to the upper end, so that little but the width is left beside it."""
    value = _upper(m, own)
    return Enclosure(
        value, _upward(m, own.value, -value, own.above), _upward(m, value, -own.value, own.below)
    )


def _error(m: Math, remainder: Enclosure, inverse: Any) -> Any:
    """Return a bound on the size of a remainder over its divisor."""
    ends = m.add_upward(remainder.value, remainder.above), m.add_upward(-remainder.value, remainder.below)
    return m.multiply_upward(_upward(m, *map(abs, ends)), abs(inverse) * ROUGH_INVERSE)


def _with_float64_steps(m: Math, error: Any, value: Any) -> Any:
    return m.fma_upward(abs(value), m.full_like(value, FLOAT64_STEPS), error)


def _about(m: Math, first: Any, second: Any, error: Any) -> Enclosure:
    return Enclosure(first, m.add_upward(second, error), m.add_upward(-second, error))

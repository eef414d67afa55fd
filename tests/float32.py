"""IEEE float32 in Python's fractions, with the roundings that `ir.enclosures` asks of a GPU."""

import math
import operator
import random
import struct
from fractions import Fraction

LARGEST = (2 - 2.0**-23) * 2.0**127


def _rounded(operation, operands, to_whole):
    """Zeros, infinities and NaN come from float64, which holds every product of two float32."""
    rough = operation(*map(float, operands))
    if not all(map(math.isfinite, operands)) or not (exact := operation(*map(Fraction, operands))):
        return Float32(rough)
    step = Fraction(2) ** max(_exponent(abs(exact)) - 23, -149)
    value = math.copysign(float(to_whole(exact / step) * step), exact)
    if abs(value) > LARGEST:
        value = -LARGEST if to_whole is math.ceil and value < 0 else math.copysign(math.inf, value)
    return Float32(value)


def _exponent(magnitude):
    guess = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    return guess - (Fraction(2) ** guess > magnitude)


def _operation(function, to_whole=round):
    return lambda *operands: _rounded(function, operands, to_whole)


def _fma(left, right, addend):
    return left * right + addend


class Float32(float):
    __add__ = __radd__ = _operation(operator.add)
    __mul__ = __rmul__ = _operation(operator.mul)
    __sub__, __rsub__ = _operation(operator.sub), _operation(lambda own, other: other - own)

    def __neg__(self):
        return Float32(-float(self))

    def __abs__(self):
        return Float32(abs(float(self)))


add, multiply, fma = map(_operation, (operator.add, operator.mul, _fma))
add_upward, multiply_upward, fma_upward = (
    _operation(own, math.ceil) for own in (operator.add, operator.mul, _fma)
)


def where(condition, chosen, other):
    return Float32(chosen if condition else other)


def full_like(_, number):
    return Float32(number)


def is_odd(value):
    return struct.pack("<f", value)[0] & 1


def rough_inverse(value):
    """The GPU's is within an ulp, and that of a root within two."""
    return _near(1 / float(value) if value else math.inf)


def rough_inverse_root(value):
    return _near(float(value) ** -0.5 if value > 0 else math.nan if value else math.inf)


def _near(value):
    return multiply(value, 1 + random.Random(value).uniform(-1, 1) * 2**-22)

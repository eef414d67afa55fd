"""Turns a box of each operand into the products that `ir.terms.Term` stands for."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul
from typing import Literal, NamedTuple

import numpy as np

from cute_vsum.cpu.arrays import Array, decode
from cute_vsum.ir.dtypes import TYPES, Type
from cute_vsum.ir.problem import Problem
from cute_vsum.ir.terms import TRANSFORMS
from cute_vsum.plan import superaccumulator


class Factor(NamedTuple):
    type: Type
    values: Array  # a row for each output
    base: Callable[[Array], Array] = TRANSFORMS[None].base

    def widened(self, dtype: str) -> Array:
        return self.base(_converted(self.values, dtype))


Product = tuple[Factor, ...]


def products(problem: Problem, boxes: Sequence[Array]) -> list[Product]:
    """Return what to add to each channel. What does not count is zero."""
    term = problem.term
    values, *others = map(decode, boxes, term.operands)
    parts = [values.real, values.imag] if problem.parts == 2 else [values]
    weights = others[:1] if term.weight else []
    counted = others[-1] != 0 if term.masked else np.True_
    if term.ignore_nan:
        for part in parts:  # no transform makes or hides a NaN
            counted = counted & ~np.isnan(part.astype(np.float64) * weights[0] if weights else part)
    if term.masked or term.ignore_nan:
        parts, weights = (
            [np.where(counted, array, array.dtype.type(0)) for array in arrays] for arrays in (parts, weights)
        )

    base, power, *_ = TRANSFORMS[term.transform]
    scale = tuple(Factor(term.factors[-1], array) for array in weights)
    channels = [(Factor(term.factors[0], part, base),) * power + scale for part in parts]
    if problem.sums_divisor:
        channels.append(scale or (Factor(TYPES["bool"], np.asarray(counted)),))
    return channels


def multiplied(product: Product, dtype: str) -> Array:
    """The weight comes first, as in the kernels."""
    return reduce(mul, (factor.widened(dtype) for factor in reversed(product)))


def exact_pieces(product: Product) -> list[Array]:
    """Return float64 arrays that add up to the finite products."""
    factors = [(factor.type, [factor.base(half) for half in _halves(factor)]) for factor in product]
    return superaccumulator.exact_pieces(factors, mul, rounding_error)


def rounding_error(left: Array, right: Array, product: Array) -> Array:
    """Return `left * right - product`, exactly and with no fused multiply-add (Dekker)."""
    (left_high, left_low), (right_high, right_low) = _split(left), _split(right)
    error: Array = (
        (left_high * right_high - product) + left_high * right_low + left_low * right_high
    ) + left_low * right_low
    return error


def _split(values: Array) -> tuple[Array, Array]:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def _halves(factor: Factor) -> list[Array]:
    """Return one float64, or for a 64-bit integer two of its own sign."""
    if not superaccumulator.is_halved(factor.type):
        return [_converted(factor.values, "float64")]
    low = np.fmod(factor.values, factor.values.dtype.type(2**32))
    return [_converted(factor.values - low, "float64"), _converted(low, "float64")]


def _converted(rows: Array, dtype: str) -> Array:
    """numpy is quick along memory, so the longer side goes there. No result depends on that."""
    order: Literal["F", "C"] = "F" if rows.shape[0] > rows.shape[1] else "C"
    return rows.astype(dtype, order)

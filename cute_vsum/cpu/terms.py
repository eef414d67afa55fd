"""Turns a box of each operand into the products that its terms are."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import mul

import numpy as np

from cute_vsum.cpu import functions
from cute_vsum.cpu.arrays import Array, decode
from cute_vsum.cpu.rounding import rounding_error
from cute_vsum.ir import Factor, Problem, Product
from cute_vsum.ir.dtypes import TYPES
from cute_vsum.plan import superaccumulator


def products(
    problem: Problem, boxes: Sequence[Array], numbers: Sequence[float], present: Array | bool = True
) -> list[Product]:
    """Return what to add to each channel. A box has a row for each output."""
    values = map(decode, boxes, problem.operands)
    operands = [[array.real, array.imag] if np.iscomplexobj(array) else [array] for array in values]
    (*parts, weights), counted = problem.products(functions, operands, numbers, present)
    return [*parts, weights or (Factor(TYPES["bool"], counted),)][: problem.channels]


def multiplied(product: Product, dtype: str) -> Array:
    """The weight comes first, as in the kernels."""
    convert = partial(functions.convert, name=dtype)
    result: Array = reduce(mul, (factor.widened(convert) for factor in reversed(product)))
    return result


def exact_pieces(product: Product) -> list[Array]:
    """Return float64 arrays that add up to the finite products."""
    return superaccumulator.exact_pieces(product, _halves, mul, rounding_error)


def _halves(factor: Factor) -> list[Array]:
    """Return one float64, or for a 64-bit integer two of its own sign."""
    if not superaccumulator.is_halved(factor.type):
        return [functions.convert(factor.value, "float64")]
    low = np.fmod(factor.value, factor.value.dtype.type(2**32))
    return [functions.convert(factor.value - low, "float64"), functions.convert(low, "float64")]

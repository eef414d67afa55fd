"""Turns a vector into the products that its terms are, not yet widened or multiplied."""

from functools import partial, reduce
from operator import mul
from typing import Any

import cutlass
from cutlass import Float32, Float64, Int32, Int64, Uint32, Uint64

from cute_vsum.ir import Factor, Product, enclosures
from cute_vsum.ir.dtypes import TYPES
from cute_vsum.ir.enclosures import Enclosure
from cute_vsum.kernels.load import vectors
from cute_vsum.kernels.load.vectors import Vector
from cute_vsum.kernels.primitives import arithmetic, functions
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.plan import superaccumulator
from cute_vsum.plan.spec import KernelSpec


def products(spec: KernelSpec, vector: Vector) -> list[list[list[Product]]]:
    """Return what to add to each channel of each of the thread's outputs."""
    problem = spec.problem
    operands = [vectors.items_of(spec, vector, operand) for operand in range(len(problem.operands))]
    items = [
        problem.products(functions, item, vector.numbers, vector.present)
        for item in zip(*operands, strict=True)
    ]
    channels = [[own[channel] for own, _ in items] for channel in range(problem.channels)]
    if problem.sums_divisor and not problem.term.is_weighted:
        channels[-1] = _counts(spec, [counted for _, counted in items])
    return [[channel[output :: spec.width] for channel in channels] for output in range(spec.width)]


def exact_pieces(product: Product) -> list[Float64]:
    """Return float64 values that add up to a finite product."""
    return superaccumulator.exact_pieces(product, _halves, arithmetic.multiply, arithmetic.rounding_error)


def rounded(product: Product) -> Float64:
    """The weight comes first: a square that overflowed would make NaN of a zero one."""
    return reduce(arithmetic.multiply, (factor.widened(Float64) for factor in reversed(product)))


def enclosed(product: Product) -> Enclosure:
    """Take factors that a float32 holds, as do the next two."""
    first, *others = (factor.widened(Float32) for factor in product)
    own, limit = [factor.type for factor in product], TYPES["float32"]
    is_short = sum(factor.bits for factor in own) <= limit.bits
    if is_short and sum(factor.lowest for factor in own) >= limit.lowest:  # an overflow shows as it is added
        return Enclosure(reduce(functions.multiply, others, first))
    return reduce(partial(enclosures.times, functions), others, Enclosure(first))


def integer_pieces(product: Product) -> list[tuple[Int64, Int32]]:
    """Return 53-bit integers and the exponents of their last bits, which add up to a finite product."""
    mantissas, exponent, signs = [], Int32(0), Int32(0)
    for factor in product:
        bits, dropped = factor.widened(Float32).bitcast(Uint32), TYPES["float32"].bits - factor.type.bits
        # A subnormal has no leading one, and its exponent is one too low: so it is doubled.
        mantissas.append(Int32(cutlass.min(bits << 1, bits & 0x7FFFFF | 0x800000) >> dropped))
        exponent += Int32(bits >> 23 & 0xFF) + (dropped + superaccumulator.LOWEST_BIN_EXPONENT)
        signs ^= bits.bitcast(Int32)
    *firsts, last = mantissas
    whole, last = reduce(mul, map(Int64, firsts), Int64(1)), Int64(where(signs < 0, -last, last))
    if sum(factor.type.bits for factor in product) <= 53:
        return [(whole * last, exponent)]
    return [((whole & (2**24 - 1)) * last, exponent), ((whole >> 24) * last, exponent + 24)]


def with_special(special: Float32, product: Product) -> Float32:
    """Add a product in a way that cannot overflow. The weight comes first, as in `rounded`."""
    *firsts, last = (factor.widened(Float32) for factor in reversed(product))
    scale = reduce(lambda own, other: functions.fma_inward(own, other, Float32(0)), firsts or [Float32(1)])
    return functions.fma_inward(scale, last, special)


def _halves(factor: Factor) -> list[Float64]:
    """Return one float64, or for a 64-bit integer two of its own sign."""
    if not superaccumulator.is_halved(factor.type):
        return [Float64(factor.value)]
    if factor.type.kind == "unsigned":
        magnitude, sign = factor.value, Float64(1)
    else:
        magnitude = Uint64(abs(factor.value))
        sign = where(factor.value < 0, Float64(-1), 1)
    return [Float64(Uint32(magnitude >> 32)) * (sign * 2.0**32), Float64(Uint32(magnitude)) * sign]


def _counts(spec: KernelSpec, counted: list[Any]) -> list[Product]:
    """Count a vector's positions before widening, where they all go to one output."""
    dtype, name = (Int32, "int32") if spec.problem.is_integer else (Float32, "float32")
    ones = [where(flag, dtype(1), 0) for flag in counted]
    counts = [sum(ones[1:], ones[0])] if spec.width == 1 else ones
    return [(Factor(TYPES[name], count),) for count in counts]

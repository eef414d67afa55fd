"""Turns a vector into the products that `ir.terms.Term` stands for, not yet widened or multiplied."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Float64, Int32, Uint32, Uint64, select_

from cute_vsum.ir.dtypes import TYPES, Type
from cute_vsum.ir.terms import TRANSFORMS
from cute_vsum.kernels.load import vectors
from cute_vsum.kernels.load.vectors import Vector
from cute_vsum.kernels.primitives import arithmetic
from cute_vsum.plan import superaccumulator
from cute_vsum.plan.spec import KernelSpec


class Factor(NamedTuple):
    type: Type
    value: Any
    base: Callable[[Any], Any] = TRANSFORMS[None].base

    def widened(self, dtype: Any) -> Any:
        return self.base(dtype(self.value))


Product = tuple[Factor, ...]


def products(spec: KernelSpec, vector: Vector) -> list[list[list[Product]]]:
    """Return what to add to each channel of each of the thread's outputs. What does not count is zero."""
    problem, term = spec.problem, spec.problem.term
    values = vectors.items_of(spec, vector, 0)
    weights = vectors.items_of(spec, vector, 1) if term.weight else [[]] * spec.items
    counted = [vector.present if problem.sums_divisor else Boolean(True)] * spec.items
    if term.masked:
        counted = [byte != 0 for (byte,) in vectors.items_of(spec, vector, -1)]
    if term.ignore_nan:
        counted = list(map(_unless_nan, counted, values, weights))
    if term.masked or term.ignore_nan:
        values, weights = (list(map(_or_zeros, counted, items)) for items in (values, weights))

    base, power, *_ = TRANSFORMS[term.transform]
    scales = [tuple(Factor(term.factors[-1], scalar) for scalar in weight) for weight in weights]
    channels = [
        [
            (Factor(term.factors[0], value[part], base),) * power + scale
            for value, scale in zip(values, scales, strict=True)
        ]
        for part in range(problem.parts)
    ]
    if problem.sums_divisor:
        channels.append(scales if term.weight else _counts(spec, counted))
    return [[channel[output :: spec.width] for channel in channels] for output in range(spec.width)]


def exact_pieces(product: Product) -> list[Float64]:
    """Return float64 values that add up to a finite product."""
    factors = [(factor.type, [factor.base(half) for half in _halves(factor)]) for factor in product]
    return superaccumulator.exact_pieces(factors, arithmetic.multiply, arithmetic.rounding_error)


def rounded(product: Product) -> Float64:
    """The weight comes first: a square that overflowed would make NaN of a zero one."""
    return reduce(arithmetic.multiply, (factor.widened(Float64) for factor in reversed(product)))


def _halves(factor: Factor) -> list[Float64]:
    """Return one float64, or for a 64-bit integer two of its own sign."""
    if not superaccumulator.is_halved(factor.type):
        return [Float64(factor.value)]
    if factor.type.kind == "unsigned":
        magnitude, sign = factor.value, Float64(1)
    else:
        magnitude = Uint64(abs(factor.value))
        sign = Float64(select_(factor.value < 0, Float64(-1), Float64(1)))
    return [Float64(Uint32(magnitude >> 32)) * (sign * 2.0**32), Float64(Uint32(magnitude)) * sign]


def _unless_nan(counted: Boolean, value: list[Any], weight: list[Any]) -> Boolean:
    dtype = Float64 if any(scalar.dtype is Float64 for scalar in value + weight) else Float32
    for part in value:
        probe = dtype(part) * dtype(weight[0]) if weight else part  # no transform makes or hides a NaN
        counted &= probe == probe
    return counted


def _or_zeros(counted: Boolean, scalars: list[Any]) -> list[Any]:
    return [arithmetic.or_zero(counted, scalar) for scalar in scalars]


def _counts(spec: KernelSpec, counted: list[Boolean]) -> list[Product]:
    """Count a vector's positions before widening, where they all go to one output."""
    dtype, name = (Int32, "int32") if spec.problem.term.is_integer else (Float32, "float32")
    ones = [dtype(select_(flag, dtype(1), dtype(0))) for flag in counted]
    return [
        (Factor(TYPES[name], count),) for count in ([sum(ones[1:], ones[0])] if spec.width == 1 else ones)
    ]

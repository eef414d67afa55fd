"""Decides results from enclosures of their totals, with no float64 and no conversion from an integer."""

from functools import partial, reduce
from math import nan
from operator import or_
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32

from cute_vsum.ir import Leading, enclosures
from cute_vsum.ir.enclosures import Enclosure
from cute_vsum.kernels.finish.epilogue import Result, Target, marked
from cute_vsum.kernels.primitives import functions, rounding
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.plan.spec import KernelSpec
from cute_vsum.plan.superaccumulator import LOG_MAX_TERMS

PIECE_BITS = 23


def result_of(spec: KernelSpec, totals: list[Enclosure], target: Target) -> Result:
    # The DSL takes a constant -0.0 and 0.0 for one and the same, so no zero may be negated while it is one.
    totals = [Enclosure(*(Float32(word.ir_value()) for word in total)) for total in totals]
    count, scalar = of_integer(target.count, LOG_MAX_TERMS + 1), spec.problem.result_scalar
    (values, auxiliaries), is_empty = spec.problem.enclosed(functions, totals, count)
    bits, doubts = [], []
    for value, empty in zip(values, (*target.narrow_numbers, Float32(0), Float32(0)), strict=False):
        low, high = enclosures.ends(functions, value, scalar != "float32")
        own, other = (rounding.result_bits(scalar, end, spec.arch) for end in (high, low))
        bits.append(
            where(is_empty, rounding.result_bits(scalar, empty, spec.arch), own) if target.numbers else own
        )
        doubts.append((own != other) | (high != high))
    undecided = reduce(or_, doubts) & cutlass.not_(Boolean(is_empty))
    return marked(spec, Result(bits, auxiliaries, undecided))


def of_integer(number: Any, bits: int) -> Enclosure:
    """Take one that is not negative. A piece of it is written into the mantissa of a power of two."""
    pieces = []
    for shift in range(0, bits, PIECE_BITS):
        origin = Float32(2.0 ** (shift + PIECE_BITS))
        piece = Uint32(number >> shift) & (2**PIECE_BITS - 1)
        pieces.append(Enclosure((origin.bitcast(Uint32) | piece).bitcast(Float32) - origin))
    return reduce(partial(enclosures.add, functions), pieces)


def of_leading(total: Leading) -> Enclosure:
    """One that is not finite, or is near either end of float32's range, is left undecided."""
    exponent = cutlass.min(cutlass.max(total.exponent, -126), 63)
    is_sure = (total.special == 0) & ((exponent == total.exponent) | (total.mantissa == 0))
    unit = where(is_sure, (Int32(exponent + 127) << 23).bitcast(Float32) * total.sign, nan)
    lost = where(Uint32(total.mantissa) & 1 != 0, Float32(1), 0)  # it was rounded to odd
    mantissa = enclosures.add(functions, of_integer(total.mantissa, 64), Enclosure(Float32(0), lost, lost))
    return enclosures.times(functions, mantissa, unit)

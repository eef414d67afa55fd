"""Arithmetic that the DSL does not spell, or spells too slowly."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float64, Int32, Int64, Numeric, Uint32, Uint64, cute


class Divisor(NamedTuple):
    """A run-time divisor with its reciprocal, which the host works out once for all threads.

    On sm_90 a division by it takes 3 instructions. The DSL's own fast divisor takes 8, and only 32 bits.
    """

    value: Int64
    multiplier: Uint32
    shift: Uint32


def where(condition: Boolean, chosen: Any, other: Any) -> Any:
    """Select with no branch. The first that has a type of the DSL's gives the result its type."""
    dtype = (chosen if isinstance(chosen, Numeric) else other).dtype
    return dtype(cutlass.select_(condition, dtype(chosen), dtype(other)))


def halves(value: Any) -> tuple[Uint32, Uint32]:
    """Return the low and the high word of a 64-bit integer."""
    return Uint32(value), Uint32(value >> 32)


def joined(low: Any, high: Any) -> Uint64:
    """Undo `halves`."""
    return (Uint64(Uint32(high)) << 32) | Uint64(Uint32(low))


def bits_of(flags: list[Boolean]) -> Uint32:
    return sum((where(flag, Uint32(1 << place), 0) for place, flag in enumerate(flags)), Uint32(0))


def lowest_bit(bits: Uint32) -> Int32:
    """Return its place, or 32 if there is none."""
    return Int32(cute.arch.popc((bits - 1) & ~bits))


def divisor_of(value: Int64) -> Divisor:
    value = cutlass.max(value, Int64(1))
    narrow = cutlass.min(value, Int64(2**31))
    shift = 31 + (Float64(2 * narrow - 1).bitcast(Int64) >> 52) - 1023  # 31 + ceil(log2(narrow))
    return Divisor(value, Uint32(((Int64(1) << shift) + narrow - 1) // narrow), Uint32(shift))


def divide(index: Any, divisor: Divisor) -> Any:
    """Divide an Int32 or Int64 that is not negative."""
    if index.dtype is Int64:
        return Int64(Uint64(index) // Uint64(divisor.value))
    return Int32((Uint64(Uint32(index)) * Uint64(divisor.multiplier)) >> Uint64(divisor.shift))


def divide_with_remainder(index: Any, divisor: Divisor) -> tuple[Any, Any]:
    quotient = divide(index, divisor)
    return quotient, index - quotient * index.dtype(divisor.value)


def multiply(left: Float64, right: Float64) -> Float64:
    """Return the rounded product, in a form that the assembler cannot fuse with a later addition."""
    return cute.math.fma(left, right, Float64(0))


def rounding_error(left: Float64, right: Float64, product: Float64) -> Float64:
    return cute.math.fma(left, right, -product)


def subtract_upward(left: Float64, right: Float64) -> Float64:
    """The DSL's own has no rounding. The operands go in as bits: inline PTX refuses a constant float."""
    return cute.arch.inline_ptx(
        "{ .reg .f64 a, b; mov.b64 a, {$r0}; mov.b64 b, {$r1}; sub.rp.f64 {$w0}, a, b; }",
        write_only_types=[Float64],
        read_only_args=[left.bitcast(Int64), right.bitcast(Int64)],
    )

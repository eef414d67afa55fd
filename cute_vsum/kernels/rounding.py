"""Rounds a total to its result type, once. Plain arithmetic, so the tests also run it on the host."""

from typing import Any

import cutlass
from cutlass import (
    Boolean,
    Constexpr,
    Float16,
    Float32,
    Float64,
    Int32,
    Int64,
    Uint16,
    Uint32,
    Uint64,
    cute,
    select_,
)

from cute_vsum.kernels.memory import UNSIGNED
from cute_vsum.plan import dtypes
from cute_vsum.plan.fixed_point import LIMB_BITS, LOWEST_EXPONENT

# The NaNs that torch makes on a CPU, so that even these bits agree between devices.
NAN_BITS = {"float64": 0x7FF8 << 48, "float32": 0x7FC00000, "float16": 0x7E00, "bfloat16": 0x7FC0}


def result_bits(result: str, total: Any) -> Any:
    """Return the bits of a float or Int64 total as a `result`."""
    unsigned = UNSIGNED[dtypes.TYPES[result].size]
    if dtypes.is_integer(result):
        return unsigned(total)
    if total.dtype is Int64:
        sign = Float64(select_(total < 0, Float64(-1), Float64(1)))
        value = sign * _to_float64(result, Uint64(select_(total < 0, -total, total)))
    else:
        value = Float64(total)

    if result == "float64":
        bits = value.bitcast(Uint64)
    elif result == "float32":
        bits = Float32(value).bitcast(Uint32)
    elif result == "float16":
        bits = Float16(_odd_float32_bits(value).bitcast(Float32)).bitcast(Uint16)
    else:
        odd = _odd_float32_bits(value)
        bits = Uint16((odd + 0x7FFF + ((odd >> 16) & 1)) >> 16)
    return unsigned(select_(value == value, bits, unsigned(NAN_BITS[result])))


def _odd_float32_bits(value: Float64) -> Uint32:
    """Round to odd: truncate, and set the last bit if any were lost. Rounding on from there is not double."""
    nearest = Float32(value)
    back = Float64(nearest)
    overshot = cute.math.absf(back) > cute.math.absf(value)
    return (nearest.bitcast(Uint32) - Uint32(overshot)) | Uint32(back != value)


def _to_float64(result: str, magnitude: Uint64) -> Float64:
    """Round to nearest if float64 is the result, else to odd."""
    if result == "float64":
        return Float64(magnitude)
    odd = ((magnitude >> 11) | Uint64((magnitude & 0x7FF) != 0)) << 11
    return Float64(Uint64(select_((magnitude >> 53) != 0, odd, magnitude)))


def split_limb(value: Int64) -> tuple[Int64, Int64]:
    """Return a digit in [-2**31, 2**31) and the carry into the next limb."""
    digit = Int64(Int32(value))
    return digit, (value - digit) >> LIMB_BITS


@cute.jit
def round_limbs(
    result: Constexpr[str], limbs: Constexpr[range], cells: cute.Pointer, stride: Constexpr[int]
) -> Float64:
    """Return a float64 that rounds to `result` as the exact value does.

    `cells` holds the limbs, which may still owe carries, and then the two infinity flags.
    """
    # With signed digits the highest nonzero one gives the sign, so one pass from the low end does.
    # `recent` is the last two digits and the highest nonzero one before them; `window` is the
    # highest nonzero digit so far, followed by `recent` as it then stood.
    recent = (Int32(0), Int32(0), Int32(0))
    window = (Int32(0), Int32(0), Int32(0), Int32(0))
    top, carry = Int32(0), Int64(0)
    for index in cutlass.range(len(limbs) + 2, unroll=1):
        if index < len(limbs):
            carry += cells[index * stride]
        digit, carry = split_limb(carry)
        if digit != 0:
            top, window = index, (Int32(digit), recent[0], recent[1], recent[2])
        recent = (Int32(digit), recent[0], Int32(select_(recent[1] != 0, recent[1], recent[2])))

    value = _window_value(result, window, LOWEST_EXPONENT + LIMB_BITS * (limbs.start + top - 1))
    return with_infinities(value, cells[len(limbs) * stride] != 0, cells[(len(limbs) + 1) * stride] != 0)


def with_infinities(value: Float64, positive: Boolean, negative: Boolean) -> Float64:
    infinity, zero = Float64(float("inf")), Float64(0)
    special = Float64(select_(positive, infinity, zero)) - Float64(select_(negative, infinity, zero))
    return Float64(select_(positive | negative, special, value))


def _window_value(result: str, window: tuple[Int32, ...], exponent: Int32) -> Float64:
    """Convert three digits and the sign of the rest. `exponent` is the weight of the middle digit."""
    sign = Int64(select_(window[0] < 0, Int64(-1), Int64(1)))
    high, middle, low, rest = (sign * Int64(digit) for digit in window)
    low -= Int64(rest < 0)
    upper = Uint64((high << LIMB_BITS) + middle + (low >> LIMB_BITS))
    # `upper` has 31 to 64 bits. Its float's exponent says how far it can move up, at worst one short.
    bits = Int32(Float32(upper).bitcast(Uint32) >> 23) - 126
    shift = cutlass.min(cutlass.max(64 - bits, 0), LIMB_BITS)
    lower = Uint64(Uint32(low)) << Uint64(shift)
    sticky = (Uint32(lower) != 0) | (rest != 0)
    mantissa = (upper << Uint64(shift)) | (lower >> LIMB_BITS) | Uint64(sticky)
    # Two steps keep each factor in range. A subnormal total is exact, so only overflow rounds here.
    exponent -= shift
    half = exponent >> 1
    return (
        Float64(sign) * _to_float64(result, mantissa) * _power_of_two(half) * _power_of_two(exponent - half)
    )


def _power_of_two(exponent: Int32) -> Float64:
    return (Int64(exponent + 1023) << 52).bitcast(Float64)

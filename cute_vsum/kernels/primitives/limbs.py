"""Reads the value of fixed-point limbs. Plain arithmetic, so the tests also run it on the CPU."""

from math import inf, nan

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, Uint64, cute

from cute_vsum.ir import Leading
from cute_vsum.kernels.primitives import arithmetic, rounding
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.plan.superaccumulator import LIMB_BITS, LOWEST_EXPONENT, QUOTIENT_BITS

MOST_UNROLLED_LIMBS = 12


def split(value: Int64) -> tuple[Int64, Int64]:
    """Return a digit in [-2**31, 2**31) and the carry into the next limb."""
    digit = Int64(Int32(value))
    return digit, (value - digit) >> LIMB_BITS


@cute.jit
def leading_bits(limbs: range, cells: cute.Pointer, stride: int) -> Leading:
    """`cells` holds the limbs, which may still owe carries, and then the two infinity flags."""
    # With signed digits the highest nonzero one gives the sign, so one pass from the low end does.
    # `recent` is the last two digits and the highest nonzero one before them; `window` is the
    # highest nonzero digit so far, followed by `recent` as it then stood.
    recent = (Int32(0), Int32(0), Int32(0))
    window = (Int32(0), Int32(0), Int32(0), Int32(0))
    top, carry = Int32(0), Int64(0)
    for index in cutlass.range(len(limbs), unroll=len(limbs) if len(limbs) <= MOST_UNROLLED_LIMBS else 4):
        digit, carry = split(carry + cells[index * stride])
        if digit != 0:
            top, window = index, (Int32(digit), recent[0], recent[1], recent[2])
        recent = (Int32(digit), recent[0], where(recent[1] != 0, recent[1], recent[2]))
    if carry != 0:
        top, window = Int32(len(limbs)), (Int32(carry), recent[0], recent[1], recent[2])

    special = infinities(cells[len(limbs) * stride] != 0, cells[(len(limbs) + 1) * stride] != 0)
    return _read_window(window, LOWEST_EXPONENT + LIMB_BITS * (limbs.start + top - 1), special)


def infinities(positive: Boolean, negative: Boolean) -> Float32:
    return where(positive, where(negative, Float32(nan), inf), where(negative, Float32(-inf), 0))


def value_of(total: Leading, result: str) -> Float64:
    """Return a float64 that rounds to `result` as the exact value does."""
    value = _scaled(Float64(total.sign) * rounding.to_float64(result, total.mantissa), total.exponent)
    return where(total.special == 0, value, total.special)


def quotient(total: Leading, divisor: Leading | Float64) -> Float64:
    """Divide finite values to within 0.7 ulp, however large the total. A count comes as a float64."""
    high, low, exponent = _two_floats(total)
    if isinstance(divisor, Leading):
        divisor_high, divisor_low, divisor_exponent = _two_floats(divisor)
    else:
        divisor_high, divisor_low, divisor_exponent = divisor, Float64(0), Int32(0)
    first = high / divisor_high
    remainder = (cute.math.fma(-first, divisor_high, high) + low) - arithmetic.multiply(first, divisor_low)
    return _scaled(first + remainder / divisor_high, exponent - divisor_exponent)


def _two_floats(total: Leading) -> tuple[Float64, Float64, Int32]:
    """Cut the mantissa to a fixed length, which the CPU path can match, and give it as two floats."""
    dropped = (63 - QUOTIENT_BITS) + (total.mantissa >> 63)
    kept = total.mantissa >> dropped
    mantissa = Int64(kept | Uint64((kept << dropped) != total.mantissa))
    high, sign = Float64(mantissa), Float64(total.sign)
    return sign * high, sign * Float64(mantissa - Int64(high)), total.exponent + Int32(dropped)


def _read_window(window: tuple[Int32, ...], exponent: Int32, special: Float32) -> Leading:
    """Convert three digits and the sign of the rest. `exponent` is the weight of the middle digit."""
    sign = where(window[0] < 0, Int64(-1), 1)
    high, middle, low, rest = (sign * Int64(digit) for digit in window)
    low -= Int64(rest < 0)
    upper = Uint64((high << LIMB_BITS) + middle + (low >> LIMB_BITS))
    # `upper` has 31 to 64 bits. Its high half's exponent says how far it can move up, at worst one short.
    # The bit from below keeps the compiler from converting all 64, which is slow.
    bits = Int32(Float32(Uint32(upper >> 32) | (Uint32(upper) >> 31)).bitcast(Uint32) >> 23) - (126 - 32)
    shift = cutlass.min(cutlass.max(64 - bits, 0), LIMB_BITS)
    lower = Uint64(Uint32(low)) << Uint64(shift)
    sticky = (Uint32(lower) != 0) | (rest != 0)
    mantissa = (upper << Uint64(shift)) | (lower >> LIMB_BITS) | Uint64(sticky)
    return Leading(where(window[0] < 0, Float32(-1), 1), mantissa, exponent - shift, special)


def _scaled(value: Float64, exponent: Int32) -> Float64:
    """Two steps keep each factor in range. Only the second can round."""
    half = exponent >> 1
    return arithmetic.multiply(value * _power_of_two(half), _power_of_two(exponent - half))


def _power_of_two(exponent: Int32) -> Float64:
    return (Int64(exponent + 1023) << 52).bitcast(Float64)

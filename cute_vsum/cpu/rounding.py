"""Rounds totals to a result type once, to the bits that the kernels give."""

import numpy as np

from cute_vsum.cpu.arrays import Array
from cute_vsum.ir import Leading, dtypes
from cute_vsum.ir.enclosures import two_sum
from cute_vsum.plan.superaccumulator import QUOTIENT_BITS


def result_bits(totals: Array, result: str) -> Array:
    """Convert float or int64 totals to what `arrays.view_of` shows for a real `result`."""
    if dtypes.is_integer(result):
        return totals.astype(result)
    if totals.dtype == np.int64:
        totals = np.sign(totals) * _to_float64(np.abs(totals), result)
    totals = np.where(np.isnan(totals), np.nan, totals)
    if dtypes.TYPES[result].size > 2:
        return totals.astype(result)
    nearest = totals.astype(np.float32)
    odd = _to_odd(nearest, np.abs(nearest) > np.abs(totals), np.abs(nearest - totals) > 0)
    if result == "float16":
        return odd.astype(np.float16)
    bits = odd.view(np.uint32)
    rounded: Array = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    return rounded


def sum_of_two(left: Array, right: Array, result: str) -> Array:
    """Return a float64 that rounds to `result` as the exact sum does."""
    if result == "float64" or not right.any():
        return np.asarray(left + right)
    total, lost = two_sum(np.add, left, right)
    return _to_odd(total, (lost != 0) & ((lost < 0) != (total < 0)), lost != 0)


def value_of(totals: Leading, result: str) -> Array:
    """Return float64 values that round to `result` as the exact values do."""
    values = _scaled(totals.sign * _to_float64(totals.mantissa, result), totals.exponent)
    return np.where(totals.special == 0, values, totals.special)


def quotient(totals: Leading, divisors: Leading | Array) -> Array:
    """Divide finite values as `kernels.primitives.limbs.quotient` does."""
    high, low, exponent = _two_floats(totals)
    if isinstance(divisors, Leading):
        divisor_high, divisor_low, divisor_exponent = _two_floats(divisors)
    else:
        divisor_high, divisor_low, divisor_exponent = divisors, np.array(0.0), np.array(0)
    first = high / divisor_high
    product = first * divisor_high
    remainder = ((high - product) - rounding_error(first, divisor_high, product) + low) - first * divisor_low
    return _scaled(first + remainder / divisor_high, exponent - divisor_exponent)


def rounding_error(left: Array, right: Array, product: Array) -> Array:
    """Return `left * right - product`, exactly and with no fused multiply-add (Dekker)."""
    (left_high, left_low), (right_high, right_low) = _split(left), _split(right)
    error = (left_high * right_high - product) + left_high * right_low + left_low * right_high
    return np.asarray(error + left_low * right_low)


def _split(values: Array) -> tuple[Array, Array]:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def _two_floats(totals: Leading) -> tuple[Array, Array, Array]:
    dropped = np.frexp(totals.mantissa >> QUOTIENT_BITS)[1].astype(np.int64)
    kept = totals.mantissa >> dropped
    mantissa = kept | ((kept << dropped) != totals.mantissa)
    high = mantissa.astype(np.float64)
    low = totals.sign * (mantissa - high.astype(np.int64))
    return totals.sign * high, low.astype(np.float64), totals.exponent + dropped


def _to_odd(nearest: Array, overshot: Array, inexact: Array) -> Array:
    """Truncate, and set the last bit if any were lost. Rounding on from there is not double."""
    odd: Array = ((nearest.view(f"int{8 * nearest.itemsize}") - overshot) | inexact).view(nearest.dtype)
    return odd


def _to_float64(magnitudes: Array, result: str) -> Array:
    """Round to nearest if float64 is the result, else to odd."""
    if result != "float64":
        odd = ((magnitudes >> 11) | ((magnitudes & 0x7FF) != 0)) << 11
        magnitudes = np.where(magnitudes >= 2**53, odd, magnitudes)
    return magnitudes.astype(np.float64)


def _scaled(values: Array, exponents: Array) -> Array:
    scaled: Array = np.ldexp(values, exponents.astype(np.int32))
    return scaled

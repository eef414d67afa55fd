"""Rounds totals to a result type once, to the bits that `kernels.rounding` gives."""

import torch

from cute_vsum.cpu import limbs
from cute_vsum.plan.fixed_point import (
    LIMB_BITS,
    LIMBS,
    LOWEST_EXPONENT,
    NEGATIVE_INFINITY,
    OVERFLOW,
    POSITIVE_INFINITY,
)


def round_once(totals: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert float or int64 totals."""
    if not dtype.is_floating_point:
        return totals.to(dtype)
    if not totals.is_floating_point():
        totals = totals.sign() * _to_float64(totals.abs(), dtype)
    if dtype.itemsize == 2:  # torch would round to float32 first
        nearest = totals.float()
        overshot, inexact = nearest.abs() > totals.abs(), nearest != totals
        totals = (
            ((nearest.view(torch.int32) - overshot.int()) | inexact)
            .view(torch.float32)
            .where(~totals.isnan(), totals)
        )
    return totals.to(dtype).masked_fill_(totals.isnan(), torch.nan)


def round_limbs(states: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round each row's exact total."""
    # Three spare digits below, so that the top one always has a window under it.
    digits = torch.nn.functional.pad(states[:, :LIMBS], (3, 1))
    while (carries := limbs.split(digits)[1]).any():
        digits -= carries << LIMB_BITS
        digits[:, 1:] += carries[:, :-1]

    # With signed digits the highest nonzero one gives the sign.
    places = torch.arange(digits.shape[1], device="cpu") * (digits != 0)
    top = places.amax(1, keepdim=True).clamp_(min=3)
    below = places.where(places < top - 2, 0).amax(1, keepdim=True)
    window = digits.gather(1, torch.cat([top, top - 1, top - 2, below], 1))
    sign = window[:, 0].sign()
    high, middle, low, rest = (window * sign[:, None]).unbind(1)
    low = low - (rest < 0).long()

    # Line the three digits up as a mantissa of 59 to 62 bits, with a sticky last bit.
    middle, low = middle + (low >> LIMB_BITS), low & limbs.LIMB_MASK
    high, middle = high + (middle >> LIMB_BITS), middle & limbs.LIMB_MASK
    dropped = torch.frexp(high.double()).exponent.long() + 2  # 2 to 34 of the low bits
    tail = (middle << (LIMB_BITS - 2)) | (low >> 2)
    mantissa = (high << (2 * LIMB_BITS - dropped)) | (tail >> (dropped - 2))
    mantissa |= ((tail & ((1 << (dropped - 2)) - 1)) != 0) | ((low & 3) != 0) | (rest != 0)
    exponent = LOWEST_EXPONENT + LIMB_BITS * (top[:, 0] - 5) + dropped
    # Two steps keep each factor in range. A subnormal total is exact, so only overflow rounds here.
    half = exponent >> 1
    totals = sign * _to_float64(mantissa, dtype) * _power_of_two(half) * _power_of_two(exponent - half)

    positive, negative = states[:, POSITIVE_INFINITY] != 0, states[:, NEGATIVE_INFINITY] != 0
    totals.masked_fill_(positive, torch.inf).masked_fill_(negative, -torch.inf)
    return round_once(
        totals.masked_fill_((positive & negative) | (states[:, OVERFLOW] != 0), torch.nan), dtype
    )


def _to_float64(magnitudes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to nearest if float64 is the result, else to odd."""
    if dtype == torch.float64:
        return magnitudes.double()
    odd = ((magnitudes >> 11) | ((magnitudes & 0x7FF) != 0)) << 11
    return odd.where(magnitudes >= 2**53, magnitudes).double()


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return ((exponents + 1023) << 52).view(torch.float64)

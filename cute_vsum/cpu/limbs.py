"""Exact sums in torch operations, on states in the format of `plan.fixed_point`: one state to a row."""

import torch

from cute_vsum.plan.fixed_point import (
    LIMB_BITS,
    LIMBS,
    LOWEST_EXPONENT,
    NEGATIVE_INFINITY,
    POSITIVE_INFINITY,
    STATE_WORDS,
)

LIMB_MASK = 2**LIMB_BITS - 1


def zero(rows: int) -> torch.Tensor:
    return torch.zeros(rows, STATE_WORDS, dtype=torch.int64, device="cpu")


def add(states: torch.Tensor, rows: torch.Tensor, transform: str | None) -> None:
    """Add each row's values, fewer than 2**29, to its state."""
    for terms in _exact_terms(rows, transform):
        if not (finite := terms.isfinite()).all():
            states[:, POSITIVE_INFINITY] |= ~(terms < torch.inf).all(1)
            states[:, NEGATIVE_INFINITY] |= ~(terms > -torch.inf).all(1)
            terms = terms.where(finite, 0.0)
        _deposit(states, terms)
    carry(states)


def split(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return digits in [-2**31, 2**31) and the carries into the next limbs."""
    digits = values.int().long()
    return digits, (values - digits) >> LIMB_BITS


def carry(states: torch.Tensor) -> None:
    """Pass each limb's carry one step up, which keeps all but the top below 2**33. Works on any device."""
    digits, carries = split(states[..., : LIMBS - 1])
    states[..., : LIMBS - 1] = digits
    states[..., 1:LIMBS] += carries


def _exact_terms(rows: torch.Tensor, transform: str | None) -> list[torch.Tensor]:
    """Return float64 tensors that add up to the transformed values."""
    if rows.is_floating_point():
        values = rows.double().resolve_neg()
        return [values * values if transform == "square" else values.abs() if transform else values]
    wide = rows.long() ** 2 if transform == "square" else rows.long()
    sign = wide.sign() if transform == "abs" else 1
    return [(sign * (wide >> LIMB_BITS)).double() * 2.0**LIMB_BITS, (sign * (wide & LIMB_MASK)).double()]


def _deposit(states: torch.Tensor, values: torch.Tensor) -> None:
    bits = values.contiguous().view(torch.int64)
    exponent = (bits >> 52) & 0x7FF
    mantissa = ((bits & (2**52 - 1)) | (exponent.clamp(max=1) << 52)) * ((bits >> 63) | 1)
    position = exponent.clamp_(min=1) - 1075 - LOWEST_EXPONENT
    limb, shift = position >> 5, position & (LIMB_BITS - 1)
    upper = mantissa >> (LIMB_BITS - shift)
    for step, piece in enumerate(((mantissa << shift) & LIMB_MASK, upper & LIMB_MASK, upper >> LIMB_BITS)):
        states[:, step:].scatter_add_(1, limb, piece)

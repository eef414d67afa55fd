"""States in the format of `plan.superaccumulator`, one to a row, and their leading bits."""

from collections.abc import Sequence

import numpy as np

from cute_vsum.cpu.arrays import Array, view_of
from cute_vsum.ir import Leading
from cute_vsum.plan.layout import contiguous_strides
from cute_vsum.plan.superaccumulator import LIMB_BITS, LIMB_COUNT, LOWEST_EXPONENT, STATE_WORDS, carries_of

LIMB_MASK = 2**LIMB_BITS - 1
MOST_STATES = 1024  # at once, as a state is far larger than a short row


def zero(rows: int) -> Array:
    return np.zeros((rows, STATE_WORDS), np.int64)


def states_at(address: int, shape: Sequence[int], strides: Sequence[int] = ()) -> Array:
    shape = *shape, STATE_WORDS
    return view_of(address, "int64", shape, (*strides, 1) if strides else contiguous_strides(shape))


def deposit(states: Array, values: Array) -> None:
    """Add each row's finite float64 values, fewer than 2**29, to its state."""
    bits = np.ascontiguousarray(values).view(np.int64)
    exponent = (bits >> 52) & 0x7FF
    mantissa = ((bits & (2**52 - 1)) | (np.minimum(exponent, 1) << 52)) * ((bits >> 63) | 1)
    position = np.maximum(exponent, 1) - 1075 - LOWEST_EXPONENT
    shift = position & (LIMB_BITS - 1)
    word = ((position // LIMB_BITS) + np.arange(len(states))[:, None] * STATE_WORDS).ravel()
    upper = mantissa >> (LIMB_BITS - shift)
    for step, piece in enumerate(((mantissa << shift) & LIMB_MASK, upper & LIMB_MASK, upper >> LIMB_BITS)):
        np.add.at(states.reshape(-1)[step:], word, piece.ravel())


def raise_flags(states: Array, values: Array) -> None:
    positive, negative, _ = states[:, LIMB_COUNT:].T
    positive |= ~(values < np.inf).all(1)
    negative |= ~(values > -np.inf).all(1)


def negated(states: Array) -> Array:
    positive, negative, overflowed = states[:, LIMB_COUNT:].T
    return np.column_stack([-states[:, :LIMB_COUNT], negative, positive, overflowed])


def leading_bits(states: Array) -> Leading:
    # Only the limbs in use, with three spare digits below, so that the top one always has a window under it.
    used = np.flatnonzero(states[:, :LIMB_COUNT].any(0))
    first, last = (used[0], used[-1]) if len(used) else (0, 0)
    digits = np.pad(states[:, first : last + 1], ((0, 0), (3, 2)))
    while (carries := carries_of(digits)).any():
        digits -= carries << LIMB_BITS
        digits[:, 1:] += carries[:, :-1]

    # With signed digits the highest nonzero one gives the sign.
    places = np.arange(digits.shape[1]) * (digits != 0)
    top = np.maximum(places.max(1, keepdims=True), 3)
    below = np.where(places < top - 2, places, 0).max(1, keepdims=True)
    window = np.take_along_axis(digits, np.concatenate([top, top - 1, top - 2, below], 1), 1).T
    sign = np.where(window[0] < 0, -1, 1)
    high, middle, low, rest = window * sign
    low = low - (rest < 0)

    middle, low = middle + (low >> LIMB_BITS), low & LIMB_MASK
    high, middle = high + (middle >> LIMB_BITS), middle & LIMB_MASK
    dropped = np.frexp(high)[1].astype(np.int64) + 2  # 2 to 34 of the low bits
    tail = (middle << (LIMB_BITS - 2)) | (low >> 2)
    mantissa = (high << (2 * LIMB_BITS - dropped)) | (tail >> (dropped - 2))
    mantissa |= ((tail & ((1 << (dropped - 2)) - 1)) != 0) | ((low & 3) != 0) | (rest != 0)
    exponent = LOWEST_EXPONENT + LIMB_BITS * (first + top[:, 0] - 5) + dropped

    positive, negative, overflowed = np.where(states[:, LIMB_COUNT:].T != 0, np.inf, 0.0)
    return Leading(sign, mantissa, exponent, (positive + overflowed) - (negative + overflowed))

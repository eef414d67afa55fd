"""Exact sums of rows. Float arithmetic takes ordinary data down to a few values, and limbs take the rest."""

import numpy as np

from cute_vsum.cpu import limbs, rounding, terms
from cute_vsum.cpu.arrays import Array
from cute_vsum.ir import Product
from cute_vsum.plan.superaccumulator import carry

HUGE = 2.0**960  # from here on, the constant that splits a row could overflow


def add(states: Array, product: Product) -> None:
    """Add each row's products to its state."""
    pieces = _side_by_side(terms.exact_pieces(product))
    if not (finite := np.isfinite(pieces)).all():
        limbs.raise_flags(states, terms.multiplied(product, "float64"))
        pieces = np.where(finite, pieces, 0)
    levels, rest = _distill(pieces, 3)
    limbs.deposit(states, np.stack(levels, 1))
    if rest.any():
        limbs.deposit(states, rest)
    carry(states)


def totals_of(product: Product, result: str) -> Array:
    """Return float64 values that round to `result` as the rows' exact sums do."""
    (high, low), rest = _distill(_side_by_side(terms.exact_pieces(product)), 2)
    totals = rounding.sum_of_two(high, low, result)
    hard = np.flatnonzero(rest.any(1) | np.isnan(totals))
    for first in range(0, len(hard), limbs.MOST_STATES):
        rows = hard[first : first + limbs.MOST_STATES]
        states = limbs.zero(len(rows))
        add(states, tuple(factor._replace(value=factor.value[rows]) for factor in product))
        totals[rows] = rounding.value_of(limbs.leading_bits(states), result)
    return totals


def _side_by_side(pieces: list[Array]) -> Array:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, 1)


def _distill(rows: Array, count: int) -> tuple[list[Array], Array]:
    """Return `count` values for each row, and what is left of it. Together they have the row's exact sum.

    Adding and subtracting a large power of two keeps the values' high bits, on one grid and with room to
    add them all (Rump, Ogita and Oishi's extraction).
    """
    room = (rows.shape[1] + 1).bit_length() + 1
    levels = []
    for _ in range(count):
        largest = np.maximum(rows.max(1), -rows.min(1))
        if not largest.any():
            break
        splitter = ((largest.view(np.int64) & (0x7FF << 52)) + (room << 52)).view(np.float64)[:, None]
        high = rows + splitter
        high -= splitter
        if not (usable := largest < HUGE).all():
            high[~usable] = 0
        levels.append(high.sum(1))
        rows = np.subtract(rows, high, out=high)
    return levels + [np.zeros(len(rows))] * (count - len(levels)), rows

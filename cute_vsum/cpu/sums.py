"""Adds up chunks of products, whatever mapping they come from, and stores the results."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from cute_vsum.cpu import epilogue, exact, limbs, rounding, terms
from cute_vsum.cpu.arrays import Array
from cute_vsum.cpu.epilogue import Outcome
from cute_vsum.cpu.terms import Product
from cute_vsum.ir import dtypes
from cute_vsum.ir.problem import FIXED_POINT, Problem

BOX_ELEMENTS = 2**16
BOX_COLUMNS = 128  # where outputs lie side by side in memory, a box takes at least this many

Chunks = Iterator[list[Product]]


class Summation(NamedTuple):
    """Each output is a row. Its `count` terms come in chunks of at most `length`."""

    problem: Problem
    accumulator: str
    empty: float

    def most_rows(self, count: int, length: int) -> int:
        return min(
            BOX_ELEMENTS // length, limbs.MOST_STATES if self._needs_states(count, length) else BOX_ELEMENTS
        )

    def sum(self, chunks: Chunks, rows: int, count: int, length: int) -> Outcome:
        problem = self.problem
        if self._needs_states(count, length):
            return epilogue.of_states(problem, self.states_of(chunks, rows), count, self.empty)
        if self.accumulator in FIXED_POINT:
            totals = [exact.totals_of(channel, problem.intermediate) for channel in next(chunks)]
        else:
            totals = [np.zeros(rows, self.accumulator) for _ in range(problem.channels)]
            for chunk in chunks:
                for total, channel in zip(totals, chunk, strict=True):
                    total += _pairwise_sum(terms.multiplied(channel, self.accumulator))
        return epilogue.of_totals(problem, totals, count, self.empty)

    def states_of(self, chunks: Chunks, rows: int) -> list[Array]:
        states = [limbs.zero(rows) for _ in range(self.problem.channels)]
        for chunk in chunks:
            for state, channel in zip(states, chunk, strict=True):
                exact.add(state, channel)
        return states

    def _needs_states(self, count: int, length: int) -> bool:
        return self.accumulator in FIXED_POINT and (length != count or self.problem.divides_exactly)


@contextmanager
def ieee_arithmetic() -> Iterator[None]:
    """Keep subnormals even after `torch.set_flush_denormal(True)`, and let infinities pass in silence."""
    was_flushing = sys.float_info.min / 2 == 0 and torch.set_flush_denormal(False)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        if was_flushing:
            torch.set_flush_denormal(True)


def store(target: Array, values: Sequence[Array | None], name: str) -> None:
    parts = [target.real, target.imag] if dtypes.is_complex(name) else [target]
    for part, value in zip(parts, [*values, None], strict=False):
        part[...] = (
            0 if value is None else rounding.result_bits(value, dtypes.TYPES[name].scalar).reshape(part.shape)
        )


def _pairwise_sum(rows: Array) -> Array:
    """Sum each row in an order that depends on neither the batch nor numpy's version."""
    while (length := rows.shape[1]) > 1:
        half = length // 2
        folded = rows[:, :half] + rows[:, half : 2 * half]
        if length % 2:
            folded[:, -1] += rows[:, -1]
        rows = folded
    return rows[:, 0]

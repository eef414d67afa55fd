"""Walks the operands in boxes of bounded size, so that no temporary grows with the input."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from cute_vsum.cpu import exact, limbs, rounding, sink, terms
from cute_vsum.cpu.arrays import Array, view_of
from cute_vsum.cpu.sink import Outcome
from cute_vsum.cpu.terms import Product
from cute_vsum.plan import dtypes, layout
from cute_vsum.plan.fixed_point import STATE_WORDS, carry
from cute_vsum.plan.layout import Axis
from cute_vsum.plan.problem import FIXED_POINT, Problem

BOX_ELEMENTS = 2**16
BOX_COLUMNS = 128  # where outputs lie side by side in memory, a box takes at least this many


class HostLauncher(NamedTuple):
    problem: Problem
    accumulator: str
    empty: float

    def prepare(
        self,
        kept: list[Axis],
        summed: list[Axis],
        outputs: int,
        count: int,
        addresses: Sequence[int],
        is_total: bool,
    ) -> tuple["HostLaunch", tuple[()]]:
        return HostLaunch(*self, kept[::-1], summed[::-1], count), ()

    def prepare_rows(
        self, outputs: int, count: int, addresses: Sequence[int], is_total: bool
    ) -> tuple["HostLaunch", tuple[()]]:
        return self.prepare(*layout.rows(outputs, count, len(addresses)), outputs, count, addresses, is_total)


class HostLaunch(NamedTuple):
    problem: Problem
    accumulator: str
    empty: float
    kept: list[Axis]  # slowest first, as numpy has them
    summed: list[Axis]
    terms_each: int

    def run(self, arguments: tuple[int, ...]) -> None:
        """Take the addresses that `plan.spec.Step` lists."""
        problem, axes = self.problem, self.kept + self.summed
        out, *addresses = arguments
        divisors = addresses.pop(0) if problem.has_divisors else 0
        operands = [
            view_of(address, name, [axis[0] for axis in axes], [axis[operand] for axis in axes])
            for operand, (address, name) in enumerate(zip(addresses, problem.term.operands, strict=True), 1)
        ]
        shape, strides = [axis[0] for axis in self.kept], [axis[-1] for axis in self.kept]
        # How an output's terms are cut depends on their number alone, which makes rows batch-invariant.
        length = min(self.terms_each, BOX_ELEMENTS // self._side_by_side()) or 1
        most_rows = min(
            BOX_ELEMENTS // length, limbs.MOST_STATES if self._needs_states(length) else BOX_ELEMENTS
        )
        with _ieee_arithmetic():
            if problem.sink == "state":
                return self._add_to_state(self._chunks(operands, (), 1, length), out)
            for box in _boxes(shape, most_rows):
                results = _part(view_of(out, problem.result, shape, strides), box)
                outcome = self._sum(self._chunks(operands, box, results.size, length), results.size, length)
                _store(results, outcome.values, problem.result)
                if divisors:
                    kept = _part(view_of(divisors, problem.divisor, shape, strides), box)
                    _store(kept, [outcome.divisors], problem.divisor)

    def _side_by_side(self) -> int:
        is_columns = self.kept and self.summed and 0 < self.kept[-1][1] < self.summed[-1][1]
        return min(self.kept[-1][0], BOX_COLUMNS) if is_columns else 1

    def _needs_states(self, length: int) -> bool:
        return self.accumulator in FIXED_POINT and (length != self.terms_each or self.problem.divides_exactly)

    def _chunks(
        self, operands: list[Array], outputs: tuple[slice, ...], rows: int, length: int
    ) -> Iterator[list[Product]]:
        for box in _boxes([axis[0] for axis in self.summed], length):
            parts = [_part(array, outputs + box).reshape(rows, -1) for array in operands]
            yield terms.products(self.problem, parts)

    def _sum(self, chunks: Iterator[list[Product]], rows: int, length: int) -> Outcome:
        problem = self.problem
        if self._needs_states(length):
            return sink.of_states(problem, self._states_of(chunks, rows), self.terms_each, self.empty)
        if self.accumulator in FIXED_POINT:
            totals = [exact.totals_of(channel, problem.intermediate) for channel in next(chunks)]
        else:
            totals = [np.zeros(rows, self.accumulator) for _ in range(problem.channels)]
            for chunk in chunks:
                for total, channel in zip(totals, chunk, strict=True):
                    total += _pairwise_sum(terms.multiplied(channel, self.accumulator))
        return sink.of_totals(problem, totals, self.terms_each, self.empty)

    def _states_of(self, chunks: Iterator[list[Product]], rows: int) -> list[Array]:
        states = [limbs.zero(rows) for _ in range(self.problem.channels)]
        for chunk in chunks:
            for state, channel in zip(states, chunk, strict=True):
                exact.add(state, channel)
        return states

    def _add_to_state(self, chunks: Iterator[list[Product]], address: int) -> None:
        (total,) = self._states_of(chunks, 1)
        state = _state_at(address)
        state += limbs.negated(total) if self.problem.negate[0] else total
        carry(state)


def round_state(state: torch.Tensor, result: str, out: torch.Tensor) -> None:
    with _ieee_arithmetic():
        total = rounding.value_of(limbs.leading_bits(_state_at(state.data_ptr())), result)
        _store(view_of(out.data_ptr(), result, (), ()), [total], result)


def divide_states(problem: Problem, states: Array, count: int, empty: float) -> list[float]:
    """Return each part of a float64 mean, from the state of each channel."""
    with _ieee_arithmetic():
        return [part.item() for part in sink.of_states(problem, list(states[:, None]), count, empty).values]


def _state_at(address: int) -> Array:
    return view_of(address, "int64", (1, STATE_WORDS), (STATE_WORDS, 1))


@contextmanager
def _ieee_arithmetic() -> Iterator[None]:
    """Keep subnormals even after `torch.set_flush_denormal(True)`, and let infinities pass in silence."""
    was_flushing = sys.float_info.min / 2 == 0 and torch.set_flush_denormal(False)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        if was_flushing:
            torch.set_flush_denormal(True)


def _boxes(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Cover a shape with boxes of at most `limit` elements."""
    if 0 in shape:
        return iter(())
    cuts: list[list[slice]] = []
    for extent in reversed(shape):
        step = min(extent, limit)
        limit //= step
        cuts.insert(0, [slice(start, start + step) for start in range(0, extent, step)])
    return product(*cuts)


def _pairwise_sum(rows: Array) -> Array:
    """Sum each row in an order that depends on neither the batch nor numpy's version."""
    while (length := rows.shape[1]) > 1:
        half = length // 2
        folded = rows[:, :half] + rows[:, half : 2 * half]
        if length % 2:
            folded[:, -1] += rows[:, -1]
        rows = folded
    return rows[:, 0]


def _part(array: Array, box: tuple[slice, ...]) -> Array:
    index: Any = (*box, ...)  # the ellipsis keeps a 0-d array a view
    part: Array = array[index]
    return part


def _store(target: Array, values: Sequence[Array | None], name: str) -> None:
    parts = [target.real, target.imag] if dtypes.is_complex(name) else [target]
    for part, value in zip(parts, [*values, None], strict=False):
        part[...] = (
            0 if value is None else rounding.result_bits(value, dtypes.TYPES[name].scalar).reshape(part.shape)
        )

"""Adds up chunks of products, whatever mapping they come from, and stores the results."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from cute_vsum.cpu import exact, functions, limbs, rounding, terms
from cute_vsum.cpu.arrays import Array, view_of
from cute_vsum.ir import Outcome, Problem, Product, dtypes
from cute_vsum.ir.summaries import Summary, Words
from cute_vsum.plan.accumulators import Accumulator
from cute_vsum.plan.arguments import Data, bind_data

BOX_ELEMENTS = 2**16
BOX_COLUMNS = 128  # where outputs lie side by side in memory, a box takes at least this many

Chunks = Iterator[list[Product]]


class Summation(NamedTuple):
    """Each output is a row. Its `count` terms come in chunks of at most `length`."""

    problem: Problem
    accumulator: Accumulator

    def most_rows(self, count: int, length: int) -> int:
        rows = BOX_ELEMENTS // length
        return min(rows, limbs.MOST_STATES) if self._needs_states(count, length) else rows

    def sum(self, chunks: Chunks, rows: int, count: int, length: int, numbers: Sequence[float]) -> Outcome:
        problem, word = self.problem, self.accumulator.word
        if problem.epilogue.summary is not None:
            totals: list[Any] = [_summarized(problem.epilogue.summary, problem.value_type, chunks, rows)]
        elif self._needs_states(count, length):
            totals = list(map(limbs.leading_bits, self.states_of(chunks, rows)))
        elif self.accumulator.has_cells:
            totals = [exact.totals_of(channel, problem.intermediate) for channel in next(chunks)]
        else:
            totals = [np.zeros(rows, word) for _ in range(problem.channels)]
            for chunk in chunks:
                for total, channel in zip(totals, chunk, strict=True):
                    total += _pairwise_sum(terms.multiplied(channel, word))
        return problem.outcome(functions, totals, np.full(rows, float(count)), numbers)

    def states_of(self, chunks: Chunks, rows: int) -> list[Array]:
        states = [limbs.zero(rows) for _ in range(self.problem.channels)]
        for chunk in chunks:
            for state, channel in zip(states, chunk, strict=True):
                exact.add(state, channel)
        return states

    def _needs_states(self, count: int, length: int) -> bool:
        is_kept = self.problem.divides_exactly or not self.problem.epilogue.rounds
        return self.accumulator.has_cells and (length != count or is_kept)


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


def to_store(problem: Problem, data: Data, outcome: Outcome) -> list[tuple[int, str, list[Array]]]:
    """Return the address, the type and the parts of the result, and of each auxiliary that is asked for."""
    own = problem.parts // problem.term.results
    parts = [outcome.values[:own], *([value] for value in outcome.values[own:] + outcome.auxiliaries)]
    found = zip((data.out, *data.auxiliaries), (problem.result, *problem.auxiliaries), parts, strict=True)
    return [written for written in found if written[0]]


def store(target: Array, values: Sequence[Array | None], name: str) -> None:
    parts = [target.real, target.imag] if dtypes.is_complex(name) else [target]
    scalar = dtypes.TYPES[name].scalar
    for part, value in zip(parts, [*values, None], strict=False):
        part[...] = 0 if value is None else rounding.result_bits(value, scalar).reshape(part.shape)


def _pairwise_sum(rows: Array) -> Array:
    """Sum each row in an order that depends on neither the batch nor numpy's version."""
    while (length := rows.shape[1]) > 1:
        half = length // 2
        folded = rows[:, :half] + rows[:, half : 2 * half]
        if length % 2:
            folded[:, -1] += rows[:, -1]
        rows = folded
    return rows[:, 0]


def _summarized(summary: Summary, real: str, chunks: Chunks, rows: int) -> Words:
    """Summarize each term by itself, and merge those in pairs."""
    running = (np.zeros(rows),) * summary.words
    for ((value, counts),) in chunks:
        shape = rows, 1 << (value.value.shape[1] - 1).bit_length()
        padding = (0, 0), (0, shape[1] - value.value.shape[1])
        term = np.pad(value.value, padding), np.pad(np.broadcast_to(counts.value, value.value.shape), padding)
        words = summary.add(functions, (np.zeros(shape),) * summary.words, [term], real)
        while words[0].shape[1] > 1:
            left, right = zip(*(np.hsplit(word, 2) for word in words), strict=True)
            words = summary.merge(functions, left, right, real)
        running = summary.merge(functions, running, tuple(word[:, 0] for word in words), real)
    return running


def round_states(problem: Problem, arguments: Sequence[Any], outputs: int) -> None:
    """As `launcher.round_states`."""
    data = bind_data(problem, iter(arguments))
    states = limbs.states_at(data.operands[0], (problem.channels, outputs))
    with ieee_arithmetic():
        outcome = problem.outcome(functions, list(map(limbs.leading_bits, states)), None, data.numbers)
        for address, name, parts in to_store(problem, data, outcome):
            store(view_of(address, name, (outputs,), (1,)), parts, name)

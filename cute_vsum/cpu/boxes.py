"""Walks the operands in boxes of bounded size, so that no temporary grows with the input."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from cute_vsum.cpu import gathers, limbs, terms
from cute_vsum.cpu.arrays import Array, view_of
from cute_vsum.cpu.sums import BOX_COLUMNS, BOX_ELEMENTS, Chunks, Summation, ieee_arithmetic, store, to_store
from cute_vsum.plan import layout
from cute_vsum.plan.arguments import Data, bind_data
from cute_vsum.plan.layout import Axis, Job
from cute_vsum.plan.superaccumulator import carry


class CpuLauncher:
    """As `launcher.Launcher`, where each job is a class of its own."""

    def __init__(self, summation: Summation) -> None:
        self._summation = summation

    def classify(self, job: Job, addresses: Sequence[int]) -> tuple[Job, tuple[()]]:
        return job, ()

    def classify_rows(self, outputs: int, count: int, addresses: Sequence[int], is_total: bool) -> Any:
        return layout.rows(outputs, count, len(self._summation.problem.operands), is_total), ()

    def __getitem__(self, job: Job) -> "CpuLaunch":
        return CpuLaunch(self._summation, job.kept[::-1], job.summed[::-1], job.terms)


class CpuLaunch(NamedTuple):
    summation: Summation
    kept: list[Axis]  # slowest first, as numpy has them
    summed: list[Axis]
    terms_each: int

    def run(self, arguments: Sequence[float]) -> None:
        data = bind_data(problem := self.summation.problem, iter(arguments))
        operands = gathers.operands_of(problem, data, self.kept + self.summed)
        shape, strides = [axis[0] for axis in self.kept], [axis[-1] for axis in self.kept]
        # How an output's terms are cut depends on their number alone, which makes rows batch-invariant.
        length = min(self.terms_each, BOX_ELEMENTS // self._side_by_side()) or 1
        most_rows = self.summation.most_rows(self.terms_each, length)
        with ieee_arithmetic():
            for box in layout.boxes(shape, most_rows):
                rows = prod(piece.stop - piece.start for piece in box)
                chunks = self._chunks(operands, data, box, rows, length)
                if not problem.epilogue.rounds:
                    self._add_to_states(chunks, rows, _part(limbs.states_at(data.out, shape, strides), box))
                    continue
                outcome = self.summation.sum(chunks, rows, self.terms_each, length, data.numbers)
                for address, name, parts in to_store(problem, data, outcome):
                    store(_part(view_of(address, name, shape, strides), box), parts, name)

    def _side_by_side(self) -> int:
        is_columns = self.kept and self.summed and 0 < self.kept[-1][1] < self.summed[-1][1]
        return min(self.kept[-1][0], BOX_COLUMNS) if is_columns else 1

    def _chunks(
        self, operands: list[Array], data: Data, outputs: tuple[slice, ...], rows: int, length: int
    ) -> Chunks:
        for box in layout.boxes([axis[0] for axis in self.summed], length):
            parts = [_part(array, outputs + box).reshape(rows, -1) for array in operands]
            present = gathers.followed(self.summation.problem, data, parts, True)
            yield terms.products(self.summation.problem, parts, data.term_numbers, present)

    def _add_to_states(self, chunks: Chunks, rows: int, states: Array) -> None:
        (totals,) = self.summation.states_of(chunks, rows)
        totals = limbs.negated(totals) if self.summation.problem.negated_channels[0] else totals
        states += totals.reshape(states.shape)
        carry(states)


def _part(array: Array, box: tuple[slice, ...]) -> Array:
    index: Any = (*box, ...)  # the ellipsis keeps a 0-d array a view
    part: Array = array[index]
    return part

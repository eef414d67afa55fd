"""Walks the operands in boxes of bounded size, so that no temporary grows with the input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cute_vsum.cpu import limbs, terms
from cute_vsum.cpu.arrays import Array, view_of
from cute_vsum.cpu.states import state_at
from cute_vsum.cpu.sums import BOX_COLUMNS, BOX_ELEMENTS, Chunks, Summation, ieee_arithmetic, store
from cute_vsum.plan import layout
from cute_vsum.plan.layout import Axis
from cute_vsum.plan.superaccumulator import carry


class CpuLauncher(NamedTuple):
    summation: Summation

    def prepare(
        self,
        kept: list[Axis],
        summed: list[Axis],
        outputs: int,
        count: int,
        addresses: Sequence[int],
        is_total: bool,
    ) -> tuple["CpuLaunch", tuple[()]]:
        return CpuLaunch(*self, kept[::-1], summed[::-1], count), ()

    def prepare_rows(
        self, outputs: int, count: int, addresses: Sequence[int], is_total: bool
    ) -> tuple["CpuLaunch", tuple[()]]:
        return self.prepare(*layout.rows(outputs, count, len(addresses)), outputs, count, addresses, is_total)


class CpuLaunch(NamedTuple):
    summation: Summation
    kept: list[Axis]  # slowest first, as numpy has them
    summed: list[Axis]
    terms_each: int

    def run(self, arguments: tuple[int, ...]) -> None:
        """Take the addresses that `plan.spec.Step` lists."""
        problem, axes = self.summation.problem, self.kept + self.summed
        out, *addresses = arguments
        divisors = addresses.pop(0) if problem.has_divisors else 0
        operands = [
            view_of(address, name, [axis[0] for axis in axes], [axis[operand] for axis in axes])
            for operand, (address, name) in enumerate(zip(addresses, problem.term.operands, strict=True), 1)
        ]
        shape, strides = [axis[0] for axis in self.kept], [axis[-1] for axis in self.kept]
        # How an output's terms are cut depends on their number alone, which makes rows batch-invariant.
        length = min(self.terms_each, BOX_ELEMENTS // self._side_by_side()) or 1
        most_rows = self.summation.most_rows(self.terms_each, length)
        with ieee_arithmetic():
            if problem.sink == "state":
                return self._add_to_state(self._chunks(operands, (), 1, length), out)
            for box in layout.boxes(shape, most_rows):
                results = _part(view_of(out, problem.result, shape, strides), box)
                chunks = self._chunks(operands, box, results.size, length)
                outcome = self.summation.sum(chunks, results.size, self.terms_each, length)
                store(results, outcome.values, problem.result)
                if divisors:
                    kept = _part(view_of(divisors, problem.divisor, shape, strides), box)
                    store(kept, [outcome.divisors], problem.divisor)

    def _side_by_side(self) -> int:
        is_columns = self.kept and self.summed and 0 < self.kept[-1][1] < self.summed[-1][1]
        return min(self.kept[-1][0], BOX_COLUMNS) if is_columns else 1

    def _chunks(self, operands: list[Array], outputs: tuple[slice, ...], rows: int, length: int) -> Chunks:
        for box in layout.boxes([axis[0] for axis in self.summed], length):
            parts = [_part(array, outputs + box).reshape(rows, -1) for array in operands]
            yield terms.products(self.summation.problem, parts)

    def _add_to_state(self, chunks: Chunks, address: int) -> None:
        (total,) = self.summation.states_of(chunks, 1)
        state = state_at(address)
        state += limbs.negated(total) if self.summation.problem.negate[0] else total
        carry(state)


def _part(array: Array, box: tuple[slice, ...]) -> Array:
    index: Any = (*box, ...)  # the ellipsis keeps a 0-d array a view
    part: Array = array[index]
    return part

"""The planner's front. It sorts a sum into a class, on every new shape, and plans a class, once.

A class holds the kind of layout and the sizes' magnitudes. What follows from the exact sizes is left to
the compiled host function, by way of `plan.grids`.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from operator import floordiv
from typing import Any

from cute_vsum.ir import Problem
from cute_vsum.plan import dense, layout, strided, tuning
from cute_vsum.plan.accumulators import Accumulator
from cute_vsum.plan.layout import Axis, Job
from cute_vsum.plan.spec import VECTOR_BYTES, KernelSpec, Plan, Step
from cute_vsum.plan.strided import StridedClass
from cute_vsum.plan.tuning import Card

Class = tuple[Any, ...]  # "span", "strided" or "list", and then that kind's fields
Sizes = tuple[int, ...]  # the sizes and then the axes of `arguments.Arguments`


class Planner:
    def __init__(self, problem: Problem, accumulator: Accumulator, strategy: str, card: Card) -> None:
        # One launch was the fastest repeatable finish at every size measured.
        finish = "single_pass" if strategy == "auto" else strategy
        self._vectors = ("vector",) * len(problem.operands)
        self.spec = spec = KernelSpec("sum", card.arch, problem, accumulator, finish, readers=self._vectors)
        self._card = card
        self._bytes = spec.operand_bytes
        self._span_spec = dense.span_spec(spec, card)
        self._rows = tuning.dense_rows(self._span_spec, card)
        self._row_counts = [row.max_bytes // sum(self._bytes) for row in self._rows]
        self._dense_strides = (1,) * len(self._bytes) + (0,)
        self._no_axis = (1,) + (0,) * len(self._dense_strides)
        # Only rows have bounds.
        self._not_spans = tuning.BOUNDED_TOTALS if strided.most_terms_with_split_fallback(spec) else ()
        self._any_order = accumulator.is_associative

    def classify(self, job: Job, addresses: Sequence[int]) -> tuple[Class, Sizes]:
        """The addresses begin with the operands'. Only their places within a vector count."""
        kept, summed, outputs, count, is_total = job
        if count <= 1:
            summed = [(count, *(self._no_axis[1:] if kept else self._dense_strides))]
        run = summed[0]
        if not kept:
            is_span = len(summed) == 1 and run[1:] == self._dense_strides and count not in self._not_spans
            if is_span and (is_total or self._any_order) and not self.spec.problem.term.gathers:
                readers = self._vectors if len(self._bytes) == 1 else self._span_readers(addresses)
                return ("span", readers, bisect_left(self._row_counts, count), count.bit_length()), (count,)
            kept = [self._no_axis]
        # One binary serves up to two kept axes.
        axes = [kept[0], self._no_axis, *summed] if len(kept) == 1 else kept + summed
        sizes = sum(axes, ())
        has_one_run = len(summed) == 1 or summed[-1][0] * summed[-1][1] == count
        is_columns = 0 < kept[0][1] < (run[1] or 2**63)
        if is_columns:
            run = kept[0]
        items, readers = 1, self._vectors
        if run[1] == 1 and run[0] and not run[0] & 1:
            items, readers = self.vectors(run, axes, addresses, is_columns)
        return (
            "strided", is_columns, items, readers, len(axes) - len(summed), len(summed), has_one_run,
            (run[0] - 1).bit_length(), (outputs - 1).bit_length(), (count - 1).bit_length(),
        ), sizes  # fmt: skip

    def classify_rows(
        self, outputs: int, count: int, addresses: Sequence[int], is_total: bool
    ) -> tuple[Class, Sizes]:
        """`classify`, sooner, for operands whose rows follow each other."""
        if count <= 1 or len(self._bytes) > 1:
            return self.classify(layout.rows(outputs, count, len(self._bytes), is_total), addresses)
        if outputs == 1 and (is_total or self._any_order) and count not in self._not_spans:
            return ("span", self._vectors, bisect_left(self._row_counts, count), count.bit_length()), (count,)
        size = self._bytes[0]
        items = count | VECTOR_BYTES // size
        items &= -items
        readers = ("scalars",) if addresses[0] % (items * size) else self._vectors
        log_count = (count - 1).bit_length()
        kind = "strided", False, items, readers, 2, 1, True, log_count, (outputs - 1).bit_length(), log_count
        return kind, (outputs, count, 1, 1, 0, 0, count, 1, 0)

    def classify_list(self, each: bool, entries: int, count: int) -> tuple[Class, Sizes]:
        return ("list", each, entries.bit_length(), count.bit_length()), (entries, count)

    def plan(self, kind: Class) -> Plan:
        match kind:
            case "span", readers, row, log_count:
                return dense.with_bounds(
                    self.spec, 2**log_count - 1, partial(self._span, readers, row, log_count)
                )
            case "list", each, log_entries, log_count:
                sizes = {"most_entries": 2**log_entries - 1, "most_count": 2**log_count - 1}
                step_of = partial(dense.plan_list, each=each, card=self._card, **sizes)
                return dense.with_bounds(self.spec, 2**log_count - 1, step_of)
        return strided.plan_strided(self.spec, StridedClass(*kind[1:]), self._card)

    def vectors(
        self, run: Axis, axes: list[Axis], addresses: Sequence[int], is_columns: bool
    ) -> tuple[int, tuple[str, ...]]:
        """Return how many elements a vector along a contiguous run can have, and how each operand is read."""
        items = run[0] | VECTOR_BYTES
        phases = []
        operand = 0
        for size in self._bytes:
            phase = addresses[operand] // size
            operand += 1
            for axis in axes:
                if axis is not run:
                    phase |= axis[operand]
            phases.append(phase)
            if run[operand]:
                items |= VECTOR_BYTES // size
        if is_columns:  # a row's vectors must not depend on where it lies
            items |= phases[0]
        items &= -items  # the largest power of two that divides them all
        if operand == 1:
            return items, ("scalars",) if phase % items else self._vectors
        readers = [
            "same" if not stride else "scalars" if stride != 1 or phase % items else "vector"
            for stride, phase in zip(run[1:], phases, strict=False)
        ]
        return items, tuple(readers)

    def _span(self, readers: tuple[str, ...], row: int, log_count: int, spec: KernelSpec) -> Step:
        spec = dense.span_spec(spec, self._card)._replace(readers=readers)
        own = tuning.BOUNDS_ROW if spec.is_bounds else self._rows[row]
        return dense.plan_span(spec, own, 2**log_count - 1, self._card)

    def _span_readers(self, addresses: Sequence[int]) -> tuple[str, ...]:
        """The kernel aligns the input's vectors. The other operands' follow only if they start alike."""
        phases = [index % self._span_spec.items for index in map(floordiv, addresses, self._bytes)]
        return tuple(["vector" if phase == phases[0] else "scalars" for phase in phases])

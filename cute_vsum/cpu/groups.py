"""Sums by offsets. Groups of like length are gathered side by side, and padded."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cute_vsum.cpu import gathers, terms
from cute_vsum.cpu.arrays import Array, view_of
from cute_vsum.cpu.sums import BOX_COLUMNS, BOX_ELEMENTS, Chunks, Summation, ieee_arithmetic, store, to_store
from cute_vsum.plan import layout
from cute_vsum.plan.arguments import Data, bind_data
from cute_vsum.plan.groups import BAD_INDEX, BAD_OFFSETS, GroupedSum, Labels


class Segments(NamedTuple):
    groups: Array
    begins: Array
    lengths: Array
    order: Array | None  # the row at each position, after a sort

    def part(self, part: slice) -> "Segments":
        return Segments(self.groups[part], self.begins[part], self.lengths[part], self.order)


class CpuGroupsLauncher:
    def __init__(self, summation: Summation) -> None:
        self._problem = summation.problem._replace(lengths="counted")
        self._summation = summation._replace(problem=self._problem)

    def scatters(self, job: GroupedSum) -> bool:
        return False

    is_sparse = scatters

    def segments(self, job: GroupedSum, offsets: Labels, *_: object) -> Callable[..., None]:
        """As `launcher.GroupsLauncher.segments`."""
        return partial(self._sum_segments, job, offsets)

    def _sum_segments(
        self, job: GroupedSum, labels: Labels, arguments: Any, address: int, order: int, before_write: Any
    ) -> None:
        before_write()
        problem, count, data = self._problem, job.rows[0], bind_data(self._problem, iter(arguments))
        offsets = view_of(address, labels.type, (job.groups + 1,), (labels.stride,)).astype(np.int64)
        if order and offsets[-1] != count:
            raise IndexError(f"{BAD_INDEX}; size is {job.groups}")
        lengths = np.diff(offsets)
        if offsets.min() < 0 or offsets.max() > count or (lengths < 0).any():
            raise ValueError(f"{BAD_OFFSETS}; the input has {count} rows")
        if not job.width:
            return

        axes = [job.rows, *(job.columns[::-1] or [(1,) * len(job.rows)])]
        operands = gathers.operands_of(problem, data, axes)
        shape, strides = (job.groups, *operands[0].shape[1:]), [axis[-1] for axis in axes]
        target = partial(view_of, shape=shape, strides=strides)
        rows = view_of(order, "int64", (count,), (1,)) if order else None
        written = np.flatnonzero(lengths) if problem.skips_empty else np.arange(job.groups)
        classes = np.frexp(np.maximum(lengths[written] + problem.has_initial - 1, 0))[1]
        with ieee_arithmetic():
            for log_length in np.unique(classes).tolist():
                groups = written[classes == log_length]
                segments = Segments(groups, offsets[groups], lengths[groups], rows)
                self._sum_class(segments, 2**log_length, operands, data, target)

    def _sum_class(
        self, segments: Segments, padded: int, operands: list[Array], data: Data, target: Callable[..., Array]
    ) -> None:
        columns = operands[0].shape[1:]
        length = min(padded, BOX_ELEMENTS // min(columns[-1], BOX_COLUMNS))
        most = self._summation.most_rows(padded, length)
        for part, *box in layout.boxes([len(segments.groups), *columns], most):
            chosen, boxed = segments.part(part), [operand[:, *box] for operand in operands]
            shape = len(chosen.groups), *boxed[0].shape[1:]
            held = target(data.out, self._problem.result)[:, *box]
            initial = held[chosen.groups] if self._problem.has_initial else None
            chunks = self._chunks(chosen, length, boxed, data, initial)
            outcome = self._summation.sum(chunks, int(np.prod(shape)), padded, length, data.numbers)
            for address, name, parts in to_store(self._problem, data, outcome):
                whole = target(address, name)
                store(results := np.empty(shape, whole.dtype), parts, name)
                whole[:, *box][chosen.groups] = results

    def _chunks(
        self, segments: Segments, length: int, operands: list[Array], data: Data, initial: Array | None
    ) -> Chunks:
        """An initial value follows its group's last row."""
        columns, lengths = operands[0].shape[1:], segments.lengths[:, None]
        for first in range(0, max(int(lengths.max()) + (initial is not None), 1), length):
            steps = np.arange(first, first + length)
            present = steps < lengths
            positions = (segments.begins[:, None] + steps)[present]
            rows = positions if segments.order is None else segments.order[positions]
            parts = [np.zeros((*present.shape, *columns), operand.dtype) for operand in operands]
            for part, operand in zip(parts, operands, strict=True):
                part[present] = operand[rows]
            present = np.broadcast_to(present[..., *[None] * len(columns)], parts[0].shape)
            present = np.array(gathers.followed(self._problem, data, parts, present))
            if initial is not None:
                is_next = steps == lengths
                parts[0][is_next], present[is_next] = initial[is_next.any(1)], True
                if (weight := self._problem.term.weight) is not None:
                    store(
                        one := np.empty(1, parts[weight].dtype), [np.ones(1)], self._problem.operands[weight]
                    )
                    parts[weight][is_next] = one
            *boxes, is_present = (np.moveaxis(part, 1, -1).reshape(-1, length) for part in (*parts, present))
            yield terms.products(self._problem, boxes, data.term_numbers, is_present)

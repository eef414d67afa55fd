"""The layouts of a sum by offsets or by index, and of its transpose."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir import Extras, Grouped, Problem
from cute_vsum.launcher import GroupsLauncher, Write
from cute_vsum.plan.groups import GroupedSum, Labels, Order
from cute_vsum.plan.layout import coalesce
from cute_vsum.plan.sort import MOST_SORTED, carried_start
from cute_vsum.plan.spec import VECTOR_BYTES
from cute_vsum.runtime.layout import Layout
from cute_vsum.runtime.sorting import Request, Sorter
from cute_vsum.runtime.torch_types import NAMES
from cute_vsum.runtime.typed import TypedReduction, accumulator_on, shared_launcher
from cute_vsum.support import Tensors


class GroupsLayout(Layout):
    def __init__(self, typed: TypedReduction, tensors: Tensors, out: Tensor | None, size: Any) -> None:
        super().__init__(typed, tensors, out, size)
        mapping, self._operands = typed.reduction.mapping, len(typed.reduction.operands)
        assert isinstance(mapping, Grouped)
        self.job = job_of(*self._walk(tensors[: self._operands]), size, self.strides, *typed.dims)
        self.job = self.job._replace(named_rows=self.named_rows) if self.gathers else self.job
        self._launcher = typed.launcher_for(self.job.rows[0], self.job.width)
        is_index, labels = mapping.labels == "index", tensors[self._operands]
        self._is_negated = labels.is_neg()
        stride = 1 if self._is_negated else labels.stride(0)
        self._labels = Labels(NAMES[labels.dtype], stride, mapping.negatives)
        self._scatters = is_index and self._launcher.scatters(self.job)
        self._order = Order()
        self._sorter: Sorter | None = None
        if mapping.is_sorted and not self._scatters:
            self._labels, self._order = Labels("int32"), Order(True)
        elif is_index and not self._scatters:
            request = Request(self.job.rows[0], size, mapping.negatives, self._launcher.is_sparse(self.job))
            self._sorter = Sorter(self._labels, request, typed.index, carried := self._carry(request))
            self._labels, self._order = Labels("int32"), Order(True, request.is_sparse, True, bool(carried))
        self._zeroes = self._order.is_sparse and not mapping.skips_empty
        self._writes: dict[Any, Write] = {}

    def write(self, addresses: list[Any], bits: int, extras: Extras, tensors: Tensors, out: Any) -> None:
        count, given = self._operands, len(tensors)
        # A plan depends on where in a vector each operand starts.
        phases = bits % VECTOR_BYTES and tuple([own % VECTOR_BYTES for own in addresses[:count]])
        write = self._writes.get(phases) or self._writes.setdefault(
            phases, self._prepare(self._phases(addresses))
        )
        labels, address, order = tensors[count], addresses[count], 0
        if self._is_negated:
            address = (labels := labels.resolve_neg().contiguous()).data_ptr()
        if self._sorter is not None:
            carried = addresses[self._carried] if self._order.carries else 0
            sort = self._sorter.sort(labels, address, extras.sorts, carried)
            order, address = sort[0].data_ptr(), sort[1].data_ptr()
            if carried:
                addresses[self._carried] = address + self._carried_start
        elif self._order.is_sorted:
            order, address = addresses[count + 1 : given]
        addresses[count:given] = ()
        addresses += extras.numbers + self.gathers
        write(addresses, address, order, out.zero_ if self._zeroes else extras.before_write)

    def _carry(self, request: Request) -> Labels | None:
        """Have a GPU's sort carry the last gather's index, if int32 can tell its rows from all others."""
        problem = self.typed.problem
        if self.typed.index is None or not 0 < self.job.named_rows <= MOST_SORTED:
            return None
        self._carried = problem.term.indices[-1]
        self._carried_start = carried_start(request.rows if request.is_sparse else request.groups)
        stride = self.job.rows[1 + self._carried]
        return Labels(problem.operands[self._carried], stride) if stride else None

    def _prepare(self, addresses: list[int]) -> Write:
        launcher: GroupsLauncher = self._launcher
        if self._scatters:
            return launcher.scatter(self.job, self._labels)
        return launcher.segments(self.job, self._labels, self._order, addresses)


class GatherLayout(Layout):
    """Each output is a copy of one row, which torch makes."""

    def write(self, addresses: Any, bits: int, extras: Any, tensors: Tensors, out: Tensor) -> None:
        rows, index = tensors
        torch.index_select(rows.detach(), self.typed.dims[0], index, out=out)


def would_sort(
    problem: Problem, precision: str, rows: int, width: int, groups: int, device: torch.device
) -> bool:
    """Tell whether a sum by an index of these sizes goes by a sort."""
    index = device.index if device.type == "cuda" else None
    launcher: Any = shared_launcher(
        problem, accumulator_on(index, problem, precision, rows), "auto", True, index
    )
    return not launcher.scatters(GroupedSum((rows,), (), width, groups))


def job_of(
    shape: Sequence[int], strides: Sequence[Sequence[int]], groups: int, out_strides: Sequence[int], dim: int
) -> GroupedSum:
    columns = list(zip(shape, *strides, out_strides, strict=True))
    rows = columns.pop(dim)
    width = prod(axis[0] for axis in columns)
    return GroupedSum(rows, tuple(coalesce(columns)[0]) if width else (), width, groups)

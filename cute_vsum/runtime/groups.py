"""The layouts of a sum by offsets or by index, and of its transpose."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir import Extras, Grouped
from cute_vsum.launcher import GroupsLauncher, Write
from cute_vsum.plan.groups import GroupedSum, Labels, Order
from cute_vsum.plan.layout import broadcast, coalesce
from cute_vsum.plan.spec import VECTOR_BYTES
from cute_vsum.runtime.checks import NAMES
from cute_vsum.runtime.layout import Layout
from cute_vsum.runtime.sorting import Request, Sorter
from cute_vsum.runtime.typed import TypedReduction
from cute_vsum.support import Tensors


class GroupsLayout(Layout):
    def __init__(self, typed: TypedReduction, tensors: Tensors, out: Tensor | None, size: Any) -> None:
        super().__init__(typed, tensors, out, size)
        mapping, self._operands = typed.reduction.mapping, len(typed.reduction.operands)
        assert isinstance(mapping, Grouped)
        self.job = job_of(tensors[: self._operands], size, self.strides, *typed.dims)
        self._launcher = typed.launcher_for(self.job.rows[0], self.job.width)
        is_index, labels = mapping.labels == "index", tensors[self._operands]
        self._is_negated = labels.is_neg()
        stride = 1 if self._is_negated else labels.stride(0)
        self._labels = Labels(NAMES[labels.dtype], stride, mapping.negatives)
        self._scatters = is_index and self._launcher.scatters(self.job)
        self._order, self._sorter = Order(), None
        if mapping.is_sorted and not self._scatters:
            self._labels, self._order = Labels("int32"), Order(True)
        elif is_index and not self._scatters:
            request = Request(self.job.rows[0], size, mapping.negatives, self._launcher.is_sparse(self.job))
            self._sorter = Sorter(self._labels, request, typed.index)
            self._labels, self._order = Labels("int32"), Order(True, request.is_sparse, True)
        self._zeroes = self._order.is_sparse and not mapping.skips_empty
        self._writes: dict[Any, Write] = {}

    def write(self, addresses: list[Any], bits: int, extras: Extras, tensors: Tensors, out: Any) -> None:
        count, given = self._operands, len(tensors)
        # A plan depends on where in a vector each operand starts.
        phases = bits % VECTOR_BYTES and tuple([own % VECTOR_BYTES for own in addresses[:count]])
        write = self._writes.get(phases) or self._writes.setdefault(phases, self._prepare(addresses[:count]))
        labels, address, order = tensors[count], addresses[count], 0
        if self._is_negated:
            address = (labels := labels.resolve_neg().contiguous()).data_ptr()
        if self._sorter is not None:
            sort = self._sorter.sort(labels, address, extras.sorts)
            address = (order := sort.data_ptr()) + 8 * self.job.rows[0]
        elif self._order.is_sorted:
            order, address = addresses[count + 1 : given]
        addresses[count:given] = ()
        addresses += extras.numbers
        write(addresses, address, order, out.zero_ if self._zeroes else extras.before_write)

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


def job_of(operands: Tensors, groups: int, out_strides: Sequence[int], dim: int) -> GroupedSum:
    shape = operands[0].shape
    strides = [broadcast(operand.shape, operand.stride(), len(shape)) for operand in operands]
    columns = list(zip(shape, *strides, out_strides, strict=True))
    rows = columns.pop(dim)
    width = prod(axis[0] for axis in columns)
    return GroupedSum(rows, tuple(coalesce(columns)[0]) if width else (), width, groups)

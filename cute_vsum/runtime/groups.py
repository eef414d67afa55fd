"""The layouts of a sum by offsets or by index, and of its transpose."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir import Extras, Grouped
from cute_vsum.plan.groups import GroupedSum, Labels, Order
from cute_vsum.plan.layout import broadcast, coalesce
from cute_vsum.runtime import sorting
from cute_vsum.runtime.layout import Layout
from cute_vsum.runtime.typed import TypedReduction
from cute_vsum.support import Tensors


class GroupsLayout(Layout):
    def __init__(self, typed: TypedReduction, tensors: Tensors, out: Tensor | None, size: Any) -> None:
        super().__init__(typed, tensors, out, size)
        mapping, self._operands = typed.reduction.mapping, len(typed.reduction.operands)
        assert isinstance(mapping, Grouped)
        self.job = job_of(tensors[: self._operands], size, self.strides, *typed.dims)
        self._launcher = typed.launcher_for(self.job.rows[0], self.job.width)
        is_index = mapping.labels == "index"
        self._scatters = is_index and self._launcher.scatters(self.job)
        self._sorts = is_index and not (self._scatters or mapping.is_sorted)
        is_sparse = self._sorts and self._launcher.is_sparse(self.job)
        self._request = sorting.Request(self.job.rows[0], size, mapping.negatives, is_sparse)
        self._zeroes = is_sparse and not mapping.skips_empty

    def write(self, addresses: list[Any], bits: int, extras: Extras, tensors: Tensors, out: Any) -> None:
        count, request = self._operands, self._request
        data = *addresses[:count], *addresses[len(tensors) :], *extras.numbers
        labels, sort = tensors[count], tensors[count + 1 :]
        labels = labels.resolve_neg() if labels.is_neg() else labels
        if self._scatters:
            write = self._launcher.scatter(self.job, data, sorting.described(labels, request.negatives))
        elif self._sorts:
            kept = extras.sorts
            sort = sorting.sort(labels, request) if kept is None else sorting.kept_sort(labels, request, kept)
            offsets = Labels(sort[1].data_ptr(), 1, "int32")
            write = self._launcher.segments(
                self.job, data, offsets, Order(sort[0].data_ptr(), request.is_sparse, True)
            )
        else:
            order = Order(addresses[count + 1]) if sort else Order()
            write = self._launcher.segments(
                self.job, data, sorting.described(sort[1] if sort else labels), order
            )
        if extras.before_write is not None:
            extras.before_write()
        if self._zeroes:
            out.zero_()
        write()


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

"""The layouts of a sum by offsets or by index, and of its transpose."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir import Extras, Grouped
from cute_vsum.plan.groups import GroupedSum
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
        self._mapping = mapping
        self.job = job_of(tensors[: self._operands], size, self.strides, *typed.dims)
        self._launcher = typed.launcher_for(self.job.rows[0], self.job.width)
        self._scatters = mapping.labels == "index" and self._launcher.scatters(self.job)

    def write(self, addresses: list[Any], bits: int, extras: Extras, tensors: Tensors, out: Any) -> None:
        mapping, (labels, *sort) = self._mapping, tensors[self._operands :]
        data = *addresses[: self._operands], *addresses[len(tensors) :], *extras.numbers
        if self._scatters or mapping.labels == "offsets":
            order, labels = None, labels.resolve_neg()
        else:
            order, labels = sort or sorting.sorted_index(labels, extras.size, mapping.negatives, extras.sorts)
        described = sorting.described(labels, mapping.negatives)
        if self._scatters:
            self._launcher.scatter(self.job, data, described)
        else:
            rows = 0 if order is None else order.data_ptr()
            self._launcher.sum_segments(self.job, data, described, rows, int(bool(rows) and not sort))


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

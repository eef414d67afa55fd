"""Adds calls of our operators to a graph."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cute_vsum.inductor.nodes import Builder, Size, aten, is_view, value
from cute_vsum.ir import Problem, Reduction, lower
from cute_vsum.ir.reduction import encode
from cute_vsum.runtime.checks import NAMES

ours = torch.ops.cute_vsum


class Call(NamedTuple):
    reduction: Reduction
    tensors: list[Node]
    numbers: Sequence[float] = ()
    size: Size = None

    @property
    def problem(self) -> Problem:
        types = [NAMES[value(own).dtype] for own in self.tensors[: len(self.reduction.operands)]]
        return lower(self.reduction, types, str(self.reduction.result))

    def sorted_by(self, sort: Sequence[Node]) -> "Call":
        mapping: Any = self.reduction.mapping
        reduction = self.reduction.replaced(mapping._replace(is_sorted=True))
        return self._replace(reduction=reduction, tensors=[*self.tensors, *sort])


def new_sum(build: Builder, call: Call) -> Node:
    reduction, tensors, numbers, size = call
    return build.call(ours.reduction.final, encode(reduction), tensors, list(numbers), size)


def update(build: Builder, call: Call, target: Node) -> Node:
    """Inductor lets the sum write the target itself if no later node reads that, even if the sum does."""
    reduction, tensors, numbers, size = call
    is_read = any(value(own).untyped_storage() is value(target).untyped_storage() for own in tensors)
    # A view may be no more than a way of indexing to Inductor, which would then have us update a copy.
    if is_read or is_view(target):
        target = build.call(aten.clone.default, target, memory_format=torch.contiguous_format)
    given = {"reduction": encode(reduction), "tensors": tensors, "numbers": list(numbers), "size": size}
    functional = torch.ops.higher_order.auto_functionalized
    return build.call(
        operator.getitem, build.call(functional, ours.reduction.into, **given, target=target), 1
    )


def sort(build: Builder, index: Node, size: Size, keep: bool) -> list[Node]:
    results = build.call(ours.sort_index.wrapped, index, size, keep)
    return [build.call(operator.getitem, results, part) for part in range(2)]

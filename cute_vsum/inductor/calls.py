"""Adds calls of our operators to a graph."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cute_vsum.inductor import scatters
from cute_vsum.inductor.nodes import Builder, Size, aten, bases_read_by, name_of, value, writes_to_inputs
from cute_vsum.ir import Problem, Reduction, lower
from cute_vsum.ir.reduction import encode
from cute_vsum.runtime.torch_types import NAMES

ours = torch.ops.cute_vsum

MATRIX_PRODUCTS = frozenset(("mm", "addmm", "bmm", "baddbmm"))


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


def update(build: Builder, call: Call, target: Node, replaced: Node) -> Node:
    reduction, tensors, numbers, size = call
    if target in tensors or not _may_overwrite(target, replaced):
        target = build.call(aten.clone.default, target, memory_format=torch.contiguous_format)
    given = {"reduction": encode(reduction), "tensors": tensors, "numbers": list(numbers), "size": size}
    functional = torch.ops.higher_order.auto_functionalized
    return build.call(
        operator.getitem, build.call(functional, ours.reduction.into, **given, target=target), 1
    )


def _may_overwrite(target: Node, replaced: Node) -> bool:
    """Inductor lets the sum write the target itself unless a later node reads that, which is too lenient.

    It may compute an earlier reader later, take a view for a way of indexing, or count on any write to an
    input. It may also have put the target into the memory of a changed input, or of the parts of a `cat`.
    """
    others = [own for own in target.users if own is not replaced and name_of(own) != "sym_size"]
    writes = writes_to_inputs(target.graph)
    if target.op == "call_function":
        is_ours = scatters.is_sum_by_index(target) and not scatters.why_not(target)
        # The copy of a pointwise result is fused, and costs nothing.
        return (is_ours or name_of(target) in MATRIX_PRODUCTS) and not (others or writes)
    # An input must take the result anyway, since Inductor's copy of it would keep its strides.
    is_written_back = all(own in writes and own.args[:2] == (target, replaced) for own in others)
    return bool(others) and is_written_back and replaced not in bases_read_by([target.graph.output_node()])


def sort(build: Builder, index: Node, size: Size, keep: bool) -> list[Node]:
    results = build.call(ours.sort_index.wrapped, index, size, keep)
    return [build.call(operator.getitem, results, part) for part in range(2)]

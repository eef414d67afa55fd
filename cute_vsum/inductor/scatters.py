"""Brings each of torch's sums by index to one form: rows that are added into a target's rows."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cute_vsum.inductor.nodes import (
    Builder,
    Size,
    arguments_of,
    aten,
    inverse_of,
    is_same,
    name_of,
    prims,
    value,
    varying_dims,
)
from cute_vsum.support.torch_private import MASKED_PUT, UNSAFE_PUT, example_size

IS_MEAN = {"sum": False, "add": False, "mean": True}  # by the `reduce` of torch's operators


class Rows(NamedTuple):
    """`source`'s row i along `dim` goes to `target`'s row `by[i]`, counted from the end if negative."""

    target: Node
    dim: int
    by: Node
    source: Node
    restore: Callable[[Node], Node] = lambda node: node  # from the updated target to the operator's result
    is_mean: bool = False
    includes_self: bool = True


def is_sum_by_index(node: Node) -> bool:
    name, arguments = name_of(node), arguments_of(node) if name_of(node) in _FORMS else {}
    is_sum = arguments.get("accumulate", True) and arguments.get("reduce", "sum") in IS_MEAN
    return name in _FORMS and is_sum and (name != "scatter" or "reduce" in arguments)


def why_not(node: Node) -> str | None:
    """Take a sum by index."""
    tensors = [value(own) for own in node.all_input_nodes if isinstance(value(own), torch.Tensor)]
    if not value(node).dim() or any(is_same([own.numel()], [0]) for own in tensors):
        return "it has no dimension or no element"
    if any(
        own is not None and value(own).dtype in (torch.bool, torch.uint8)
        for own in arguments_of(node).get("indices", ())
    ):
        return "it is indexed by a mask"
    return None


def width_of(node: Node) -> int:
    """Return the elements of a row of the target, in the example that is traced."""
    arguments, shape = arguments_of(node), list(map(example_size, value(node).shape))
    dims = [dim for dim, index in enumerate(arguments.get("indices", ())) if index is not None]
    return prod(shape) // max(prod(shape[dim] for dim in dims or [arguments["dim"]]), 1)


def as_rows(build: Builder, node: Node) -> Rows:
    return _FORMS[str(name_of(node))](build, *arguments_of(node).values())


def _index_add(build: Builder, target: Node, dim: int, index: Node, source: Node, alpha: Any = 1) -> Rows:
    source = source if alpha == 1 else build.call(aten.mul.Tensor, source, alpha)
    index = build.vector(index if value(index).dim() else build.reshaped(index, [1]), 0)
    return Rows(target, dim % value(target).dim(), index, source)


def _index_reduce(build: Builder, *arguments: Any) -> Rows:
    *own, _, includes_self = arguments
    return _index_add(build, *own)._replace(is_mean=True, includes_self=includes_self)


def _scatter(
    build: Builder,
    target: Node,
    dim: int,
    index: Node,
    source: Any,
    how: str = "sum",
    includes_self: bool = True,
) -> Rows:
    """Dimensions along which the index was expanded stay whole, as the columns of rows."""
    shape, ndim = value(target).shape, value(target).dim()
    if not isinstance(source, Node) or not value(source).dim():
        source = build.expanded(_as_tensor(build, source, target), build.shape(index))
    index = index if value(index).dim() else build.reshaped(index, [1])
    dim, reach = dim % ndim, value(index).shape
    for own in range(ndim):  # only the corner that the index covers takes part
        if not is_same([value(source).shape[own]], [reach[own]]):
            source = build.call(aten.slice.Tensor, source, own, 0, build.size(index, own))
    dims = [
        own
        for own in range(ndim)
        if own in (dim, *varying_dims(index)) or not is_same([reach[own]], [shape[own]])
    ]
    if dims == [dim]:
        rows = Rows(target, dim, build.vector(index, dim), source)
    else:
        others = [own for own in range(ndim) if own not in dims]
        for own in reversed(others):
            index = build.call(aten.select.int, index, own, 0)
        positions = {
            own: index if own == dim else _steps(build, index, place) for place, own in enumerate(dims)
        }
        rows = _at(build, target, positions, build.permuted(source, dims + others))
    return rows._replace(is_mean=IS_MEAN[how], includes_self=includes_self)


def _index_put(build: Builder, target: Node, indices: Sequence[Node | None], values: Node, *_: Any) -> Rows:
    positions = {dim: build.beside(index, target) for dim, index in enumerate(indices) if index is not None}
    (first, index), *later = positions.items()
    for other in dict(later).values():  # for its shape alone
        index = build.call(aten.add.Tensor, index, other)
    lead, extents = build.shape(index), build.shape(target)
    others = [extent for dim, extent in enumerate(extents) if dim not in positions]
    # The indices' shape stands in their place if they are neighbours, or else first.
    start = first if max(positions) - first < len(positions) else 0
    values = build.expanded(build.beside(values, target), [*others[:start], *lead, *others[start:]])
    if not later:
        index = build.vector(index if len(lead) == 1 else build.reshaped(index, [-1]), 0)
        return Rows(
            target,
            first,
            index,
            build.reshaped(values, [*others[:start], build.size(index, 0), *others[start:]]),
        )
    dims = [*range(value(values).dim())]
    return _at(
        build,
        target,
        positions,
        build.permuted(values, dims[start : start + len(lead)] + dims[:start] + dims[start + len(lead) :]),
    )


def _masked_put(
    build: Builder, target: Node, mask: Node, indices: Sequence[Node | None], values: Node
) -> Rows:
    """Where the mask is false an index may be anything."""
    inside = [
        index
        and build.call(
            aten.clamp_min.default,
            build.call(aten.clamp_max.default, index, build.minus(extent, 1)),
            build.minus(0, extent),
        )
        for index, extent in zip(indices, build.shape(target), strict=False)
    ]
    return _index_put(
        build, target, inside, build.call(aten.where.self, mask, values, _as_tensor(build, 0, target))
    )


def _at(build: Builder, target: Node, positions: dict[int, Node], source: Node) -> Rows:
    """Take positions along several dimensions, which broadcast to the source's first ones."""
    extents, dims = build.shape(target), list(positions)
    others = [dim for dim in range(len(extents)) if dim not in positions]
    index, is_outside, count = None, None, 1
    for dim in reversed(dims):
        own, extent = build.converted(positions[dim], torch.int64), extents[dim]
        own = build.call(
            aten.where.self, build.call(aten.lt.Scalar, own, 0), build.call(aten.add.Tensor, own, extent), own
        )
        beyond = build.call(
            aten.logical_or.default,
            build.call(aten.lt.Scalar, own, 0),
            build.call(aten.ge.Scalar, own, extent),
        )
        own = build.call(aten.mul.Tensor, own, count)
        index = own if index is None else build.call(aten.add.Tensor, index, own)
        is_outside = beyond if is_outside is None else build.call(aten.logical_or.default, is_outside, beyond)
        count = build.times(count, extent)
    # One that is out of range must fail, and not reach another's row.
    index = build.reshaped(
        build.call(aten.where.self, is_outside, _as_tensor(build, 2**62, index), index), [-1]
    )
    columns, order = [extents[dim] for dim in others], dims + others

    def restore(rows: Node) -> Node:
        return build.permuted(
            build.reshaped(rows, [extents[dim] for dim in order]),
            inverse_of(order),
        )

    rows = build.reshaped(build.permuted(target, order), [count, *columns])
    return Rows(rows, 0, index, build.reshaped(source, [build.size(index, 0), *columns]), restore)


def _steps(build: Builder, index: Node, dim: int) -> Node:
    """Return each position along one of the index's dimensions."""
    count, like = build.size(index, dim), value(index)
    options = {"start": 0, "step": 1, "dtype": torch.int64, "device": like.device, "requires_grad": False}
    shape: list[Size] = [count, *[1] * (like.dim() - 1 - dim)]
    return build.reshaped(build.call(prims.iota.default, count, **options), shape)


def _as_tensor(build: Builder, number: Any, like: Any) -> Node:
    if isinstance(value(number), torch.Tensor):
        return build.beside(number, like)
    return build.call(aten.full.default, [], number, dtype=value(like).dtype, device=value(like).device)


_FORMS: dict[str, Callable[..., Rows]] = {
    "index_add": _index_add,
    "index_reduce": _index_reduce,
    **dict.fromkeys(("scatter_add", "scatter_reduce", "scatter"), _scatter),
    **dict.fromkeys(("index_put", UNSAFE_PUT), _index_put),
    MASKED_PUT: _masked_put,
}

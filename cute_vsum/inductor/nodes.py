"""Adds nodes to a graph, each with the fake value that Inductor plans by, and reads the graph's own."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.operator_schemas import normalize_function

from cute_vsum.support.torch_private import example_size

aten, prims = torch.ops.aten, torch.ops.prims

Size = Any  # an int, or a node that gives one

RESHAPES = frozenset(("view", "reshape", "expand", "unsqueeze", "squeeze", "permute", "alias"))
# Each layer of a model makes its own of these, as in `edges[0]`.
REPEATED = RESHAPES | {"select", "slice", "clone", "convert_element_type", "sym_size"}


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def name_of(node: Any) -> str | None:
    """Return the name of the operator of torch's that a node calls."""
    if getattr(node, "target", None) is aten.view.dtype:  # which is no reshaping
        return "bitcast"
    is_call = isinstance(node, Node) and getattr(node.target, "namespace", None) in ("aten", "prims")
    return node.target.overloadpacket.__name__ if is_call else None


def arguments_of(node: Node) -> dict[str, Any]:
    """Return them by name, in the schema's order and with its defaults."""
    target: Any = node.target
    normalized = normalize_function(target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
    assert normalized is not None
    return normalized.kwargs


def is_view(node: Node) -> bool:
    """`split` and the like give theirs through `getitem`."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return getattr(maker.target, "is_view", False)


def base_of(node: Node) -> Node:
    return base_of(node.all_input_nodes[0]) if is_view(node) else node


def bases_read_by(nodes: Iterable[Node]) -> set[Node]:
    return {base_of(own) for node in nodes for own in node.all_input_nodes}


def writes_to_inputs(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=aten.copy_.default)


def is_zero(node: Node) -> bool:
    if name_of(node) in RESHAPES | {"clone", "convert_element_type"}:
        return is_zero(node.all_input_nodes[0])
    return name_of(node) == "full" and repr(node.args[1]) in ("0", "0.0")  # and not -0.0


def inverse_of(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def is_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Compare sizes with no guard: those that could differ do."""
    return len(first) == len(second) and all(map(statically_known_true, map(operator.eq, first, second)))


def varying_dims(node: Node) -> list[int]:
    """Return those along which a tensor is neither expanded nor of extent 1."""
    axes = zip(value(node).shape, value(node).stride(), strict=True)
    return [
        dim
        for dim, (extent, stride) in enumerate(axes)
        if not (is_same([extent], [1]) or is_same([stride], [0]))
    ]


class Builder:
    def __init__(self, graph: Graph, fake_mode: Any) -> None:
        self._graph, self._fake_mode = graph, fake_mode
        self._firsts: dict[Any, Node] = {}

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        node = self._graph.call_function(target, args, kwargs)
        with self._fake_mode:
            node.meta["val"] = target(*map_arg(args, value), **map_arg(kwargs, value))
        return node

    def size(self, node: Node, dim: int) -> Size:
        extent = value(node).shape[dim]
        return extent if isinstance(extent, int) else self.call(aten.sym_size.int, node, dim)

    def shape(self, node: Node) -> list[Size]:
        return [self.size(node, dim) for dim in range(value(node).dim())]

    def times(self, first: Size, second: Size) -> Size:
        is_static = isinstance(first, int) and isinstance(second, int)
        return first * second if is_static else self.call(operator.mul, first, second)

    def minus(self, first: Size, second: Size) -> Size:
        is_static = isinstance(first, int) and isinstance(second, int)
        return first - second if is_static else self.call(operator.sub, first, second)

    def reshaped(self, node: Node, shape: Sequence[Size]) -> Node:
        is_needless = is_same(value(node).shape, list(map(value, shape)))
        return node if is_needless else self.call(aten.reshape.default, node, list(shape))

    def expanded(self, node: Node, shape: Sequence[Size]) -> Node:
        if (extra := value(node).dim() - len(shape)) > 0:  # as `index_put` allows
            node = self.reshaped(node, self.shape(node)[extra:])
        is_needless = is_same(value(node).shape, list(map(value, shape)))
        return node if is_needless else self.call(aten.expand.default, node, list(shape))

    def permuted(self, node: Node, dims: Sequence[int]) -> Node:
        return node if list(dims) == sorted(dims) else self.call(aten.permute.default, node, list(dims))

    def converted(self, node: Node, dtype: torch.dtype) -> Node:
        return (
            node if value(node).dtype == dtype else self.call(prims.convert_element_type.default, node, dtype)
        )

    def beside(self, node: Node, other: Node) -> Node:
        """Move a tensor to another's device."""
        device = value(other).device
        return node if value(node).device == device else self.call(prims.device_put.default, node, device)

    def laid_out_like(self, node: Node, other: Node) -> Node:
        """The strides of a graph's outputs, saved tensors among them, follow from those of its values."""
        if is_same(value(node).stride(), value(other).stride()):
            return node
        order = sorted(range(value(other).dim()), key=lambda dim: -example_size(value(other).stride(dim)))
        copy = self.call(
            aten.clone.default, self.permuted(node, order), memory_format=torch.contiguous_format
        )
        return self.permuted(copy, inverse_of(order))

    def vector(self, index: Node, dim: int) -> Node:
        """Return an index that varies along one dimension alone as a vector: the same node for equal ones."""
        base, axis = index, (value(index).shape[dim], value(index).stride(dim))
        # A reshaping that copies may reorder.
        while (
            name_of(base) in RESHAPES
            and value(base).untyped_storage() is value(base.args[0]).untyped_storage()
        ):
            base = base.all_input_nodes[0]
            if value(base).dim() == 1 and is_same((len_of(base), value(base).stride(0)), axis):
                index, dim = base, 0
        for other in reversed(range(value(index).dim())):
            index = index if other == dim else self.call(aten.select.int, index, other, 0)
        return self._first_like(index)

    def _first_like(self, node: Node) -> Node:
        """Return the first node that was asked about and surely has the same values, if it is earlier."""
        if name_of(node) not in REPEATED:
            return node
        key = node.target, map_arg(node.args, self._first_like), map_arg(node.kwargs, self._first_like)
        return min(self._firsts.setdefault(key, node), node)


def len_of(vector: Node) -> Any:
    return value(vector).shape[0]

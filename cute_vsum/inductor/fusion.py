"""Finds how much of what computes a sum's terms can run inside the sum."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cute_vsum.inductor.nodes import Builder, aten, is_same, name_of, value, varying_dims
from cute_vsum.ir import INPUT, Expression, tracing
from cute_vsum.ir.functions import FUNCTIONS
from cute_vsum.ops.formulas import value_type
from cute_vsum.ops.tracing import UserTape
from cute_vsum.runtime.torch_types import FLOATS, LABEL_TYPES
from cute_vsum.support.torch_private import UNSAFE_INDEX, example_size, inductor

MOST_INPUTS, MOST_STEPS = 8, 32
# Like Inductor's own kernels, ours skip the roundings in between.
COPIES = frozenset(("convert_element_type", "clone", "alias", "expand", "reshape", "view"))
ARITHMETIC = frozenset((*FUNCTIONS, *tracing.COMPOSITES, "relu")) - {"floor_divide"}
GATHERS = frozenset(("index", UNSAFE_INDEX, "gather", "embedding"))
LOGIC = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")}
ROUND_NUMBERS = frozenset(("lt", "le", "gt", "ge", "eq", "ne", "remainder"))  # to the tensor's type, first
STEPS = ARITHMETIC | COPIES | LOGIC.keys()


class Read(NamedTuple):
    """An operand, by position or through an index along the sum's dimension."""

    node: Node
    by: Node | None = None


class Term(NamedTuple):
    """The first input has the terms' shape, once it is gathered."""

    inputs: list[Read]
    weights: Read | None = None
    value: Expression = INPUT
    numbers: tuple[float, ...] = ()

    @property
    def reads(self) -> list[Read]:
        return self.inputs if self.weights is None else [*self.inputs, self.weights]


class Fusion:
    """Only what saves memory traffic is taken: a gather, what lies between that and the sum, or a product."""

    def __init__(self, build: Builder, source: Node, dim: int) -> None:
        self._build, self._source, self._dim, self._like = build, source, dim, value(source)
        self._floats = {torch.float64} if self._like.dtype is torch.float64 else FLOATS - {torch.float64}
        self._reaches: dict[Node, bool] = {}
        # The types whose roundings this option of Inductor's asks it to keep.
        self._rounded = (torch.float16, torch.bfloat16) if inductor().config.emulate_precision_casts else ()

    def term(self, takes_weights: bool, takes_steps: bool = True) -> Term:
        top = self._without_copies(self._source)
        if gather := self._gather(top):
            return Term([gather])
        if name_of(top) == "mul" and self._is_step(top) and takes_weights and (product := self._product(top)):
            return product
        return (takes_steps and self._reaches_a_gather(top) and self._formula(top)) or Term(
            [Read(self._source)]
        )

    def _product(self, node: Node) -> Term | None:
        factors = [self._without_copies(own) for own in node.args if isinstance(own, Node)]
        if len(factors) < 2 or any(
            self._gather(own) is None and self._reaches_a_gather(own) for own in factors
        ):
            return None
        first, second = sorted(
            (self._gather(own) or Read(own) for own in factors), key=self._merit, reverse=True
        )
        return Term([first], second) if self._merit(first) else None

    def _merit(self, read: Read) -> int:
        """Tell how well an operand would lead the sum, which is planned by its strides."""
        is_dense = self._is_whole(read.node) and not any(
            is_same([own], [0]) for own in value(read.node).stride()
        )
        return 2 if read.by is not None else int(is_dense and value(read.node).is_floating_point())

    def _formula(self, top: Node) -> Term | None:
        steps: dict[Node, None] = {}
        leaves: dict[Node, Read] = {}

        def visit(node: Node) -> None:
            if node in steps or node in leaves or _number_in(node) is not None or len(steps) > MOST_STEPS:
                return
            if self._gather(node) or not self._reaches_a_gather(node):
                leaves[node] = self._gather(node) or Read(node)
            else:
                for own in node.all_input_nodes[: 1 if name_of(node) in COPIES else None]:
                    visit(own)
                steps[node] = None

        visit(top)
        inputs = sorted(dict.fromkeys(leaves.values()), key=self._merit, reverse=True)
        if len(inputs) > MOST_INPUTS or len(steps) > MOST_STEPS:
            return None
        tensors = [value(read.node) for read in inputs]
        if value_type(tensors) not in self._floats:  # all are bool
            return None
        tape = GraphTape(tensors)
        values: dict[Any, Any] = {
            node: tracing.Value(tape, inputs.index(read)) for node, read in leaves.items()
        }
        for node in steps:
            given = node.args[: 1 if name_of(node) in COPIES else None]
            arguments = [values.get(own, _number_in(own)) if isinstance(own, Node) else own for own in given]
            if name_of(node) in ROUND_NUMBERS:
                arguments = [_rounded(own, torch.result_type(*map(value, given))) for own in arguments]
            values[node] = _applied(tape, str(name_of(node)), arguments)
        return Term(inputs, None, *tape.formula(values[top]))

    def _reaches_a_gather(self, node: Node, depth: int = 0) -> bool:
        """Tell whether it is one, or is computed from one by steps whose results nothing else would keep."""
        if node not in self._reaches:
            is_kept = any(user.op == "output" for user in node.users)
            is_passed = (self._is_step(node) or self._is_copy(node)) and not is_kept and depth <= MOST_STEPS
            inputs = [own for own in node.all_input_nodes if isinstance(value(own), torch.Tensor)]
            self._reaches[node] = bool(self._gather(node)) or (
                is_passed and any(self._reaches_a_gather(own, depth + 1) for own in inputs)
            )
        return self._reaches[node]

    def _is_step(self, node: Node) -> bool:
        name, tensors = name_of(node), list(map(value, node.all_input_nodes))
        if not (name in ARITHMETIC or name in LOGIC) or node.kwargs or not self._is_whole(node):
            return False
        # Our power takes an exponent of 0.5 for a root, as torch does only a number.
        if value(node).dtype in self._rounded or node.target is aten.pow.Tensor_Tensor:
            return False
        gives_truth = name in LOGIC or (name in FUNCTIONS and FUNCTIONS[name].gives_truth)
        return gives_truth == (value(node).dtype is torch.bool) and all(
            map(self._is_real, (value(node), *tensors))
        )

    def _is_copy(self, node: Node) -> bool:
        if name_of(node) not in COPIES or not (
            self._is_whole(node) and self._is_whole(node.all_input_nodes[0])
        ):
            return False
        given, own = value(node.all_input_nodes[0]), value(node)
        is_rounding = own.dtype in self._rounded and own.dtype is not given.dtype
        return self._is_real(given) and own.dtype in self._floats and not is_rounding

    def _without_copies(self, node: Node) -> Node:
        return self._without_copies(node.all_input_nodes[0]) if self._is_copy(node) else node

    def _is_real(self, tensor: Any) -> bool:
        """A term is computed in one type, so either all its floats are float64 or none is."""
        if not isinstance(tensor, torch.Tensor) or tensor.device != self._like.device:
            return False
        return tensor.dtype is torch.bool or tensor.dtype in self._floats

    def _is_whole(self, node: Node) -> bool:
        return isinstance(value(node), torch.Tensor) and is_same(value(node).shape, self._like.shape)

    def _gather(self, node: Node) -> Read | None:
        """Return the operand and the index, if a node takes whole rows along the sum's dimension."""
        name, dim = name_of(node), self._dim
        if name not in GATHERS or not self._is_whole(node):
            return None
        rows, *others = node.all_input_nodes
        if len(others) != 1 or not self._is_real(value(rows)) or value(rows).dim() != self._like.dim():
            return None
        index, shape, arguments = others[0], [*value(rows).shape], list[Any](node.args)
        if value(index).dtype not in LABEL_TYPES or value(index).device != self._like.device:
            return None
        if name == "gather":
            shape[dim] = self._like.shape[dim]
            is_rows = arguments[1] % len(shape) == dim and {*varying_dims(index)} <= {dim}
            return (
                Read(rows, self._build.vector(index, dim))
                if is_rows and is_same(shape, self._like.shape)
                else None
            )
        places = (
            [0] if name == "embedding" else [at for at, own in enumerate(arguments[1]) if own is not None]
        )
        return (
            Read(rows, self._build.vector(index, 0)) if places == [dim] and value(index).dim() == 1 else None
        )


def gathers_behind(source: Node) -> list[Node]:
    """Return the gathers of a sum's terms that outgrow their operands, and that only such steps read."""
    found, seen, pending = [], set[Node](), [source]
    while pending and len(seen) <= MOST_STEPS:
        node, own = pending[-1], value(pending.pop())
        if node in seen or not isinstance(own, torch.Tensor) or not is_same(own.shape, value(source).shape):
            continue
        seen.add(node)
        if name_of(node) in STEPS:
            pending += node.all_input_nodes
        elif name_of(node) in GATHERS and all(name_of(user) in STEPS for user in node.users):
            is_larger = example_size(own.numel()) > example_size(value(node.all_input_nodes[0]).numel())
            found += [node] * is_larger
    return found


class GraphTape(UserTape):
    def is_literal(self, number: Any) -> bool:
        return True


def _applied(tape: GraphTape, name: str, arguments: list[Any]) -> Any:
    if name in COPIES:
        return arguments[0]
    name, arguments = ("clamp_min", [*arguments, 0]) if name == "relu" else (LOGIC.get(name, name), arguments)
    return tracing.call(tape, name, tuple(arguments), {})


def _rounded(number: Any, dtype: torch.dtype) -> Any:
    return torch.tensor(number, dtype=dtype, device="cpu").item() if type(number) in (int, float) else number


def _number_in(node: Node) -> Any:
    """Return the one value of a constant tensor."""
    is_constant = name_of(node) == "full" and not isinstance(node.args[1], Node)
    return _rounded(node.args[1], value(node).dtype) if is_constant else None

"""What a typed reduction's shapes and strides come to. Each mapping's subclass writes the result."""

from collections.abc import Callable, Sequence
from operator import itemgetter, or_
from typing import Any, TypeVar

from torch import Tensor

from cute_vsum.ir import Extras, factored
from cute_vsum.plan.layout import broadcast, contiguous_strides
from cute_vsum.runtime import checks, memory
from cute_vsum.runtime.typed import TypedReduction
from cute_vsum.support import Tensors

Value = TypeVar("Value")
# For each tensor its position, the bytes of an element and those that it spans. Then the result's shape and
# strides.
Geometry = tuple[list[tuple[int, int, int]], tuple[int, ...], tuple[int, ...]]


class Layout:
    long_list: tuple[Any, ...] = ()  # the extents' sizes and spans as arrays, where a loop would be too slow

    def __init__(self, typed: TypedReduction, tensors: Tensors, out: Tensor | None, size: Any) -> None:
        self.typed = typed
        # Once it is known, what `write` does for aligned tensors: a launch, and its last arguments.
        self.usual: tuple[Callable[[list[Any]], None], tuple[int, ...]] | None = None
        self.shape = checks.check_shapes(typed.reduction, tensors, out, size)
        self.strides = contiguous_strides(self.shape) if out is None else out.stride()
        extents = [(at, own.element_size(), memory.reach_of(own)) for at, own in enumerate(tensors)]
        self.geometry: Geometry = extents, self.shape, self.strides
        if out is not None:
            self.out_extent = out.element_size(), memory.reach_of(out)
            if not typed.is_update:
                memory.check_distinct_elements(out)

    def _walk(self, operands: Tensors) -> tuple[Sequence[int], list[Sequence[int]]]:
        """Return the positions' shape and each operand's strides. A gathered one's are those of its row 0."""
        term, ndim = self.typed.problem.term, operands[0].dim()
        strides: list[Any] = [broadcast(own.shape, own.stride(), ndim) for own in operands]
        self.gathers: tuple[int, ...] = ()  # `arguments.Data.gathers`, flattened
        self._row_strides = [0] * len(operands)  # in bytes
        if not term.gathers:
            return operands[0].shape, strides
        term = factored(self.typed.reduction.term)
        for dim, index, _, gathered in term.gathers:
            strides[index] = [strides[index][-1] * (own == dim) for own in range(-ndim, 0)]
            for own in gathered:
                self._row_strides[own] = strides[own][dim] * operands[own].element_size()
                strides[own] = [stride * (at != dim) for at, stride in enumerate(strides[own], -ndim)]
            self.gathers += (operands[gathered[0]].shape[dim], *(self._row_strides[own] for own in gathered))
        self.named_rows = max(operands[gather.operands[0]].shape[gather.dim] for gather in term.gathers)
        return checks.shapes_as_read(term, [own.shape for own in operands])[0], strides

    def _phases(self, addresses: Sequence[int]) -> list[int]:
        """Return addresses that are no better aligned than those of any gathered row."""
        return list(map(or_, addresses, self._row_strides))

    def write(self, addresses: list[Any], bits: int, extras: Extras, tensors: Tensors, out: Tensor) -> None:
        """Take the addresses of the tensors, of the result and of its auxiliaries, and use the list up.

        The memory has been checked. `bits` has those that are set in any address of a given tensor.
        """
        raise NotImplementedError


def picker(positions: list[int]) -> Callable[[Sequence[Value]], Sequence[Value]]:
    """Return a quick way to take some entries of a sequence, as a sequence even if they are one or none."""
    first = positions[0] if positions else 0
    if positions == list(range(first, first + len(positions))):
        return itemgetter(slice(first, first + len(positions)))
    return itemgetter(*positions)

"""The inputs of a user's function, as the first operands of a sum."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from cute_vsum import sharding
from cute_vsum.api.jagged import is_jagged
from cute_vsum.ir import Expression
from cute_vsum.ops.tracing import trace
from cute_vsum.runtime import checks

Inputs: TypeAlias = Tensor | tuple[Tensor, ...]

MOST_INPUTS = 8
NAMES = tuple(f"tensor[{position}]" for position in range(MOST_INPUTS))
LONE: tuple[str, ...] = ("tensor",)
POSITIONS = tuple(range(MOST_INPUTS))


def traced(function: Callable[..., Any], given: Any) -> tuple[list[Tensor], tuple[str, ...], Expression, Any]:
    """Return the operands, their names, the formula and its numbers."""
    if not isinstance(given, (tuple, list)):
        return [given], LONE, *trace(function, (given,))
    if not 0 < (count := len(given)) <= MOST_INPUTS:
        raise ValueError(
            f"a transform takes 1 to {MOST_INPUTS} tensors, not {count}; combine some of them first"
        )
    are_alike = True
    for position, tensor in enumerate(given):
        if (type(tensor) is not Tensor or tensor.is_nested) and not is_jagged(tensor):
            checks.check_tensor(tensor, NAMES[position])
        are_alike = are_alike and (not position or tensor.shape == given[0].shape)
    tensors, names, slots = (list(given), NAMES[:count], POSITIONS[:count]) if are_alike else _arranged(given)
    return tensors, names, *trace(function, tensors, slots)


def _arranged(given: Sequence[Tensor]) -> tuple[list[Tensor], tuple[str, ...], tuple[int, ...]]:
    """A sum has its first operand's shape, and is planned by its strides. Also return each input's slot."""
    count, shape = len(given), _broadcast([tensor.shape for tensor in given])
    for first in range(count):
        if tuple(given[first].shape) == shape:
            order = [first, *POSITIONS[:first], *POSITIONS[first + 1 : count]]
            slots = tuple([order.index(position) for position in range(count)])
            return [given[own] for own in order], tuple([NAMES[own] for own in order]), slots
    # A view that the formula never reads gives the shape. The input itself would get a gradient that large.
    first = 0
    for position, tensor in enumerate(given):
        if tensor.is_nested or (tuple(tensor.shape[-1:]) == shape[-1:] and not given[first].is_nested):
            first = position
    whole = sharding.expanded(given[first].detach(), shape)
    return [whole, *given], (NAMES[first], *NAMES[:count]), tuple(range(1, count + 1))


def _broadcast(shapes: list[torch.Size]) -> tuple[int, ...]:
    found = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if found[dim] == 1:
                found[dim] = shape[dim]
            elif shape[dim] != 1 and shape[dim] != found[dim]:
                raise ValueError(
                    f"the inputs have the shapes {[tuple(own) for own in shapes]}, which do not broadcast; "
                    "dimensions are matched from the last, so unsqueeze those that lack some"
                )
    return tuple(found)

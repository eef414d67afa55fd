"""`index_put` with `accumulate`, as an update of its first tensor."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from math import prod

import torch
from torch import Tensor

from cute_vsum.overriding import rules
from cute_vsum.overriding.rows import Update, update_at, update_rows
from cute_vsum.overriding.rules import INEXACT, NO_SUM, Attempt, Reason
from cute_vsum.runtime.sorting import wrapped
from cute_vsum.runtime.torch_types import LABEL_TYPES

Indices = list[Tensor | None]

FROM_EITHER_END = Update(negatives="wrapped")


def why_not_index_put(
    precision: str,
    tensor: Tensor,
    indices: Indices,
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Reason:
    """A mask's positions are counted, which waits for the GPU, as torch does."""
    if not (accumulate and rules.is_inexact(tensor) and tensor.numel() and values.numel()):
        return NO_SUM
    if tensor.dtype not in INEXACT:
        return f"the type is {tensor.dtype}"
    is_scalar = values.is_cpu and not values.dim() and values.dtype is tensor.dtype
    if not is_scalar and (reason := rules.why_not_alike(tensor, values)):
        return reason
    shapes: dict[int, Sequence[int]] = {}
    for dims, index in _by_dims(indices):
        if not (index.is_cpu or index.device == tensor.device):
            return "an index is on another device"
        if index.dtype is torch.bool:
            if not dims or index.shape != tensor.shape[dims.start : dims.stop]:
                return "a mask does not have the shape of its dimensions"
        elif index.dtype not in LABEL_TYPES:
            return "the index is neither int32 nor int64"
        # Not `count_nonzero`, which calls `sum` and so the override.
        shapes |= dict.fromkeys(dims, (len(index.nonzero()),) if index.dtype is torch.bool else index.shape)
    if not shapes or len(indices) > tensor.dim() or max(shapes) >= tensor.dim():
        return "there are no indices, or too many"
    if (shape := _broadcast(shapes.values())) is None:
        return "the indices do not broadcast"
    _, whole = _values_shape(tensor, list(shapes), shape)
    if 0 in shape:
        return NO_SUM
    if prod(whole) > rules.MOST_TERMS:
        return "there are too many elements"
    return None if _broadcast((values.shape, whole)) == whole else "the values do not broadcast"


def index_put(
    attempt: Attempt,
    tensor: Tensor,
    indices: Indices,
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Tensor:
    positions: dict[int, Tensor] = {}
    for dims, index in _by_dims(indices):
        index = index.to(tensor.device)
        positions.update(
            zip(dims, index.nonzero().unbind(1) if index.dtype is torch.bool else [index], strict=True)
        )
    shape = _broadcast(index.shape for index in positions.values()) or ()
    start, whole = _values_shape(tensor, list(positions), shape)
    values = values.to(tensor.device)
    values = values if values.shape == whole else values.expand(whole)
    if len(positions) == len(shape) == 1:  # the usual call, as in `tensor[:, index]`
        update_rows(attempt, tensor, start, positions[start], values, FROM_EITHER_END)
    else:
        values = values.movedim(tuple(range(start, start + len(shape))), tuple(range(len(shape))))
        update_at(
            attempt, tensor, {dim: wrapped(own, tensor.shape[dim]) for dim, own in positions.items()}, values
        )
    return tensor


def _by_dims(indices: Indices) -> Iterator[tuple[range, Tensor]]:
    """Give each index with the dimensions that it stands for: a mask's may be several."""
    dim = 0
    for index in indices:
        count = index.dim() if index is not None and index.dtype is torch.bool else 1
        if index is not None:
            yield range(dim, dim + count), index
        dim += count


def _values_shape(tensor: Tensor, dims: list[int], shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """Return where the indices' shape stands in it too: in their place if they are neighbours, or first."""
    start = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    others = [extent for dim, extent in enumerate(tensor.shape) if dim not in dims]
    return start, (*others[:start], *shape, *others[start:])


def _broadcast(shapes: Iterable[Sequence[int]]) -> tuple[int, ...] | None:
    """Torch's function would raise where this returns None, and takes ten times as long."""
    choices = [set(extents) - {1} for extents in zip_longest(*map(reversed, shapes), fillvalue=1)]
    return (
        None
        if any(len(own) > 1 for own in choices)
        else tuple([max(own, default=1) for own in choices[::-1]])
    )

"""`index_add`, `index_reduce`, `scatter_add` and `scatter_reduce`, as updates of their first tensor."""

from functools import lru_cache
from operator import gt
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir.mappings import Shape
from cute_vsum.overriding import rules
from cute_vsum.overriding.rows import ADD, Update, update_at, update_rows
from cute_vsum.overriding.rules import INEXACT, NO_SUM, Attempt, Reason
from cute_vsum.runtime.torch_types import FLOATS

VECTOR = (1,)  # the shape that torch takes a 0-d tensor to have


def why_not_index_add(
    precision: str, tensor: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1
) -> Reason:
    if reason := _why_not_operands(tensor, dim, index, source, INEXACT):
        return reason
    if index.dim() > 1 or source.dim() != tensor.dim():
        return "the numbers of dimensions differ"
    shape = [*(tensor.shape or VECTOR)]
    shape[dim] = index.numel()
    if [*(source.shape or VECTOR)] != shape:
        return "the shapes do not match"
    return None if alpha == 1 else rules.why_not_scalar(alpha, tensor.dtype)


def index_add(
    attempt: Attempt,
    tensor: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    how: Update = ADD,
    *,
    alpha: complex = 1,
) -> Tensor:
    if alpha != 1:  # torch rounds it to the tensor's type, and then each product
        source = source * torch.tensor(alpha, dtype=tensor.dtype, device="cpu").item()
    target, source = (tensor, source) if tensor.dim() else (tensor.view(1), source.view(1))
    update_rows(attempt, target, dim % target.dim(), index if index.dim() else index.view(1), source, how)
    return tensor


def why_not_index_reduce(
    precision: str,
    tensor: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Reason:
    if reduce != "mean":
        return NO_SUM
    return why_not_index_add(precision, tensor, dim, index, source) or rules.why_not_terms(source, FLOATS)


def index_reduce(
    attempt: Attempt,
    tensor: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    return index_add(attempt, tensor, dim, index, source, Update(True, include_self))


def why_not_scatter(
    precision: str,
    tensor: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Reason:
    if reduce != "sum" and reduce != "mean":
        return NO_SUM
    if reason := _why_not_operands(
        tensor, dim, index, source, INEXACT if reduce == "sum" or tensor.is_cpu else FLOATS
    ):
        return reason
    return _why_not_shapes(tensor.shape or VECTOR, index.shape or VECTOR, source.shape or VECTOR, dim)


@lru_cache(256)
def _why_not_shapes(tensor: Shape, index: Shape, source: Shape, dim: int) -> Reason:
    if not len(tensor) == len(index) == len(source):
        return "the numbers of dimensions differ"
    room = [*tensor]
    room[dim] = index[dim]
    is_larger = any(map(gt, index, room)) or any(map(gt, index, source))
    return "the index is larger than a tensor" if is_larger else None


def scatter(
    attempt: Attempt,
    tensor: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Tensor:
    """Dimensions along which the index was expanded stay whole, as the columns of rows."""
    how = ADD if reduce == "sum" and include_self else Update(reduce == "mean", include_self)
    target = tensor
    if not (tensor.dim() and index.dim() and source.dim()):
        target, index, source = torch.atleast_1d(tensor, index, source)
    reach, dim = index.shape, dim % index.dim()
    reached, dims, unexpanded = _scatter_views(target.shape, reach, index.stride(), dim)
    # Only the corners that the index covers take part.
    if source.shape != reach:
        source = source.as_strided(reach, source.stride())
    if reached:
        target = target.as_strided(reached, target.stride())
    if unexpanded:
        index = index.as_strided(*unexpanded)
    if len(dims) == 1:
        update_rows(attempt, target, dim, index, source, how)
    else:
        positions = {own: index if own == dim else None for own in dims}
        update_at(attempt, target, positions, source.movedim(dims, list(range(len(dims)))), how)
    return tensor


@lru_cache(256)
def _scatter_views(target: Shape, index: Shape, strides: Shape, dim: int) -> tuple[Any, list[int], Any]:
    """Return any smaller shape of the target; the index's own dimensions; and any view of just those."""
    reached = (*index[:dim], target[dim], *index[dim + 1 :])
    dims = [own for own, extent in enumerate(index) if own == dim or (strides[own] and extent > 1)]
    view = [index[own] for own in dims], [strides[own] for own in dims]
    return reached != target and reached, dims, len(dims) < len(index) and view


def _why_not_operands(
    tensor: Tensor, dim: int, index: Tensor, source: Tensor, types: frozenset[torch.dtype]
) -> Reason:
    if not (rules.is_inexact(tensor) and tensor.numel() and index.numel()):
        return NO_SUM
    ndim = tensor.dim() or 1
    if not -ndim <= dim < ndim:
        return "the dimension is out of range"
    return (
        rules.why_not_alike(tensor, source)
        or rules.why_not_terms(source, types)
        or rules.why_not_index(index, tensor)
    )

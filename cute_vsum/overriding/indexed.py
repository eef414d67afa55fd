"""`index_add`, `scatter_add`, `scatter_reduce` and `index_put`: each checks a call and returns its update."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_vsum.ir import Reduction, resolved
from cute_vsum.overriding import rules
from cute_vsum.overriding.forms import Update
from cute_vsum.overriding.kept_sorts import sorts_of
from cute_vsum.overriding.rows import by_index, update_at, update_rows
from cute_vsum.overriding.rules import FLOATS, INEXACT, require, require_type
from cute_vsum.runtime.checks import LABEL_TYPES
from cute_vsum.runtime.sorting import wrapped


def index_add(
    precision: str, tensor: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1
) -> Update | None:
    if not _has_sums(tensor, index):
        return None
    dim = _check_operands(tensor, dim, index, source)
    require(index.dim() <= 1 and source.dim() == tensor.dim(), "the numbers of dimensions differ")
    index, source, shape = _with_a_dim(index), _with_a_dim(source), _with_a_dim(tensor).shape
    require(source.shape == (*shape[:dim], index.shape[0], *shape[dim + 1 :]), "the shapes do not match")
    if alpha != 1:
        rules.require_scalar(alpha, tensor.dtype)
        source = source * alpha
    how, sorts = by_index(precision, initial=True), sorts_of(index, index.shape[0], shape[dim])
    return lambda target: update_rows(_with_a_dim(target), dim, index, source, how, sorts)


def scatter_add(precision: str, tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Update | None:
    return scatter_reduce(precision, tensor, dim, index, source, "sum")


def scatter_reduce(
    precision: str,
    tensor: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Update | None:
    if reduce not in ("sum", "mean") or not _has_sums(tensor, index):
        return None
    if reduce == "mean" and tensor.is_cuda:
        require_type(tensor.dtype, FLOATS)
    dim = _check_operands(tensor, dim, index, source)
    index, source, shape = _with_a_dim(index), _with_a_dim(source), _with_a_dim(tensor).shape
    require(index.dim() == source.dim() == len(shape), "the numbers of dimensions differ")
    # Only the corners that the index covers take part.
    reached = (*index.shape[:dim], shape[dim], *index.shape[dim + 1 :])
    source = _corner(source, index.shape)
    how, sorts = by_index(precision, reduce, include_self), sorts_of(index, index.shape[dim], shape[dim])
    return lambda target: _scatter(_corner(_with_a_dim(target), reached), dim, index, source, how, sorts)


def index_put(
    precision: str,
    tensor: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Update | None:
    if not (accumulate and _has_sums(tensor, values)):
        return None
    require_type(tensor.dtype, INEXACT)
    if values.dim() == 0 and values.is_cpu:
        values = values.to(tensor.device)
    rules.require_alike(tensor, values)
    if (index := _only_vector(tensor, indices)) is not None:
        dim = len(indices) - 1
        shape = (*tensor.shape[:dim], index.numel(), *tensor.shape[dim + 1 :])
        source = values if values.shape == shape else values.expand(shape)
        how = by_index(precision, initial=True, negatives="wrapped")
        return lambda target: update_rows(target, dim, index, source, how)

    by_dim = _positions_by_dim(tensor, indices)
    dims, positions = list(by_dim), torch.broadcast_tensors(*by_dim.values())
    if not positions[0].numel():
        return None

    # The indices' shape stands where their dimensions stood if those are neighbours, and otherwise first.
    ndim, start = positions[0].dim(), dims[0] if dims[-1] - dims[0] < len(dims) else 0
    others = [extent for dim, extent in enumerate(tensor.shape) if dim not in by_dim]
    values = values.expand([*others[:start], *positions[0].shape, *others[start:]])
    values = values.movedim(tuple(range(start, start + ndim)), tuple(range(ndim)))
    return partial(
        update_at, dims=dims, positions=positions, source=values, how=by_index(precision, initial=True)
    )


def _only_vector(tensor: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    """Find a lone vector, as in `tensor[:, index]`: the usual call, which needs none of the general views."""
    if not 0 < len(indices) <= tensor.dim():
        return None
    *earlier, index = indices
    if index is None or any(other is not None for other in earlier):
        return None
    is_usual = index.dim() == 1 and index.numel() and index.dtype in LABEL_TYPES
    return index if is_usual and index.device == tensor.device else None


def _positions_by_dim(tensor: Tensor, indices: list[Tensor | None]) -> dict[int, Tensor]:
    """Turn masks into positions, and count negative positions from the end."""
    by_dim: dict[int, Tensor] = {}
    dim = 0
    for index in indices:
        if index is None:
            dim += 1
            continue
        require(index.is_cpu or index.device == tensor.device, "an index is on another device")
        index = index.to(tensor.device)
        if index.dtype == torch.bool:
            fits = index.dim() > 0 and index.shape == tensor.shape[dim : dim + index.dim()]
            require(fits, "a mask does not have the shape of its dimensions")
            by_dim.update(enumerate(index.nonzero().unbind(1), dim))
            dim += index.dim()
        else:
            rules.require_index(index, tensor)
            by_dim[dim] = wrapped(index, tensor.shape[dim])
            dim += 1
    require(bool(by_dim) and dim <= tensor.dim(), "there are no indices, or too many")
    return by_dim


def _scatter(target: Tensor, dim: int, index: Tensor, source: Tensor, how: Reduction, sorts: Any) -> None:
    """Dimensions along which the index was expanded stay whole, as the columns of rows."""
    dims = [d for d in range(index.dim()) if d == dim or (index.stride(d) and index.shape[d] > 1)]
    if len(dims) < index.dim():  # a needless view would have its own version, and so undo a kept sort
        index = index.as_strided([index.shape[d] for d in dims], [index.stride(d) for d in dims])
    if len(dims) == 1:
        return update_rows(target, dim, index, source, how, sorts)
    grid = torch.meshgrid(*(torch.arange(n, device=index.device) for n in index.shape), indexing="ij")
    positions = [index if d == dim else own for d, own in zip(dims, grid, strict=True)]
    update_at(target, dims, positions, source.movedim(dims, list(range(len(dims)))), how, sorts)


def _has_sums(tensor: Tensor, terms: Tensor) -> bool:
    return rules.is_inexact(tensor) and tensor.numel() > 0 and terms.numel() > 0


def _check_operands(tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> int:
    """Return `dim`, counted from the front."""
    require_type(tensor.dtype, INEXACT)
    rules.require_alike(tensor, source)
    rules.require_index(index, tensor)
    return (resolved((dim,), tensor.dim()) or (0,))[0]


def _with_a_dim(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() else tensor.view(1)


def _corner(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    corner = tensor[tuple(map(slice, shape))]
    require(corner.shape == shape, "the index is larger than a tensor")
    return corner

"""Combines rows into a tensor by index, in place. An index out of range fails."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cute_vsum.overriding.by_index import sum_groups
from cute_vsum.overriding.kept_sorts import Sorts
from cute_vsum.plan.tuning import MIB
from cute_vsum.runtime.options import Grouping
from cute_vsum.runtime.sorting import wrapped

# A pass over all of a target costs more than picking out the rows that change, once it has this many bytes
# and this many rows for each row of the source.
SPARSE_TARGET_BYTES = 64 * MIB
SPARSE_TARGET_RATIO = 8


class Combination(NamedTuple):
    precision: str
    sink: str = "total"  # or "mean"
    includes_target: bool = True  # otherwise a row that the index names is replaced
    kept_sorts: Sorts | None = None
    negatives: str = "refused"  # or, if the target is included, "wrapped"


def update_rows(target: Tensor, dim: int, index: Tensor, source: Tensor, how: Combination) -> None:
    """Combine `source`'s row i along `dim` into `target`'s row `index[i]`."""
    if target.nbytes < SPARSE_TARGET_BYTES or target.shape[dim] < SPARSE_TARGET_RATIO * index.shape[0]:
        return _update_all(target, dim, index, source, how)
    if how.negatives == "wrapped":
        index, how = wrapped(index, target.shape[dim]), how._replace(negatives="refused")
    # Counting the distinct rows would wait for the GPU. So a row that is named twice is picked twice, its
    # first copy is updated, and that one is written back twice.
    named = index.sort().values
    firsts = torch.searchsorted(named, index.contiguous())
    picked = target.index_select(dim, named)
    _update_all(picked, dim, firsts, source, how)
    target.index_copy_(dim, index.long(), picked.index_select(dim, firsts))


def update_at(
    target: Tensor, dims: Sequence[int], positions: Sequence[Tensor], source: Tensor, how: Combination
) -> None:
    """As `update_rows`, with a position along each of `dims`. Their one shape leads `source`'s."""
    target = target.movedim(tuple(dims), tuple(range(len(dims))))
    index = positions[0]
    if len(dims) > 1:
        index = index.long().clamp(-1, target.shape[0])  # so that no product wraps into range
        for position, extent in zip(map(Tensor.long, positions[1:]), target.shape[1:], strict=False):
            is_outside = (position < 0) | (position >= extent)
            index = position.add(index, alpha=extent).masked_fill_(is_outside, -1)
    rows = target.flatten(0, len(dims) - 1)
    update_rows(rows, 0, index.reshape(-1), source.reshape(index.numel(), *rows.shape[1:]), how)
    if rows.data_ptr() != target.data_ptr():  # no view could join the dimensions
        target.copy_(rows.view(target.shape))


def _update_all(target: Tensor, dim: int, index: Tensor, source: Tensor, how: Combination) -> None:
    size = target.shape[dim]
    if not how.includes_target:
        results = _sum_by(index, size, source, dim, how)
        is_named = index.new_zeros(size, dtype=torch.bool).index_fill_(0, index.long(), True)
        torch.where(is_named.view(-1, *[1] * (target.dim() - dim - 1)), results, target, out=target)
    elif how.precision == "exact" or how.sink == "mean":
        # To be rounded once, the target's own rows must be among the terms.
        index = torch.cat([torch.arange(size, device=index.device), index])
        target.copy_(_sum_by(index, size, torch.cat([target, source], dim), dim, how))
    else:
        _parts(target).add_(_parts(_sum_by(index, size, source, dim, how)))


def _parts(tensor: Tensor) -> Tensor:
    """A complex `add_` multiplies by 1 first, and so turns an infinite part's fellow into NaN."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _sum_by(index: Tensor, size: int, rows: Tensor, dim: int, how: Combination) -> Tensor:
    by = Grouping(index, size, how.kept_sorts, negatives=how.negatives)
    return sum_groups(rows, dim, by, how.precision, how.sink)

"""Combines rows into a tensor by index, in place. An index out of range fails."""

from collections.abc import Sequence
from functools import lru_cache
from math import nan
from typing import Any

import torch
from torch import Tensor

from cute_vsum import runtime
from cute_vsum.ir import MEAN, ROUND, Extras, Grouped, Reduction
from cute_vsum.overriding.rules import described
from cute_vsum.plan.tuning import MIB
from cute_vsum.runtime.checks import NAMES
from cute_vsum.runtime.sorting import wrapped

# A pass over all of a target costs more than picking out the rows that change, once it has this many bytes
# and this many rows for each row of the source.
SPARSE_TARGET_BYTES = 64 * MIB
SPARSE_TARGET_RATIO = 8


def by_index(
    precision: str, reduce: str = "sum", initial: bool = False, negatives: str = "refused"
) -> Reduction:
    """Without `initial`, a row that the index names is replaced, and `negatives` cannot be "wrapped"."""
    epilogue = MEAN if reduce == "mean" else ROUND
    return described(Grouped(negatives=negatives), initial=initial, epilogue=epilogue, precision=precision)


def update_rows(
    target: Tensor, dim: int, index: Tensor, source: Tensor, how: Reduction, sorts: Any = None
) -> None:
    """Combine `source`'s row i along `dim` into `target`'s row `index[i]`."""
    if target.nbytes < SPARSE_TARGET_BYTES or target.shape[dim] < SPARSE_TARGET_RATIO * index.shape[0]:
        return _update_all(target, dim, index, source, how, sorts)
    if how.mapping == Grouped(negatives="wrapped"):
        index, how = wrapped(index, target.shape[dim]), how.replaced(Grouped(negatives="refused"))
    # Counting the distinct rows would wait for the GPU. So a row that is named twice is picked twice, its
    # first copy is updated, and that one is written back twice.
    named = index.sort().values
    firsts = torch.searchsorted(named, index.contiguous())
    picked = target.index_select(dim, named)
    _update_all(picked, dim, firsts, source, how, sorts)
    target.index_copy_(dim, index.long(), picked.index_select(dim, firsts))


def update_at(
    target: Tensor,
    dims: Sequence[int],
    positions: Sequence[Tensor],
    source: Tensor,
    how: Reduction,
    sorts: Any = None,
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
    update_rows(rows, 0, index.reshape(-1), source.reshape(index.numel(), *rows.shape[1:]), how, sorts)
    if rows.data_ptr() != target.data_ptr():  # no view could join the dimensions
        target.copy_(rows.view(target.shape))


def _update_all(target: Tensor, dim: int, index: Tensor, source: Tensor, how: Reduction, sorts: Any) -> None:
    extras = Extras((nan,) * how.epilogue.numbers, size := target.shape[dim], sorts)
    if not how.initial:
        results = sum_by(index, source, dim, how, extras)
        is_named = index.new_zeros(size, dtype=torch.bool).index_fill_(0, index.long(), True)
        torch.where(is_named.view(-1, *[1] * (target.dim() - dim - 1)), results, target, out=target)
    elif how.precision == "exact" or how.epilogue.divides:
        # To be rounded once, the target's own rows must be among the terms.
        index = torch.cat([torch.arange(size, device=index.device), index])
        target.copy_(sum_by(index, torch.cat([target, source], dim), dim, how, extras))
    else:
        _parts(target).add_(_parts(sum_by(index, source, dim, how, extras)))


def _parts(tensor: Tensor) -> Tensor:
    """A complex `add_` multiplies by 1 first, and so turns an infinite part's fellow into NaN."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def sum_by(labels: Tensor, rows: Tensor, dim: int, how: Reduction, extras: Extras) -> Tensor:
    """Return a new tensor of the rows' type. It starts from zero, since no kernel takes an initial float."""
    return runtime.run(_along(how, dim, rows.dtype), (rows, labels), None, extras)[0]


@lru_cache(256)
def _along(how: Any, dim: int, dtype: torch.dtype) -> Any:
    return how._replace(mapping=how.mapping._replace(dims=(dim,)), initial=False, result=NAMES[dtype])

"""Calls the runtime's sums by groups, with torch's meaning of an index."""

import torch
from torch import Tensor

from cute_vsum.overriding import kept_sorts
from cute_vsum.runtime import groups, sorting
from cute_vsum.runtime.options import Grouping, Options


def sum_groups(
    source: Tensor, dim: int, by: Grouping, precision: str, sink: str = "total", empty: float | None = None
) -> Tensor:
    options = Options((dim,), False, source.dtype, precision, sink=sink, empty=empty, form="groups", by=by)
    return groups.run(options, (source,))[0]


def without_negatives(index: Tensor) -> Tensor:
    """The runtime skips a negative index where torch fails, so make it one that is too large."""
    return index.clamp(min=-1).bitwise_and_(torch.iinfo(index.dtype).max)


def sum_by_index(source: Tensor, dim: int, index: Tensor, size: int, precision: str, sink: str) -> Tensor:
    if not kept_sorts.are_worthwhile(source, index.shape[0], size):
        return sum_groups(source, dim, Grouping(without_negatives(index), size), precision, sink)
    return kept_sorts.use(
        index,
        size,
        lambda: sorting.sort(without_negatives(index), size),
        lambda order: sum_groups(source, dim, Grouping(index, size, sorted=order), precision, sink),
    )

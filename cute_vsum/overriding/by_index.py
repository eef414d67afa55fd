"""Calls the runtime's sums by groups, with torch's meaning of an index."""

import torch
from torch import Tensor

from cute_vsum.runtime import groups
from cute_vsum.runtime.options import Grouping, Options


def sum_groups(
    source: Tensor, dim: int, by: Grouping, precision: str, sink: str = "total", empty: float | None = None
) -> Tensor:
    options = Options((dim,), False, source.dtype, precision, sink=sink, empty=empty, form="groups", by=by)
    return groups.run(options, (source,))[0]


def without_negatives(index: Tensor) -> Tensor:
    """The runtime skips a negative index where torch fails, so make it one that is too large."""
    return index.clamp(min=-1).bitwise_and_(torch.iinfo(index.dtype).max)

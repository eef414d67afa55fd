"""How addends travel: unchanged, to the rank that adds them. A rank sends as many bytes as in a ring."""

from collections.abc import Callable
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum.plan.grids import ceil_div
from cute_vsum.sharding.ranks import Group

# Takes a row from each rank, and writes their sum.
Add = Callable[[Tensor, Tensor], object]

# Torch deprecates the second name from the release that has the first.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def rows_of(tensor: Tensor, group: Group, space: Tensor | None = None) -> Tensor:
    """Cut a tensor into a chunk for each rank, and return every rank's version of this rank's chunk.

    The last chunks may be short or empty. The rows may be given a vector to lie in.
    """
    ranks, count = group.size(), tensor.numel()
    chunk = ceil_div(count, ranks)
    lengths = [min(max(count - rank * chunk, 0), chunk) for rank in range(ranks)]
    shape = ranks, lengths[group.rank()]
    rows = tensor.new_empty(shape) if space is None else space[: prod(shape)].view(shape)
    sent, sizes = tensor.resolve_conj().resolve_neg().contiguous(), [own * rows.itemsize for own in lengths]
    dist.all_to_all_single(_bytes_of(rows), _bytes_of(sent), [sizes[group.rank()]] * ranks, sizes, group)
    return rows


def all_reduce(tensor: Tensor, group: Group, add: Add) -> None:
    count, chunk = tensor.numel(), ceil_div(tensor.numel(), group.size())
    rows = rows_of(tensor, group, space := tensor.new_empty(group.size() * chunk))
    is_in_place = count == len(space) and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    own = tensor.view(-1, chunk)[group.rank()] if is_in_place else tensor.new_empty(chunk)
    add(rows, own[: rows.shape[1]])
    _all_gather(_bytes_of(tensor if is_in_place else space), _bytes_of(own), group)
    if not is_in_place:
        tensor.copy_(space[:count].view(tensor.shape))


def _bytes_of(tensor: Tensor) -> Tensor:
    """Every backend carries these, whichever types it can add."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)

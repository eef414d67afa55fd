"""How addends travel: unchanged, to the rank that adds them. A rank sends as many bytes as in a ring."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from cute_vsum.sharding.ranks import Group

# Takes a row from each rank, and writes their sum.
Add = Callable[[Tensor, Tensor], object]

# Torch deprecates the second name from the release that has the first.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def rows_of(tensor: Tensor, group: Group) -> Tensor:
    """Cut a tensor into a chunk for each rank, and return every rank's version of this rank's chunk."""
    sent = tensor.resolve_conj().resolve_neg().contiguous()
    rows = sent.new_empty(group.size(), sent.numel() // group.size())
    dist.all_to_all_single(_bytes_of(rows), _bytes_of(sent), group=group)
    return rows


def all_reduce(tensor: Tensor, group: Group, add: Add) -> None:
    count, ranks = tensor.numel(), group.size()
    is_ready = tensor.is_contiguous() and not (count % ranks or tensor.is_conj() or tensor.is_neg())
    chunks = tensor.view(ranks, count // ranks) if is_ready else tensor.new_empty(ranks, -(-count // ranks))
    if not is_ready:
        unpadded = chunks.view(-1)[:count].view(tensor.shape).copy_(tensor)
        _bytes_of(chunks)[tensor.nbytes :].zero_()
    add(rows_of(chunks, group), own := chunks[group.rank()])
    _all_gather(_bytes_of(chunks), _bytes_of(own), group=group)
    if not is_ready:
        tensor.copy_(unpadded)


def _bytes_of(tensor: Tensor) -> Tensor:
    """Every backend carries these, whichever types it can add."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)

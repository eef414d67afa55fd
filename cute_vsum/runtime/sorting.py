"""Turns an index into offsets and an order of the rows, and keeps those up to date."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum import launcher
from cute_vsum.device import streams
from cute_vsum.plan.groups import Labels
from cute_vsum.plan.sort import MOST_SORTED, can_sort, row_bits
from cute_vsum.runtime import memory
from cute_vsum.runtime.checks import NAMES

MAX_KEPT_SORTS = 8  # for one index


class Request(NamedTuple):
    """What a sort depends on, beside the values of its index."""

    rows: int
    groups: int
    negatives: str = "skipped"
    is_sparse: bool = False


class Sorted(NamedTuple):
    """Rows of no group come first. The offsets end at the last row unless an index is out of range."""

    order: Tensor  # int64: the rows, group by group; from a GPU, as the words of `plan.sort`
    offsets: Tensor  # int32


class Kept(NamedTuple):
    sorted: Sorted
    copy: Tensor  # shows any change to the index, even one that torch does not count


def sort(index: Tensor, request: Request, copy: Tensor | None = None) -> Sorted:
    if not index.is_cuda:
        return _sort_with_torch(index, request)
    rows, groups, negatives, is_sparse = request
    allocate = launcher.allocator_for(index.get_device())
    order = allocate((rows,), (1,), torch.int64)
    offsets = allocate((1 + (rows if is_sparse else groups),), (1,), torch.int32)
    copied = 0 if copy is None else copy.data_ptr()
    launcher.sort_index(described(index, negatives), groups, is_sparse, order, offsets, copied)
    return Sorted(order, offsets)


def plain_sort(index: Tensor, groups: int) -> Sorted:
    """Return dense offsets, and an order with nothing but the rows."""
    request = Request(len(index), groups)
    if not (index.is_cuda and can_sort(request.rows, groups, False)):
        return _sort_with_torch(index, request)
    order, offsets = sort(index.resolve_neg(), request)
    return Sorted(order.bitwise_and_(2 ** row_bits(groups) - 1), offsets)


def kept_sort(index: Tensor, request: Request, kept: dict[Any, Kept]) -> Sorted:
    """A sort serves the stream that made it, or one capture on it. So every replay of a graph sorts anew."""
    place = streams.current_place(index.get_device()) if index.is_cuda else ()
    if place is None or request.groups > MOST_SORTED:  # the copy has 32 bits for a key
        return sort(index, request)
    known = kept.get((place, request))
    if known is not None and _refresh(known, index, request):
        return known.sorted
    if len(kept) >= MAX_KEPT_SORTS:
        kept.clear()
    if index.is_cuda:
        copy = launcher.allocator_for(index.get_device())((request.rows,), (1,), torch.int32)
    else:
        copy = index.clone()
    kept[place, request] = new = Kept(sort(index, request, copy), copy)
    return new.sorted


def described(labels: Tensor, negatives: str = "skipped") -> Labels:
    return Labels(memory.address_of(labels), labels.stride(0), NAMES[labels.dtype], negatives)


def wrapped(index: Tensor, size: int) -> Tensor:
    """Count negative entries from the end. One that lies before the start stays negative."""
    return index.long().add(index < 0, alpha=size)


def _sort_with_torch(index: Tensor, request: Request) -> Sorted:
    _, groups, negatives, _ = request
    keys = (wrapped(index, groups) if negatives == "wrapped" else index.long()).clamp(-1, groups)
    keys, order = torch.sort(keys if negatives == "skipped" else keys.where(keys >= 0, groups), stable=True)
    return Sorted(
        order, torch.searchsorted(keys, torch.arange(groups + 1, device=keys.device), out_int32=True)
    )


def _refresh(known: Kept, index: Tensor, request: Request) -> bool:
    """Tell whether a kept sort can be used. A GPU finds out by itself if it must sort again, and does."""
    if not index.is_cuda:
        return torch.equal(known.copy, index)
    _, groups, negatives, is_sparse = request
    labels = described(index, negatives)
    launcher.sort_index(labels, groups, is_sparse, *known.sorted, known.copy.data_ptr(), was_kept=True)
    return True

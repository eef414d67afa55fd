"""Turns an index into offsets and an order of the rows, and keeps those up to date."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum import launcher
from cute_vsum.device import streams
from cute_vsum.device.card import card_of
from cute_vsum.plan.groups import Labels, is_short_sort
from cute_vsum.runtime.checks import NAMES
from cute_vsum.runtime.options import Grouping, Sorted
from cute_vsum.runtime.recipe import allocator_of
from cute_vsum.support.torch_private import version_of

MAX_KEPT_SORTS = 8  # for one index
SEARCHED_AT_ONCE = 2**20  # groups
KEY_TYPES = torch.int8, torch.int16, torch.int32, torch.int64


class Kept(NamedTuple):
    stamp: tuple[Any, ...]  # changes with every write that torch counts
    sorted: Sorted
    copy: Tensor  # of the index that was sorted, which shows the other writes


def sort(index: Tensor, size: int) -> Sorted:
    """Rows of no group come first. The offsets end at the last row unless an index is too large."""
    allocate = allocator_of(index)
    offsets = allocate((size + 1,), (1,), torch.int32)
    if index.is_cuda and is_short_sort(len(index), size, card_of(index.get_device())):
        index, order = index.resolve_neg(), allocate((len(index),), (1,), torch.int64)
        launcher.sort_index("short_sort", described(index), order, offsets)
        return Sorted(order, offsets)
    # A radix sort makes a pass for each byte of its keys.
    key_type = next(dtype for dtype in KEY_TYPES if size < torch.iinfo(dtype).max)
    keys, order = torch.sort(
        index.clamp(-1, min(size, torch.iinfo(index.dtype).max)).to(key_type), stable=True
    )
    for first in range(0, size + 1, SEARCHED_AT_ONCE):
        part = offsets[first : first + SEARCHED_AT_ONCE]
        groups = torch.arange(first, first + len(part), dtype=key_type, device=keys.device)
        torch.searchsorted(keys, groups, out_int32=True, out=part)
    return Sorted(order, offsets)


def sorted_index(by: Grouping) -> Sorted:
    """A sort serves the stream that made it, or one capture on it. So every replay of a graph sorts anew."""
    index, kept = by.labels, by.kept_sorts
    if by.traced_sort is not None:
        return by.traced_sort
    place = streams.current_place(index.get_device()) if index.is_cuda else ()
    if kept is None or place is None or index.is_inference():  # such a tensor counts no write
        return sort(index, by.size)
    stamp, known = (version_of(index), index.shape, by.size), kept.get(place)
    if known is not None and known.stamp == stamp and _refresh(known, index.resolve_neg()):
        found: Sorted = known.sorted
        return found
    if known is not None or len(kept) >= MAX_KEPT_SORTS:
        kept.clear()
    new = sort(index, by.size)
    kept[place] = Kept(stamp, new, _copy_of(index.resolve_neg(), new))
    return new


def described(labels: Tensor) -> Labels:
    return Labels(labels.data_ptr(), labels.stride(0), NAMES[labels.dtype])


def _copy_of(index: Tensor, new: Sorted) -> Tensor:
    if not index.is_cuda:
        return index.clone()
    buckets = allocator_of(index)((len(index),), (1,), torch.int32)
    launcher.sort_index("copy_index", described(index), *new, buckets)
    return buckets


def _refresh(known: Kept, index: Tensor) -> bool:
    """Collectives and graph replays write uncounted. A GPU finds that out, and sorts again, by itself.

    Tell whether the kept sort can be used.
    """
    if not index.is_cuda:
        return torch.equal(known.copy, index)
    launcher.sort_index("refresh_sort", described(index), *known.sorted, known.copy)
    return True

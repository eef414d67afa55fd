"""Turns an index into offsets and an order of the rows, and keeps those for as long as they hold."""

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

MAX_KEPT_SORTS = 8  # for one Groups


def sort(index: Tensor, size: int) -> Sorted:
    """Rows of no group come first. The offsets end at the last row unless an index is too large."""
    if index.is_cuda and is_short_sort(len(index), size, card_of(index.get_device())):
        index, allocate = index.resolve_neg(), allocator_of(index)
        order, offsets = (allocate((count,), (1,), torch.int64) for count in (len(index), size + 1))
        launcher.sort_short(described(index), len(index), size, order, offsets)
        return Sorted(order, offsets)
    # A radix sort makes a pass for each byte of its keys.
    key_type = next(
        dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64) if _holds(dtype, size)
    )
    keys = index.clamp(-1, min(size, torch.iinfo(index.dtype).max)).to(key_type)
    keys, order = torch.sort(keys, stable=True)
    return Sorted(order, torch.searchsorted(keys, torch.arange(size + 1, dtype=key_type, device=keys.device)))


def sorted_index(by: Grouping) -> Sorted:
    """A sort serves the stream that made it, or one capture on it. So every replay of a graph sorts anew."""
    index, kept = by.labels, by.kept_sorts
    if by.sorted is not None:
        return by.sorted
    place = streams.current_place(index.get_device()) if index.is_cuda else ()
    if kept is None or place is None or index.is_inference():  # such a tensor does not count its changes
        return sort(index, by.size)
    stamp = version_of(index), index.data_ptr(), index.shape, index.stride()
    known = kept.get(place)
    if known is None or known[0] != stamp:
        if known is not None or len(kept) >= MAX_KEPT_SORTS:
            kept.clear()
        known = kept[place] = stamp, sort(index, by.size)
    return known[1]


def described(labels: Tensor) -> Labels:
    return Labels(labels.data_ptr(), labels.stride(0), NAMES[labels.dtype])


def _holds(dtype: torch.dtype, size: int) -> bool:
    return size < torch.iinfo(dtype).max

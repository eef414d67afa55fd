"""Turns an index into offsets and an order of the rows, and keeps those up to date."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum import launcher
from cute_vsum.device import streams
from cute_vsum.device.card import card_of
from cute_vsum.plan.groups import Labels
from cute_vsum.plan.sort import is_short_sort
from cute_vsum.runtime.checks import NAMES
from cute_vsum.runtime.typed import allocator_of
from cute_vsum.support.torch_private import version_of

MAX_KEPT_SORTS = 8  # for one index
SEARCHED_AT_ONCE = 2**20  # groups
KEY_TYPES = torch.int8, torch.int16, torch.int32, torch.int64


class Sorted(NamedTuple):
    order: Tensor  # int64: the rows, group by group
    offsets: Tensor  # int32


class Kept(NamedTuple):
    stamp: tuple[Any, ...]  # changes with every write that torch counts
    sorted: Sorted
    copy: Tensor  # of the index that was sorted, which shows the other writes


def sort(index: Tensor, size: int, negatives: str = "skipped") -> Sorted:
    """Rows of no group come first. The offsets end at the last row unless an index is out of range."""
    allocate = allocator_of(index)
    offsets = allocate((size + 1,), (1,), torch.int32)
    if index.is_cuda and is_short_sort(index.numel(), size, card_of(index.get_device())):
        order = allocate((index.numel(),), (1,), torch.int64)
        _launch("short_sort", index, negatives, order, offsets)
        return Sorted(order, offsets)
    # A radix sort makes a pass for each byte of its keys.
    key_type = next(dtype for dtype in KEY_TYPES if size < torch.iinfo(dtype).max)
    keys, order = torch.sort(_keys(index, size, negatives, key_type), stable=True)
    for first in range(0, size + 1, SEARCHED_AT_ONCE):
        part = offsets[first : first + SEARCHED_AT_ONCE]
        groups = torch.arange(first, first + len(part), dtype=key_type, device=keys.device)
        torch.searchsorted(keys, groups, out_int32=True, out=part)
    return Sorted(order, offsets)


def sorted_index(index: Tensor, size: int, negatives: str, kept: dict[Any, Kept] | None) -> Sorted:
    """A sort serves the stream that made it, or one capture on it. So every replay of a graph sorts anew."""
    if kept is None or index.is_inference():  # such a tensor counts no write
        return sort(index, size, negatives)
    if (place := streams.current_place(index.get_device()) if index.is_cuda else ()) is None:
        return sort(index, size, negatives)
    stamp, known = (version_of(index), index.shape, size), kept.get(place)
    if known is not None and known.stamp == stamp and _refresh(known, index, negatives):
        return known.sorted
    if known is not None or len(kept) >= MAX_KEPT_SORTS:
        kept.clear()
    new = sort(index, size, negatives)
    kept[place] = Kept(stamp, new, _copy_of(index, negatives, new))
    return new


def described(labels: Tensor, negatives: str = "skipped") -> Labels:
    return Labels(labels.data_ptr(), labels.stride(0), NAMES[labels.dtype], negatives)


def wrapped(index: Tensor, size: int) -> Tensor:
    """Count negative entries from the end. One that lies before the start stays negative."""
    return index.long().add(index < 0, alpha=size)


def _keys(index: Tensor, size: int, negatives: str, key_type: torch.dtype) -> Tensor:
    """A row of no group gets -1, and one whose index is out of range `size`."""
    index = wrapped(index, size) if negatives == "wrapped" else index
    keys = index.clamp(-1, min(size, torch.iinfo(index.dtype).max)).to(key_type)
    return keys if negatives == "skipped" else keys.masked_fill_(keys < 0, size)


def _copy_of(index: Tensor, negatives: str, new: Sorted) -> Tensor:
    if not index.is_cuda:
        return index.clone()
    buckets = allocator_of(index)((len(index),), (1,), torch.int32)
    _launch("copy_index", index, negatives, *new, buckets)
    return buckets


def _refresh(known: Kept, index: Tensor, negatives: str) -> bool:
    """Collectives and graph replays write uncounted. A GPU finds that out, and sorts again, by itself.

    Tell whether the kept sort can be used.
    """
    if not index.is_cuda:
        return torch.equal(known.copy, index)
    _launch("refresh_sort", index, negatives, *known.sorted, known.copy)
    return True


def _launch(program: str, index: Tensor, negatives: str, *arrays: Tensor) -> None:
    index = index.resolve_neg()  # named, so that a copy lives until the launch
    launcher.sort_index(program, described(index, negatives), *arrays)

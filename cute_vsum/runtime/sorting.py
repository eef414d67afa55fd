"""Turns an index into offsets and an order of the rows, and keeps those up to date.

The int64 order has the rows group by group, after those of no group. From a GPU they are the words of
`plan.sort`. The int32 offsets end at the last row unless an index is out of range.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum import launcher
from cute_vsum.device import streams
from cute_vsum.device.allocator import allocator_for
from cute_vsum.launcher import Sorted
from cute_vsum.plan.groups import Labels
from cute_vsum.plan.sort import MOST_SORTED, can_sort, row_bits
from cute_vsum.runtime import memory
from cute_vsum.runtime.torch_types import NAMES

MAX_KEPT_SORTS = 8  # for one index

Kept = tuple[Sorted, Tensor]  # a sort, and a copy that shows any change to its index, even an uncounted one


class Request(NamedTuple):
    """What a sort depends on, beside the values of its index."""

    rows: int
    groups: int
    negatives: str = "skipped"
    is_sparse: bool = False


class Sorter:
    """Serves indexes of one type and stride, on one CUDA device or else the CPU, where nothing is carried."""

    def __init__(
        self, labels: Labels, request: Request, device: int | None, carried: Labels | None = None
    ) -> None:
        self._request, self._device, self._carries = request, device or 0, carried is not None
        rows, groups, _, is_sparse = request
        self._on_gpu = (
            None if device is None else launcher.Sort(labels, carried, rows, groups, is_sparse, device)
        )

    def sort(
        self, index: Tensor, address: int, kept: dict[Any, Kept] | None = None, carried: int = 0
    ) -> Sorted:
        """A kept sort serves one stream, or one capture on it. So every replay of a graph sorts anew."""
        place = None
        if kept is not None and self._request.groups <= MOST_SORTED:  # the copy has 32 bits for a key
            place = streams.current_place(self._device) if self._on_gpu else ()
        if kept is None or place is None:
            return (
                self._on_gpu.run(address, carried) if self._on_gpu else _sort_with_torch(index, self._request)
            )
        if (known := kept.get(key := (place, self._request, self._carries))) is not None:
            if self._on_gpu:  # which finds out by itself if it must sort again
                return self._on_gpu.run(address, carried, known[1].data_ptr(), known[0])
            if torch.equal(known[1], index):
                return known[0]
        if len(kept) >= MAX_KEPT_SORTS:
            kept.clear()
        kept[key] = known = self._new_to_keep(index, address, carried)
        return known[0]

    def _new_to_keep(self, index: Tensor, address: int, carried: int) -> Kept:
        if not self._on_gpu:
            return _sort_with_torch(index, self._request), index.clone()
        copy = allocator_for(self._device)((self._request.rows,), (1,), torch.int32)
        return self._on_gpu.run(address, carried, copy.data_ptr()), copy


shared_sorter = lru_cache(64)(Sorter)


def new_sort(index: Tensor, groups: int, negatives: str, kept: dict[Any, Kept] | None = None) -> Sorted:
    """Return a sort with dense offsets. It is the caller's, even if it is a kept one."""
    request, index = Request(index.shape[0], groups, negatives), index.resolve_neg()
    if not (index.is_cuda and can_sort(request.rows, groups, False)):
        return _sort_with_torch(index, request)
    sorter = shared_sorter(
        Labels(NAMES[index.dtype], index.stride(0), negatives), request, index.get_device()
    )
    order, offsets = sorter.sort(index, memory.address_of(index), kept)
    return (order.clone(), offsets.clone()) if kept else (order, offsets)


def plain_sort(index: Tensor, groups: int) -> Sorted:
    """Its order has nothing but the rows."""
    order, offsets = new_sort(index, groups, "skipped")
    if can_sort(len(order), groups, False):
        order &= 2 ** row_bits(groups) - 1
    return order, offsets


def wrapped(index: Tensor, size: int) -> Tensor:
    """Count negative entries from the end. One that lies before the start stays negative."""
    return index.long().add(index < 0, alpha=size)


def _sort_with_torch(index: Tensor, request: Request) -> Sorted:
    _, groups, negatives, _ = request
    keys = (wrapped(index, groups) if negatives == "wrapped" else index.long()).clamp(-1, groups)
    keys, order = torch.sort(keys if negatives == "skipped" else keys.where(keys >= 0, groups), stable=True)
    return order, torch.searchsorted(keys, torch.arange(groups + 1, device=keys.device), out_int32=True)

"""Sums by one of torch's indices, and spares a large index that comes again its sort.

Nothing on the host can vouch that an index is unchanged: Inductor, `.data` and other libraries write without
counting a version. So a kept sort comes with a copy of its index, and the two are compared on every use.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cute_vsum.device import streams
from cute_vsum.plan.groups import MOST_SHORT_SORT_ROWS, MOST_SORTED_GROUPS, MOST_SORTED_ROWS, SORTED_ROW_BYTES
from cute_vsum.plan.tuning import MIB
from cute_vsum.runtime import groups, sorting
from cute_vsum.runtime.options import Grouping, Options, Sorted

# The host waits for the comparison. A sum of this much keeps the GPU busy while the host catches up.
LEAST_BYTES_TO_KEEP_A_SORT = 256 * MIB


class KeptSort(NamedTuple):
    index: Tensor
    sorted: Sorted


# A sort is freed with its index's storage. None marks an index that changes, and so is not worth keeping.
_kept: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, KeptSort | None]] = WeakKeyDictionary()


def sum_groups(source: Tensor, dim: int, by: Grouping, precision: str, sink: str = "total") -> Tensor:
    options = Options((dim,), False, source.dtype, precision, sink=sink, form="groups", by=by)
    return groups.run(options, (source,))[0]


def without_negatives(index: Tensor) -> Tensor:
    """The runtime skips a negative index where torch fails, so make it one that is too large."""
    return index.clamp(min=-1).bitwise_and_(torch.iinfo(index.dtype).max)


def sum_by_index(source: Tensor, dim: int, index: Tensor, size: int, precision: str, sink: str) -> Tensor:
    if not _is_large(source, index.shape[0], size):
        return sum_groups(source, dim, Grouping(without_negatives(index), size), precision, sink)

    def sum_with(order: Sorted) -> Tensor:
        return sum_groups(source, dim, Grouping(index, size, sorted=order), precision, sink)

    sorts, key = _sorts_of(index, size)
    if kept := sorts.get(key):
        is_unchanged = _start_comparing(index, kept.index)
        result = sum_with(kept.sorted)
        if is_unchanged():
            return result
        sorts[key] = None
    order = sorting.sort(without_negatives(index), size)
    result = sum_with(order)
    if key not in sorts:
        if len(sorts) >= sorting.MAX_KEPT_SORTS:
            sorts.clear()
        sorts[key] = KeptSort(index.clone(), order)
    return result


def _is_large(source: Tensor, rows: int, size: int) -> bool:
    """Tell whether the sum needs a long sort, and outlasts the wait."""
    is_sorted_slowly = MOST_SHORT_SORT_ROWS < rows <= MOST_SORTED_ROWS and size <= MOST_SORTED_GROUPS
    return is_sorted_slowly and source.nbytes >= max(LEAST_BYTES_TO_KEEP_A_SORT, rows * SORTED_ROW_BYTES)


def _sorts_of(index: Tensor, size: int) -> tuple[dict[Hashable, KeptSort | None], Hashable]:
    """Return where an index's sort is kept. It serves one stream, and no capture, which cannot wait."""
    place: Hashable = ()
    if index.is_cuda:
        with torch.cuda.device(index.device):
            is_capturing = torch.cuda.is_current_stream_capturing()
        place = None if is_capturing else streams.current_place(index.get_device())
    if place is None:
        return {None: None}, None
    key = place, index.storage_offset(), index.shape, index.stride(), index.dtype, size
    return _kept.setdefault(index.untyped_storage(), {}), key


def _start_comparing(index: Tensor, copy: Tensor) -> Callable[[], bool]:
    """Return what waits for the answer, though not for work that is queued after this call."""
    answer = index.eq(copy).all().to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(index.device).record_event() if index.is_cuda else None

    def wait() -> bool:
        if arrival is not None:
            arrival.synchronize()
        return bool(answer)

    return wait

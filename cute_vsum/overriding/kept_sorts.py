"""Spares a large index that comes again its sort, as a graph's edges do in every layer and step.

Nothing on the host can vouch that an index is unchanged: Inductor, `.data` and other libraries write without
counting a version. So a kept sort comes with a copy of its index, and the two are compared on every use.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cute_vsum.device import streams
from cute_vsum.plan.groups import MOST_SHORT_SORT_ROWS, MOST_SORTED_GROUPS, MOST_SORTED_ROWS, SORTED_ROW_BYTES
from cute_vsum.plan.tuning import MIB
from cute_vsum.runtime.options import Sorted
from cute_vsum.runtime.sorting import MAX_KEPT_SORTS
from cute_vsum.support.threads import in_new_thread

# The host waits for the comparison. A sum of this much keeps the GPU busy while the host catches up.
LEAST_SOURCE_BYTES = 256 * MIB


class KeptSort(NamedTuple):
    labels: Tensor
    sorted: Sorted


# A sort is freed with its index's storage. None marks an index that changes, and so is not worth keeping.
_kept: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, KeptSort | None]] = WeakKeyDictionary()


def are_worthwhile(source: Tensor, rows: int, size: int) -> bool:
    """Tell whether a sum needs a long sort, and outlasts the wait."""
    is_sorted_slowly = MOST_SHORT_SORT_ROWS < rows <= MOST_SORTED_ROWS and size <= MOST_SORTED_GROUPS
    return is_sorted_slowly and source.nbytes >= max(LEAST_SOURCE_BYTES, rows * SORTED_ROW_BYTES)


def use(index: Tensor, size: int, sort: Callable[[], Sorted], sum_with: Callable[[Sorted], Tensor]) -> Tensor:
    """Return `sum_with(sort())`. A kept sort is put to work at once, while the comparison is on its way."""
    if (place := _place_of(index)) is None:
        return sum_with(sort())
    sorts = _kept.setdefault(index.untyped_storage(), {})
    key = place, index.storage_offset(), index.shape, index.stride(), index.dtype, size
    if kept := sorts.get(key):
        is_unchanged = _start_comparing(index, kept.labels)
        result = sum_with(kept.sorted)
        if is_unchanged():
            return result
        sorts[key] = None
    result = sum_with(order := sort())
    if key not in sorts:
        if len(sorts) >= MAX_KEPT_SORTS:
            sorts.clear()
        # This thread may be allocating from a graph's private pool; see `device.scratch`.
        sorts[key] = in_new_thread(partial(_copy, index, order, _stream_of(index)))
    return result


def _place_of(index: Tensor) -> Hashable:
    """A sort serves the stream that made it, and no capture, which cannot wait."""
    if not index.is_cuda:
        return ()
    with torch.cuda.device(index.device):
        return None if torch.cuda.is_current_stream_capturing() else streams.current_place(index.get_device())


def _stream_of(index: Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(index.device) if index.is_cuda else None


def _copy(index: Tensor, order: Sorted, stream: torch.cuda.Stream | None) -> KeptSort:
    with torch.cuda.stream(stream):
        return KeptSort(index.clone(), Sorted(*map(Tensor.clone, order)))


def _start_comparing(index: Tensor, copy: Tensor) -> Callable[[], bool]:
    """Return what waits for the answer, though not for work that is queued after this call."""
    answer, stream = index.eq(copy).all().to("cpu", non_blocking=True), _stream_of(index)
    arrival = None if stream is None else stream.record_event()

    def wait() -> bool:
        if arrival is not None:
            arrival.synchronize()
        return bool(answer)

    return wait

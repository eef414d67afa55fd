"""Spares a long index that comes again its sort, as a graph's edges do in every layer and step.

This only guesses which index is which. `runtime.sorting` checks a kept sort on every use.
"""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cute_vsum.device.streams import DEFAULT_STREAM
from cute_vsum.plan.sort import MOST_SHORT_SORT_ROWS
from cute_vsum.runtime.sorting import MAX_KEPT_SORTS
from cute_vsum.support.torch_private import current_stream, version_of

Sorts = dict[Any, Any]  # as `Extras.sorts`

# For each view, its version and its sorts. They are freed with the storage.
_kept: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, tuple[int, Sorts]]] = WeakKeyDictionary()


def sorts_of(index: Tensor, rows: int, size: int) -> Sorts | None:
    """Take the caller's own tensor: a view that is made below autograd does not share its version."""
    if rows <= MOST_SHORT_SORT_ROWS or index.is_inference():
        return None
    # On another stream the compiler may be warming a CUDA graph up, in a pool where nothing may be left.
    if index.is_cuda and current_stream(index.get_device()) != DEFAULT_STREAM:
        return None
    views, version = _kept.setdefault(index.untyped_storage(), {}), version_of(index)
    key = index.storage_offset(), index.stride(), index.dtype, rows, size
    known = views.get(key)
    if known is None or known[0] != version:
        if len(views) >= MAX_KEPT_SORTS:
            views.clear()
        known = views[key] = version, {}
    return known[1]

"""Spares a long index that comes again its sort, as a graph's edges do in every layer and step.

A sort is kept for one view of one storage. `runtime.sorting` compares it with that index on every use.
"""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cute_vsum.device.streams import DEFAULT_STREAM
from cute_vsum.runtime.sorting import MAX_KEPT_SORTS
from cute_vsum.support.torch_private import current_stream

LEAST_KEPT_ROWS = 2**17 + 1  # the sum of fewer is bound by the host, to which keeping adds

Sorts = dict[Any, Any]  # as `Extras.sorts`

_kept: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Sorts]] = WeakKeyDictionary()


def sorts_of(index: Tensor) -> Sorts | None:
    """Take a vector. Its sorts are freed with its storage."""
    if (rows := index.numel()) < LEAST_KEPT_ROWS:
        return None
    # On another stream the compiler may be warming a CUDA graph up, in a pool where nothing may be left.
    if index.is_cuda and current_stream(index.get_device()) != DEFAULT_STREAM:
        return None
    views = _kept.setdefault(index.untyped_storage(), {})
    key = index.storage_offset(), rows, index.stride(), index.dtype
    if key not in views and len(views) >= MAX_KEPT_SORTS:
        views.clear()
    return views.setdefault(key, {})


def forget() -> None:
    _kept.clear()

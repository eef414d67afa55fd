"""Allocates results and temporaries."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from cute_vsum.support import torch_private


@cache
def allocator_for(index: int) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """Return the cheapest `empty_strided` for a device."""
    empty: Callable[..., Tensor] = torch_private.empty_on_current_device

    def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        if torch_private.current_device() == index:
            return empty(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", index))

    return allocate if torch.cuda.device_count() > 1 else empty

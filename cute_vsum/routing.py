"""Decides whether a call may skip torch's dispatcher, which costs more than the rest of it."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))


def may_repeat(tensor: torch.Tensor) -> bool:
    """Test what `memo.Memo` cannot see of `is_watched`, and that the tensor can be looked up in one."""
    return not is_compiling() and type(tensor) in PLAIN_TYPES and forward_ad._current_level < 0


def is_watched() -> bool:
    """Tell whether something in torch needs to see the operations that run."""
    return bool(
        is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether this is an ordinary tensor with memory, that needs no gradient."""
    return (
        type(tensor) in PLAIN_TYPES
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not tensor.is_meta
    )


def are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """`is_plain` for tensors that must share a device, at a third of the cost."""
    return (
        PLAIN_TYPES.issuperset(map(type, tensors))
        and not (torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), tensors)))
        and not tensors[0].is_meta
    )

"""Decides whether a call may skip torch's dispatcher, which costs more than the rest of it."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))


def may_repeat(tensor: torch.Tensor) -> bool:
    """Test the part of `is_watched` and `is_plain` that a `memo.Memo` cannot see."""
    return (
        not is_dynamo_compiling()
        and type(tensor) in PLAIN_TYPES
        and not _len_torch_dispatch_stack()
        and forward_ad._current_level < 0
    )


def is_watched() -> bool:
    """Tell whether something in torch needs to see the operations that run."""
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether this is an ordinary tensor with memory, that needs no gradient."""
    return (
        type(tensor) in PLAIN_TYPES
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not tensor.is_meta
    )


def are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """`is_plain` for tensors that must share a device, without a Python call for each."""
    return (
        PLAIN_TYPES.issuperset(map(type, tensors))
        and not (torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), tensors)))
        and not tensors[0].is_meta
    )

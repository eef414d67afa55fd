"""Refuses memory that a sum cannot safely read or write."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from cute_vsum.plan import layout

MAX_WORK = 100_000  # deciding overlap is NP-hard in general; past this, views count as overlapping


def with_memory(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Return a tensor that can be read. Autograd makes zeros that have no memory; others must have it."""
    if tensor._is_zerotensor():
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    check_storage(tensor, name)
    return tensor


def check_storage(tensor: torch.Tensor, name: str) -> None:
    if tensor.numel() and not (tensor.data_ptr() and tensor.untyped_storage().nbytes()):
        raise RuntimeError(f"{name} has no memory: its storage was freed or never allocated")
    if tensor.data_ptr() % tensor.element_size():
        raise ValueError(f"{name} does not start on a multiple of its element size; pass a clone")


def check_out(out: torch.Tensor) -> None:
    check_storage(out, "out")
    if layout.may_repeat(out.shape, out.stride()):
        raise ValueError("elements of out share memory, as after expand or unfold; pass a clone")


def check_disjoint(tensor: torch.Tensor, out: torch.Tensor, name: str) -> None:
    """Refuse an `out` that shares a byte with `tensor`. It may lie in a gap between the elements."""
    try:
        shared = np.shares_memory(_outline(tensor), _outline(out), max_work=MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        shared = True
    if shared:
        raise ValueError(f"out overlaps {name}; give it memory of its own")


def _outline(tensor: torch.Tensor) -> Any:
    """Return an array with the tensor's addresses. It must never be read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or size, True),  # numpy refuses the null address of an empty tensor
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))

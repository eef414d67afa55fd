"""Refuses memory that a sum cannot safely read or write."""

from collections.abc import Sequence
from functools import reduce
from itertools import compress
from operator import add, gt, le, or_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cute_vsum.cpu.arrays import view_of
from cute_vsum.plan import layout
from cute_vsum.runtime import checks
from cute_vsum.support.torch_private import PLAIN_TYPES, is_zero_tensor

MAX_WORK = 100_000  # deciding overlap is NP-hard in general; past this, views count as overlapping


def has_storage(tensor: Tensor) -> bool:
    """The tensors that torch.func wraps have none."""
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Tell whether a `Memo` may be asked about these."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or tensor.is_nested or not has_storage(tensor):
            return False
    return True


def check_unwrapped(tensors: Sequence[Tensor]) -> None:
    if not all(map(has_storage, tensors)):
        raise RuntimeError(
            "a tensor has no storage of its own; if a torch.func transform made it, use reduce on it"
        )


def holds(tensor: Tensor, address: int, size: int, reach: int) -> bool:
    """Tell whether a tensor's storage has `reach` bytes from its address, which is a multiple of `size`."""
    start: Any = tensor.storage_offset() * size
    return not reach or (
        address > start and not address % size and start + reach <= tensor.untyped_storage().nbytes()
    )


def all_hold(tensors: Sequence[Tensor], addresses: list[int], size: int, reaches: list[int]) -> bool:
    """`holds` for many tensors, with no Python call for each. It may say no where one of them is empty."""
    starts: list[Any] = list(map(Tensor.storage_offset, tensors))
    ends = reaches
    if any(starts):
        starts = list(map(size.__mul__, starts))
        ends = list(map(add, starts, reaches))
    return (
        all(compress(map(gt, addresses, starts), reaches))
        and not reduce(or_, addresses) % size
        and all(map(le, ends, map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))))
    )


def readable(tensor: Tensor, name: str) -> Tensor:
    """Return a tensor that can be read. Autograd makes zeros that have no memory; others must have it."""
    checks.check_tensor(tensor, name)
    if not tensor.data_ptr() and is_zero_tensor(tensor):
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    check_storage(tensor, name)
    return tensor


def check_storage(tensor: Tensor, name: str) -> None:
    size, address = tensor.element_size(), tensor.data_ptr()
    if tensor.is_meta or holds(tensor, address, size, size * layout.footprint(tensor.shape, tensor.stride())):
        return
    if address % size:
        raise ValueError(f"{name} does not start on a multiple of its element size; pass a clone")
    raise RuntimeError(
        f"{name} has no memory for its elements: its storage was freed, shrunk or never allocated"
    )


def check_out(out: Tensor) -> None:
    check_storage(out, "out")
    check_distinct_elements(out.shape, out.stride())
    check_writable(out)


def check_writable(out: Tensor) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out was made in inference mode and cannot be written outside it; pass a clone")


def check_distinct_elements(shape: Sequence[int], strides: Sequence[int]) -> None:
    if layout.may_repeat(shape, strides):
        raise ValueError("elements of out share memory, as after expand or unfold; pass a clone")


def check_disjoint(tensor: Tensor, out: Tensor, name: str) -> None:
    """Refuse an `out` that shares a byte with `tensor`. It may lie in a gap between the elements."""
    if not _spans_meet(tensor, out):
        return
    # numpy only does arithmetic on the addresses.
    read, written = (
        view_of(view.data_ptr(), checks.NAMES[view.dtype], view.shape, view.stride())
        for view in (tensor, out)
    )
    try:
        shared = np.shares_memory(read, written, max_work=MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        shared = True
    if shared:
        raise ValueError(f"out overlaps {name}; give it memory of its own")


def _spans_meet(tensor: Tensor, out: Tensor) -> bool:
    read, written = (
        view.element_size() * layout.footprint(view.shape, view.stride()) for view in (tensor, out)
    )
    return not out.is_meta and -written < out.data_ptr() - tensor.data_ptr() < read

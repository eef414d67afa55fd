"""Refuses memory that a sum cannot safely read or write."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cute_vsum.cpu.arrays import Array, view_of
from cute_vsum.plan import layout
from cute_vsum.runtime.torch_types import NAMES
from cute_vsum.support import Tensors
from cute_vsum.support.torch_private import PLAIN_TYPES, is_zero_tensor, storage_address

# Without it a long list's lazy clones copy their storage, since `address_of` is three times as slow.
_read_only_address = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
MAX_WORK = 100_000  # deciding overlap is NP-hard in general; past this, views count as overlapping


def has_storage(tensor: Tensor) -> bool:
    """The tensors that torch.func wraps have none."""
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def are_plain(tensors: Tensors) -> bool:
    """Tell whether these can be read by address with no subclass or wrapper the wiser."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or tensor.is_nested or tensor.is_meta or not has_storage(tensor):
            return False
    return True


def check_unwrapped(tensors: Tensors) -> None:
    if not all(map(has_storage, tensors)):
        raise RuntimeError(
            "a tensor has no storage of its own; if a torch.func transform made it, use reduce on it"
        )


def address_of(tensor: Tensor) -> int:
    """`data_ptr`, for reading only: that would make a lazy clone copy its storage."""
    return storage_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()


def reach_of(tensor: Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return tensor.element_size() * layout.footprint(tensor.shape, tensor.stride())


def readable(tensors: Tensors, names: Sequence[str]) -> list[Tensor]:
    """Return tensors that can be read. Autograd makes zeros that have no memory; all others must have it."""
    found = []
    for tensor, name in zip(tensors, names, strict=True):
        if not storage_address(tensor) and is_zero_tensor(tensor):
            tensor = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
        check_storage(tensor, name)
        found.append(tensor)
    return found


def check_storage(tensor: Tensor, name: str) -> None:
    size, address, reach = tensor.element_size(), address_of(tensor), reach_of(tensor)
    start = tensor.storage_offset() * size
    if reach and address % size:
        raise ValueError(f"{name} does not start on a multiple of its element size; pass a clone")
    if reach and (address <= start or start + reach > len(tensor.untyped_storage())):
        raise RuntimeError(
            f"{name} has no memory for its elements: its storage was freed, shrunk or never allocated"
        )


def sound_addresses(tensors: Tensors, extents: Sequence[Array], begin: int, end: int) -> list[int]:
    """Test many tensors at once. Give nothing if any may fail `check_storage`, or meets these bytes."""
    (sizes, reaches), addresses = extents, list(map(_read_only_address, tensors))
    capacities = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    firsts, offsets, room = (
        np.fromiter(own, np.int64) for own in (addresses, map(Tensor.storage_offset, tensors), capacities)
    )
    starts = offsets * sizes
    is_lost = (firsts <= starts) | (firsts % sizes > 0) | (starts + reaches > room)
    is_met = (firsts < end) & (begin < firsts + reaches)
    return [] if ((is_lost | is_met) & (reaches > 0)).any() else addresses


def check_out(out: Tensor) -> None:
    check_storage(out, "out")
    check_distinct_elements(out)
    check_writable(out)


def check_writable(out: Tensor, name: str = "out") -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"{name} was made in inference mode and cannot be written outside it; pass a clone"
        )


def check_distinct_elements(out: Tensor, name: str = "out") -> None:
    if overlaps_itself(out):
        raise ValueError(f"elements of {name} share memory, as after expand or unfold; pass a clone")


def overlaps_itself(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and layout.may_repeat(tensor.shape, tensor.stride())


def check_disjoint(tensor: Tensor, out: Tensor, name: str) -> None:
    if overlap(tensor, out):
        raise ValueError(f"out overlaps {name}; give it memory of its own")


def overlap(tensor: Tensor, out: Tensor) -> bool:
    """Tell whether writing `out` changes `tensor`. One may lie in the gaps between the other's elements."""
    distance = address_of(out) - address_of(tensor)
    if not (distance < reach_of(tensor) if distance >= 0 else -distance < reach_of(out)):
        return False
    out.data_ptr()  # moves a lazy clone to memory of its own, as writing it would
    # numpy only does arithmetic on the addresses.
    own, other = (view_of(address_of(x), NAMES[x.dtype], x.shape, x.stride()) for x in (tensor, out))
    try:
        return np.shares_memory(own, other, max_work=MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True

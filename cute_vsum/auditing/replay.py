"""Runs an operator again, on copies of its arguments, and compares the bits.

Even what it only reads is copied: some operators, as batch normalization, write more than they declare.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_vsum.plan.layout import footprint
from cute_vsum.support import torch_private
from cute_vsum.support.torch_private import tensors_in, tree_map_only

ALIGNMENT = 512  # of CUDA's allocator. A kernel may add in another order at another one
_INTEGERS = {own.itemsize: own for own in (torch.int8, torch.int16, torch.int32, torch.int64)}


class Call(NamedTuple):
    operator: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def arguments(self) -> dict[str, Any]:
        names = (argument.name for argument in torch_private.schema_of(self.operator).arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def outputs(self, result: Any) -> list[Tensor]:
        """Return what a run gave and what it wrote, each as a dense tensor."""
        given, declared = self.arguments(), torch_private.schema_of(self.operator).arguments
        written = [given.get(own.name) for own in declared if own.alias_info and own.alias_info.is_write]
        found = tensors_in((result, written))
        return [_dense(own) for own in found if not (own.is_meta or torch_private.is_zero_tensor(own))]

    def copied(self) -> "Call":
        """Tensors that share memory still do, and keep their strides and alignment."""
        sharers, copies = defaultdict(list), {}
        for tensor in tensors_in((self.args, self.kwargs)):
            if _is_plain(tensor):
                sharers[tensor.untyped_storage()].append(tensor)
            else:
                copies[id(tensor)] = tensor.clone()
        for tensors in sharers.values():
            copies.update(zip(map(id, tensors), _copied_together(tensors), strict=True))

        def copy_of(tensor: Tensor) -> Tensor:  # some kernels give more where a gradient is wanted
            return copies[id(tensor)].requires_grad_() if tensor.requires_grad else copies[id(tensor)]

        return Call(self.operator, *tree_map_only(Tensor, copy_of, (self.args, self.kwargs)))


def rerun(call: Call) -> list[Tensor]:
    copy = call.copied()
    return copy.outputs(copy.run())


def rerun_deterministically(call: Call) -> list[Tensor] | None:
    """Return None if torch cannot. This mode also fills new memory, which shows what is never written."""
    try:
        with _deterministic():
            return rerun(call)
    except RuntimeError:
        return None


def difference(first: list[Tensor], second: list[Tensor], filled: list[Tensor] | None = None) -> float | None:
    """Return the greatest change over the greatest magnitude in its tensor, or None for the same bits."""
    if [own.shape for own in first] != [own.shape for own in second]:
        return inf
    changes = []
    for place, (left, right) in enumerate(zip(first, second, strict=True)):
        differs = _bits(left) != _bits(right)
        differs = differs.any(-1) if left.is_complex() else differs
        if filled and filled[place].shape == left.shape:
            differs &= ~_is_unwritten(filled[place])
        if differs.any():
            wide = torch.complex128 if left.is_complex() else torch.float64
            left, right = left.to(wide), right.to(wide)
            change = (left - right)[differs].abs().nan_to_num(inf, inf).max()
            size = torch.maximum(left.abs(), right.abs()).nan_to_num(0, 0).max()
            changes.append(float(change / size) if change else 0.0)
    return max(changes, default=None)


def _is_plain(tensor: Tensor) -> bool:
    is_odd = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not is_odd and tensor.numel() > 0 and tensor.data_ptr() != 0


def _copied_together(tensors: list[Tensor]) -> Iterator[Tensor]:
    """Copy only the stretch of their storage that they cover: it may hold a whole data set."""
    starts = [own.storage_offset() * own.itemsize for own in tensors]
    sizes = (footprint(own.shape, own.stride()) * own.itemsize for own in tensors)
    begin, end = min(starts) // ALIGNMENT * ALIGNMENT, max(map(sum, zip(starts, sizes, strict=True)))
    whole = tensors[0].new_empty(0, dtype=torch.uint8).set_(tensors[0].untyped_storage())
    storage = whole[begin:end].clone().untyped_storage()
    for tensor, start in zip(tensors, starts, strict=True):
        # Even in inference mode a view of a weight wants a gradient, and `matmul` picks its kernel by that.
        with torch.inference_mode(tensor.is_inference() and torch.is_inference_mode_enabled()):
            copy = tensor.new_empty(0)
            copy.set_(storage, (start - begin) // tensor.itemsize, tensor.shape, tensor.stride())
        yield copy


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.int_repr()
    if tensor.is_sparse:
        return torch_private.sparse_values(tensor)  # type: ignore[no-any-return]
    return tensor.values() if tensor.is_nested or tensor.layout is not torch.strided else tensor


def _bits(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.resolve_neg().view(_INTEGERS[real.itemsize])


def _is_unwritten(filled: Tensor) -> Tensor:
    if filled.is_floating_point() or filled.is_complex():
        return filled.isnan()
    return filled == (True if filled.dtype is torch.bool else torch.iinfo(filled.dtype).max)


@contextmanager
def _deterministic() -> Iterator[None]:
    settings: Any = torch.utils.deterministic
    fills, only_warns = (
        settings.fill_uninitialized_memory,
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    is_on, settings.fill_uninitialized_memory = torch.are_deterministic_algorithms_enabled(), True
    torch_private.set_deterministic(True)
    try:
        yield
    finally:
        torch_private.set_deterministic(is_on, warn_only=only_warns)
        settings.fill_uninitialized_memory = fills

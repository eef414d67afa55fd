"""The prepared call. A sum should cost the host no more than `torch.sum` does, so it counts nanoseconds."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from cute_vsum.ir import NO_EXTRAS, Along, Extras, Gathered, Grouped, Listed
from cute_vsum.runtime import memory
from cute_vsum.runtime.dims import DimsLayout, rows_of
from cute_vsum.runtime.groups import GatherLayout, GroupsLayout
from cute_vsum.runtime.layout import Layout
from cute_vsum.runtime.lists import ListLayout
from cute_vsum.runtime.typed import TypedReduction
from cute_vsum.support import Tensors
from cute_vsum.support.torch_private import bump_versions

Results: TypeAlias = tuple[Tensor, ...]  # the result, then any auxiliaries that were asked for

LAYOUTS: dict[type, type[Layout]] = {
    Along: DimsLayout,
    Grouped: GroupsLayout,
    Gathered: GatherLayout,
    Listed: ListLayout,
}


class PreparedCall:
    """A checked reduction, for tensors like those that it was made with. Without a layout, of any shape."""

    __slots__ = ("_layout", "reduction", "requires_grad", "typed")

    def __init__(self, typed: TypedReduction, layout: Layout | None = None) -> None:
        self.typed, self._layout = typed, layout
        self.reduction, self.requires_grad = typed.reduction, typed.requires_grad

    def for_shapes_of(self, tensors: Tensors, out: Tensor | None, size: Any) -> "PreparedCall":
        return PreparedCall(self.typed, self._lay_out(tensors, out, size))

    def run(
        self, tensors: Tensors, out: Any = None, extras: Extras = NO_EXTRAS, with_auxiliaries: bool = False
    ) -> Results:
        """Check the addresses and the storage, and write the result. Only a new one can have auxiliaries."""
        typed = self.typed
        layout = self._layout or rows_of(typed, tensors) or self._lay_out(tensors, out, extras.size)
        addresses, bits = [], 0
        for position, size, reach in layout.extents:
            tensor = out if position is None else tensors[position]
            address, start = tensor.data_ptr(), tensor.storage_offset() * size
            # `memory.check_storage`, without the call.
            if reach and (
                address <= start or address % size or start + reach > tensor.untyped_storage().nbytes()
            ):
                return self._run_anew(
                    memory.readable(tensors, typed.names, out), out, extras, with_auxiliaries
                )
            addresses.append(address)
            bits |= address
        if out is not None:  # the last that the loop saw
            for position, _, own_reach in layout.extents:
                if position is not None and -reach < address - addresses[position] < own_reach:
                    memory.check_disjoint(tensors[position], out, typed.names[position])
        if typed.is_unusual and self._check_unusual(out):
            return (out.copy_(self._run_anew(tensors, None, extras)[0].view(out.shape)),)

        results: Results = (
            typed.allocate(layout.shape, layout.strides, typed.dtype) if out is None else out,
        )
        if out is None:
            addresses.append(results[0].data_ptr())
        for dtype in typed.auxiliaries:
            if with_auxiliaries:
                results += (typed.allocate(layout.shape, layout.strides, dtype),)
            addresses.append(results[-1].data_ptr() if with_auxiliaries else 0)
        layout.write(addresses, bits, extras, tensors, results[0])
        if out is not None:
            bump_versions(results)
        return results

    def _lay_out(self, tensors: Tensors, out: Tensor | None, size: Any) -> Layout:
        return LAYOUTS[type(self.reduction.mapping)](self.typed, tensors, out, size)

    def _run_anew(self, tensors: Tensors, out: Tensor | None, *others: Any) -> Results:
        return PreparedCall(TypedReduction(self.reduction, tensors, out)).run(tensors, out, *others)

    def _check_unusual(self, out: Tensor | None) -> bool:
        """Check what depends on torch's modes. Tell whether `out` has a bit that a kernel would ignore."""
        if not self.typed.is_repeatable and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(
                "strategy='atomic' does not give the same bits on every run, and "
                "torch.use_deterministic_algorithms(True) is set; use strategy='auto'"
            )
        if out is None or self.reduction.initial:
            return False
        memory.check_writable(out)
        return out.is_neg() or out.is_conj()

"""The prepared call. A sum should cost the host no more than `torch.sum` does, so it counts nanoseconds."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from cute_vsum.ir import NO_EXTRAS, Along, Extras, Gathered, Grouped, Listed
from cute_vsum.plan.spec import VECTOR_BYTES
from cute_vsum.runtime import memory
from cute_vsum.runtime.dims import DimsLayout, RowsLayout
from cute_vsum.runtime.groups import GatherLayout, GroupsLayout
from cute_vsum.runtime.layout import Layout
from cute_vsum.runtime.lists import ListLayout
from cute_vsum.runtime.typed import TypedReduction
from cute_vsum.support import Tensors
from cute_vsum.support.torch_private import bump_versions, storage_address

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
        self.typed, self.reduction, self.requires_grad = typed, typed.reduction, typed.requires_grad
        self._layout: Any = layout or RowsLayout(typed)

    def for_shapes_of(self, tensors: Tensors, out: Tensor | None, size: Any) -> "PreparedCall":
        return PreparedCall(self.typed, LAYOUTS[type(self.reduction.mapping)](self.typed, tensors, out, size))

    def run(
        self, tensors: Tensors, out: Any = None, extras: Extras = NO_EXTRAS, with_auxiliaries: bool = False
    ) -> Results:
        """Check the addresses and the storage, and write the result. Auxiliaries get its strides."""
        typed, layout = self.typed, self._layout
        if not (geometry := layout.geometry or (out is None and layout.measure(tensors))):
            return self.for_shapes_of(tensors, out, extras.size).run(tensors, out, extras, with_auxiliaries)
        extents, shape, strides = geometry
        addresses, bits, begin, end = [], 0, 0, 0
        if out is not None:  # this and the loop make the test of `memory.check_storage`, without its call
            size, reach = layout.out_extent
            begin, start = out.data_ptr(), out.storage_offset() * size
            if begin <= start or begin % size or start + reach > len(out.untyped_storage()):
                memory.check_storage(out, "out")
            end = begin + reach
        if layout.long_list:
            addresses = memory.sound_addresses(tensors, layout.long_list, begin, end)
        for position, size, reach in () if addresses else extents:
            own = tensors[position]
            address = storage_address(own) + (start := own.storage_offset() * size)
            if reach and (address <= start or address % size or start + reach > len(own.untyped_storage())):
                return self._run_anew(memory.readable(tensors, typed.names), out, extras, with_auxiliaries)
            if address < end and begin < address + reach and not typed.is_update:
                memory.check_disjoint(own, out, typed.names[position])
            addresses.append(address)
            bits |= address
        if typed.is_unusual and self._check_unusual(out):
            return (out.copy_(self._run_anew(tensors, None, extras)[0].view(out.shape)),)

        result = typed.allocate(shape, strides, typed.dtype) if out is None else out
        results: Results = (result,)
        addresses.append(begin or result.data_ptr())
        for dtype in typed.auxiliaries:
            results += (typed.allocate(shape, strides, dtype),) if with_auxiliaries else ()
            addresses.append(results[-1].data_ptr() if with_auxiliaries else 0)
        if (usual := layout.usual) and not bits % VECTOR_BYTES:
            addresses += extras.numbers + usual[1]
            usual[0](addresses)
        else:
            layout.write(addresses, bits, extras, tensors, result)
        if out is not None and not typed.is_update:
            bump_versions(results)
        return results

    def _run_anew(self, tensors: Tensors, out: Tensor | None, *others: Any) -> Results:
        return PreparedCall(TypedReduction(self.reduction, tensors, out)).run(tensors, out, *others)

    def _check_unusual(self, out: Tensor | None) -> bool:
        """Check what depends on torch's modes. Tell whether `out` has a bit that a kernel would ignore."""
        if not self.typed.is_repeatable and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(
                "strategy='atomic' does not give the same bits on every run, and "
                "torch.use_deterministic_algorithms(True) is set; use strategy='auto'"
            )
        if out is None or self.reduction.initial or self.typed.is_update:
            return False
        memory.check_writable(out)
        return out.is_neg() or out.is_conj()

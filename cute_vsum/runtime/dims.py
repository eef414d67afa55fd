"""The layout of a sum along dimensions, or of a total."""

from math import prod
from typing import Any

from torch import Tensor

from cute_vsum.ir import Extras
from cute_vsum.plan.layout import Job, broadcast, coalesce, contiguous_strides
from cute_vsum.plan.spec import VECTOR_BYTES
from cute_vsum.runtime.layout import Layout
from cute_vsum.runtime.typed import TypedReduction
from cute_vsum.support import Tensors


class DimsLayout(Layout):
    def __init__(self, typed: TypedReduction, tensors: Tensors, out: Tensor | None, size: Any) -> None:
        super().__init__(typed, tensors, out, size)
        shape = tensors[0].shape
        outputs = prod([shape[dim] for dim in typed.kept_dims])
        out_strides = [0] * len(shape)
        for place, dim in enumerate(typed.kept_dims):
            out_strides[dim] = self.strides[dim if len(self.shape) == len(shape) else place]
        strides = [broadcast(own.shape, own.stride(), len(shape)) for own in tensors]
        kept, summed = coalesce(list(zip(shape, *strides, out_strides, strict=True)))
        self.job = Job(kept, summed, outputs, outputs and shape.numel() // outputs, typed.is_total)
        self._launches: dict[Any, tuple[Any, tuple[int, ...]]] = {}

    def write(self, addresses: list[Any], bits: int, extras: Extras, tensors: Tensors, out: Any) -> None:
        # A plan depends on where in a vector each operand starts.
        phases = bits % VECTOR_BYTES and tuple(map(VECTOR_BYTES.__rmod__, addresses[: len(self.typed.sizes)]))
        if (known := self._launches.get(phases)) is None:
            if not self.job.outputs:
                return
            launcher = self.typed.launcher_for(self.job.terms, self.job.outputs)
            kind, sizes = launcher.classify(self.job, addresses)
            known = self._launches[phases] = launcher[kind], sizes
        addresses += extras.numbers + known[1]
        known[0].run(addresses)


class RowsLayout:
    """Stands in for a layout, for one run. A shape that may never come again is worth little work."""

    typed: TypedReduction
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    extents: Any
    outputs: int
    terms: int

    def write(self, addresses: list[Any], bits: int, extras: Extras, tensors: Tensors, out: Any) -> None:
        launcher = self.typed.launcher_for(self.terms, self.outputs)
        kind, sizes = launcher.classify_rows(self.outputs, self.terms, addresses, self.typed.is_total)
        addresses += extras.numbers + sizes
        launcher[kind].run(addresses)


def rows_of(typed: TypedReduction, tensors: Tensors) -> RowsLayout | None:
    """Serve contiguous operands of one shape, which are summed along their last dimensions."""
    first, rows = tensors[0], RowsLayout()
    if not (typed.may_be_rows and first.is_contiguous() and (elements := first.numel())):
        return None
    rows.typed, rows.extents = typed, [(0, typed.sizes[0], elements * typed.sizes[0])]
    for position in typed.later_operands:
        if not (tensors[position].is_contiguous() and tensors[position].shape == first.shape):
            return None
        rows.extents.append((position, typed.sizes[position], elements * typed.sizes[position]))
    rows.shape = shape = (
        tuple(first.shape)[: len(typed.kept_dims)] + typed.ones if typed.kept_dims else typed.ones
    )
    rows.strides = (1,) * len(shape) if len(shape) < 2 else contiguous_strides(shape)
    rows.outputs = outputs = prod(shape)
    rows.terms = elements // outputs
    return rows

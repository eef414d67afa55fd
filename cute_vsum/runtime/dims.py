"""The layout of a sum along dimensions, or of a total."""

from math import prod
from typing import Any

from torch import Tensor

from cute_vsum.ir import Along, Extras
from cute_vsum.plan.layout import Job, coalesce, contiguous_strides
from cute_vsum.plan.spec import VECTOR_BYTES
from cute_vsum.runtime.layout import Geometry, Layout
from cute_vsum.runtime.typed import TypedReduction
from cute_vsum.support import Tensors


class DimsLayout(Layout):
    def __init__(self, typed: TypedReduction, tensors: Tensors, out: Tensor | None, size: Any) -> None:
        super().__init__(typed, tensors, out, size)
        mapping, (shape, strides) = typed.reduction.mapping, self._walk(tensors)
        assert isinstance(mapping, Along)
        outputs = prod([shape[dim] for dim in typed.kept_dims])
        out_strides = [0] * len(shape)
        for place, dim in enumerate(typed.kept_dims):
            out_strides[dim] = self.strides[dim if mapping.keepdim else place]
        kept, summed = coalesce(list(zip(shape, *strides, out_strides, strict=True)))
        self.job = Job(kept, summed, outputs, outputs and prod(shape) // outputs, typed.is_total)
        self._operands = len(tensors)
        self._launches: dict[Any, tuple[Any, tuple[int, ...]]] = {}

    def write(self, addresses: list[Any], bits: int, extras: Extras, tensors: Tensors, out: Any) -> None:
        # A plan depends on where in a vector each operand starts.
        phases = bits % VECTOR_BYTES and tuple([own % VECTOR_BYTES for own in addresses[: self._operands]])
        if (known := self._launches.get(phases)) is None:
            if not self.job.outputs:
                return
            launcher = self.typed.launcher_for(self.job.terms, self.job.outputs)
            kind, sizes = launcher.classify(self.job, self._phases(addresses))
            known = self._launches[phases] = launcher[kind].run, self.gathers + sizes
            self.usual = self._launches.get(0)
        addresses += extras.numbers + known[1]
        known[0](addresses)


class RowsLayout:
    """Serves contiguous operands of any one shape, which are summed along their last dimensions.

    A shape that may never come again is worth no more than these few steps.
    """

    geometry = usual = long_list = None

    def __init__(self, typed: TypedReduction) -> None:
        kept, mapping = len(typed.kept_dims), typed.reduction.mapping
        self._typed, self._size, self._later = typed, typed.sizes[0], list(enumerate(typed.sizes))[1:]
        self._serves = isinstance(mapping, Along) and typed.kept_dims == list(range(kept))
        self._serves &= not typed.problem.term.gathers
        self._kept, self._ones = kept, (1,) * (typed.ndim - kept) * getattr(mapping, "keepdim", 0)

    def measure(self, tensors: Tensors) -> Geometry | None:
        first, size, shape = tensors[0], self._size, self._ones
        if not (self._serves and first.is_contiguous() and (elements := first.numel())):
            return None
        extents = [(0, size, elements * size)]
        for position, size in self._later:
            if not (tensors[position].is_contiguous() and tensors[position].shape == first.shape):
                return None
            extents.append((position, size, elements * size))
        shape = (*first.shape,)[: self._kept] + shape if self._kept else shape
        return extents, shape, (1,) * len(shape) if len(shape) < 2 else contiguous_strides(shape)

    def write(self, addresses: list[Any], bits: int, extras: Extras, tensors: Tensors, out: Any) -> None:
        typed, outputs = self._typed, out.numel() if self._kept else 1
        terms = tensors[0].numel() // outputs
        launcher = typed.launcher_for(terms, outputs)
        kind, sizes = launcher.classify_rows(outputs, terms, addresses, typed.is_total)
        addresses += extras.numbers + sizes
        launcher[kind].run(addresses)

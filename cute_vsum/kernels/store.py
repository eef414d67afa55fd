"""Writes a group's totals to the output."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int64, cute, select_

from cute_vsum.kernels import memory, rounding
from cute_vsum.kernels.place import Place
from cute_vsum.plan.spec import KernelSpec


@cute.jit
def store_totals(spec: Constexpr[KernelSpec], totals: tuple[Any, ...], out: Int64, place: Place) -> None:
    for index in cutlass.range_constexpr(spec.width):
        if place.active & (index < place.scalars):
            _store(spec, totals[index], out, place, index)


def _store(spec: KernelSpec, total: Any, out: Int64, place: Place, index: int) -> None:
    if any(spec.negate):
        odd = ((place.output * spec.width + index) & 1) != 0
        negated = select_(odd, cutlass.Boolean(spec.negate[1]), cutlass.Boolean(spec.negate[0]))
        total = total.dtype(select_(negated, total.dtype(0) - total, total))  # 0 - x keeps a zero positive
    unsigned = memory.UNSIGNED[spec.result_bytes]
    target = memory.pointer(unsigned, out + place.output_offset + index * place.scalar_stride)
    target[0] = rounding.result_bits(spec.result, total)
    if spec.zero_imaginary:
        target[1] = unsigned(0)

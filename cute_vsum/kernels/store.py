"""Writes a group's totals to the output."""

from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int64, cute, select_

from cute_vsum.kernels import memory, rounding
from cute_vsum.kernels.place import Place
from cute_vsum.plan.spec import PACKET_BYTES, KernelSpec


@cute.jit
def store_totals(spec: Constexpr[KernelSpec], totals: tuple[Any, ...], out: Int64, place: Place) -> None:
    if place.active:
        address = out + place.output_offset
        scalars = [_result_bits(spec, totals[index], place, index) for index in range(spec.width)]
        whole_packets = Boolean(False)
        if cutlass.const_expr(_may_fill_packets(spec)):
            contiguous = (place.scalars == spec.width) & (place.scalar_stride == spec.result_bytes)
            whole_packets = contiguous & ((address & (PACKET_BYTES - 1)) == 0)
            if whole_packets:
                _store_packets(spec, address, scalars)
        if not whole_packets:
            for index in cutlass.range_constexpr(spec.width):
                if index < place.scalars:
                    _store_scalar(spec, address + index * place.scalar_stride, scalars[index])


def _may_fill_packets(spec: KernelSpec) -> bool:
    return spec.packs_outputs and spec.width * spec.result_bytes >= PACKET_BYTES and not spec.zero_imaginary


def _result_bits(spec: KernelSpec, total: Any, place: Place, index: int) -> Any:
    if any(spec.negate):
        odd = ((place.output * spec.width + index) & 1) != 0
        negated = select_(odd, Boolean(spec.negate[1]), Boolean(spec.negate[0]))
        total = total.dtype(select_(negated, total.dtype(0) - total, total))  # 0 - x keeps a zero positive
    return rounding.result_bits(spec.result, total)


def _store_packets(spec: KernelSpec, address: Int64, scalars: list[Any]) -> None:
    size = spec.result_bytes
    items = PACKET_BYTES // size
    for first in range(0, spec.width, items):
        memory.store_packet(address + first * size, memory.pack(size, scalars[first : first + items]))


def _store_scalar(spec: KernelSpec, address: Int64, bits: Any) -> None:
    target = memory.pointer(bits.dtype, address)
    target[0] = bits
    if spec.zero_imaginary:
        target[1] = bits.dtype(0)

"""Feeds an accumulator from any view.

A lane adds the same packets in the same order however they are read, so a row's sum does not depend
on its alignment. There are three ways to read one:

    vector  it is aligned and whole: one 128-bit load
    window  it is contiguous: the one or two aligned 128-bit loads that cover it, shifted and masked
    gather  it is not: a load for each scalar
"""

from itertools import pairwise
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, Uint64, cute, select_

from cute_vsum.kernels import memory
from cute_vsum.kernels.load_dense import Add
from cute_vsum.kernels.memory import Packet
from cute_vsum.kernels.place import Place, unravel
from cute_vsum.plan.spec import PACKET_BYTES, KernelSpec, StridedShape


class Window(NamedTuple):
    address: Int64
    size: Int32  # bytes wanted
    covered: Boolean  # false where aligned loads might leave the input, at its very ends
    low: Packet
    high: Packet


@cute.jit
def add_strided(
    spec: Constexpr[KernelSpec],
    add: Constexpr[Add],
    state: Any,
    address: Int64,
    shape: StridedShape,
    place: Place,
) -> Any:
    begin = Int64(place.split) * shape.share
    count = Int32(select_(place.active, cutlass.min(shape.share, shape.packets - begin), Int64(0)))
    index = begin + Int64(place.lane)
    left = count - place.lane
    while left > 0:
        present = [left > load * place.lanes for load in range(spec.loads)]
        # All of a batch's loads are issued before the first is used.
        fetched = [
            _fetch(spec, address, shape, place, index + load * Int64(place.lanes), present[load])
            for load in range(spec.loads)
        ]
        for load in cutlass.range_constexpr(spec.loads):
            if present[load]:
                state = add(state, _assemble(spec, fetched[load]))
        index += spec.loads * Int64(place.lanes)
        left -= spec.loads * place.lanes
    return state


def _fetch(
    spec: KernelSpec, start: Int64, shape: StridedShape, place: Place, index: Int64, present: Boolean
) -> Any:
    first, *others = shape.summed
    if not spec.columns and spec.source != "gather":
        first = first._replace(stride=PACKET_BYTES)  # as a constant, it makes a row's shift loop-invariant
    along_run, offset, _ = unravel(index, (first, *others))
    address = start + place.input_offset + offset
    size, items = spec.element_bytes, spec.packet_items
    if spec.source == "vector":
        return memory.load_packet(address, present, True)
    if spec.source == "gather":
        # A packet's scalars lie a whole sweep of packets apart, so each load is contiguous across lanes.
        sweep, stride, _ = first
        return [
            memory.load_scalar(
                size, address + item * sweep * stride, present & (along_run + item * sweep < shape.run)
            )
            for item in range(items)
        ]

    wanted = place.scalars if spec.packs_outputs else Int32(cutlass.min(shape.run - along_run * items, items))
    aligned = address & -PACKET_BYTES
    spills = (Int32(address) & (PACKET_BYTES - 1)) + wanted * size > PACKET_BYTES
    covered = (aligned >= start) & (aligned <= start + shape.footprint - 2 * PACKET_BYTES)
    # Not streamed: the next lane loads the same bytes.
    low = memory.load_packet(aligned, present & covered, False)
    high = memory.load_packet(aligned + PACKET_BYTES, present & covered & spills, False)
    return Window(address, wanted * size, covered, low, high)


def _assemble(spec: KernelSpec, fetched: Any) -> Packet:
    if spec.source == "gather":
        return memory.pack(spec.element_bytes, fetched)
    return fetched if spec.source == "vector" else _cut_window(spec.element_bytes, fetched)


@cute.jit
def _cut_window(size: Constexpr[int], window: Window) -> Packet:
    packet = _shift(size, window)
    if (window.size < PACKET_BYTES) | cutlass.not_(window.covered):
        if window.covered:
            packet = _mask(size, packet, window.size)
        else:
            packet = _load_bytes(window.address, window.size)
    return packet


def _shift(size: int, window: Window) -> Packet:
    shift = Uint32(window.address)
    words = [*window.low, *window.high]
    for step in (2, 1):
        if 4 * step >= size:
            moved = (shift & (4 * step)) != 0
            words = [
                Uint32(select_(moved, far, near)) for near, far in zip(words, words[step:], strict=False)
            ]
    if size < 4:
        words = [_funnel_shift(low, high, shift * 8) for low, high in pairwise(words)]
    return words[0], words[1], words[2], words[3]


def _funnel_shift(low: Uint32, high: Uint32, bits: Uint32) -> Uint32:
    return cute.arch.inline_ptx(
        "shf.r.wrap.b32 {$w0}, {$r0}, {$r1}, {$r2};",
        write_only_types=[Uint32],
        read_only_args=[low, high, bits],
    )


def _mask(size: int, packet: Packet, wanted: Int32) -> Packet:
    words = list(packet)
    for index in range(4):
        left = wanted - 4 * index
        if size < 4:
            words[index] &= Uint32(0xFFFFFFFF) >> ((8 * cutlass.max(4 - left, 0)) & 31)
        words[index] = Uint32(select_(left > 0, words[index], Uint32(0)))
    return words[0], words[1], words[2], words[3]


@cute.jit
def _load_bytes(address: Int64, size: Int32) -> Packet:
    low, high = Uint64(0), Uint64(0)
    for done in cutlass.range(size, unroll=1):
        byte = memory.load_scalar(1, address + Int64(size - 1 - done), Boolean(True))
        low, high = (low << 8) | Uint64(byte), (high << 8) | (low >> 56)
    return memory.pack(8, [low, high])

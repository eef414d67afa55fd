"""Feeds an accumulator from dense memory, in aligned 128-bit loads at any length and alignment."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, cute, select_

from cute_vsum.kernels import memory
from cute_vsum.kernels.memory import Packet
from cute_vsum.kernels.place import Place
from cute_vsum.plan.spec import LINE_BYTES, PACKET_BYTES, KernelSpec, SpanShape, TableShape

# Adds a packet to an accumulator's state, and returns the new state.
Add = Callable[[Any, Packet], Any]


class Span(NamedTuple):
    """A stretch of memory as a ragged head, a body of whole cache lines and a ragged tail, in bytes."""

    body_address: Int64
    body: Int64
    head: Int32
    tail: Int32


def peel(address: Int64, size: Int64) -> Span:
    head = cutlass.min(-address & (LINE_BYTES - 1), size)
    tail = (size - head) & (LINE_BYTES - 1)
    return Span(address + head, size - head - tail, Int32(head), Int32(tail))


@cute.jit
def add_span(
    spec: Constexpr[KernelSpec], add: Constexpr[Add], state: Any, span: Span, shape: SpanShape, place: Place
) -> Any:
    workers = Int32(shape.workers)
    if place.split < workers:
        if shape.streaming != 0:
            state = _add_body(spec, add, state, span, place, place.split, workers, True)
        else:
            state = _add_body(spec, add, state, span, place, place.split, workers, False)
    if place.split == place.splits - 1:
        state = _add_ends(spec, add, state, span, place)
    return state


@cute.jit
def add_table(
    spec: Constexpr[KernelSpec],
    add: Constexpr[Add],
    state: Any,
    address: Int64,
    shape: TableShape,
    place: Place,
) -> Any:
    """Find the stretch that this block belongs to, and add the block's share of it."""
    table = memory.pointer(Int64, address)
    low, high = Int32(0), Int32(shape.entries)
    while high - low > 1:
        middle = (low + high) >> 1
        reached = _first_block(table, shape, middle) <= place.split
        low, high = Int32(select_(reached, middle, low)), Int32(select_(reached, high, middle))

    first = _first_block(table, shape, low)
    workers = _first_block(table, shape, high) - first
    span = peel(table[2 * low], table[2 * high + 1] - table[2 * low + 1])
    state = _add_body(spec, add, state, span, place, place.split - first, workers, True)
    if place.split == first + workers - 1:
        state = _add_ends(spec, add, state, span, place)
    return state


def _first_block(table: cute.Pointer, shape: TableShape, entry: Int32) -> Int32:
    return Int32(table[2 * entry + 1] >> shape.log_block_bytes) + entry


@cute.jit
def _add_body(
    spec: Constexpr[KernelSpec],
    add: Constexpr[Add],
    state: Any,
    span: Span,
    place: Place,
    worker: Int32,
    workers: Int32,
    streaming: Constexpr[bool],
) -> Any:
    # Tiles count down from the end, which is the part that a producer has left in L2.
    stripe = Uint32(place.lanes) * PACKET_BYTES
    tile = Int64(stripe * spec.loads)
    top = span.body - Int64(Uint32(worker)) * tile
    while top > 0:
        first = top - tile + Int64(Uint32(place.lane) * PACKET_BYTES)
        offsets = [first + Int64(stripe * load) for load in range(spec.loads)]
        packets = [
            memory.load_packet(span.body_address + offset, offset >= 0, streaming) for offset in offsets
        ]
        cute.arch.sync_warp()  # keeps ptxas from delaying the later loads to save registers
        for load in cutlass.range_constexpr(spec.loads):
            state = add(state, packets[load])
        top -= Int64(Uint32(workers)) * tile
    return state


@cute.jit
def _add_ends(spec: Constexpr[KernelSpec], add: Constexpr[Add], state: Any, span: Span, place: Place) -> Any:
    """Add the head and the tail, one element to a thread."""
    size = spec.element_bytes
    offset = place.lane * (size * spec.width)
    while offset < span.head + span.tail:
        skipped = Int64(select_(offset < span.head, Int64(0), span.body))
        address = span.body_address + Int64(offset - span.head) + skipped
        parts = [memory.load_scalar(size, address + part * size, Boolean(True)) for part in range(spec.width)]
        state = add(state, memory.pack(size, parts))
        offset += place.lanes * (size * spec.width)
    return state

"""How the register sums of a tile's blocks become one total. The scratch is zero before and after.

A partial is its own ready flag: it is encoded so that none of its words is zero. That spares each
block a fence and a ticket. The last block collects them. In a long grid so does one block in every
`RELAY_SPLITS`, and passes its sum on, which leaves the last one little to read.

A collector waits only for blocks of lower index. The GPU has started those before it, so the wait
ends whatever else is running. A collector that started early would be a little simpler, and could
deadlock against a kernel of higher priority that needs every SM.
"""

from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Float64, Int32, Int64, Uint32, cute

from cute_vsum.kernels import memory, registers
from cute_vsum.kernels.group_reduce import group_sum
from cute_vsum.kernels.place import Place
from cute_vsum.kernels.registers import Sums
from cute_vsum.kernels.store import store_totals
from cute_vsum.plan.spec import RELAY_SPLITS, KernelSpec

POLLED_WORDS = 4  # in flight in each of a collector's threads
SIGN_BIT = -(2**63)
READY_BIT = 2**32


@cute.jit
def finish_tile(spec: Constexpr[KernelSpec], sums: Sums, out: Int64, scratch: Int64, place: Place) -> None:
    later_splits = place.splits - 1 - place.split
    single_pass = Boolean(spec.finish == "single_pass")
    if single_pass & ((later_splits & (RELAY_SPLITS - 1)) == 0):
        sums = _collect(spec, sums, scratch, place, cutlass.max(place.split - RELAY_SPLITS, 0), place.split)
    sums = group_sum(spec, sums, place)
    if place.lane == 0:
        if cutlass.const_expr(spec.finish == "atomic"):
            _add_to_shared_total(spec, sums, out, scratch, place)
        elif single_pass & (later_splits == 0):
            store_totals(spec, sums, out, place)
        else:
            _publish(spec, sums, scratch, place)


@cute.jit
def finish_partials(spec: Constexpr[KernelSpec], out: Int64, scratch: Int64, place: Place) -> None:
    """The second of two passes."""
    sums = group_sum(
        spec, _collect(spec, registers.start(spec), scratch, place, Int32(0), place.splits), place
    )
    if place.lane == 0:
        store_totals(spec, sums, out, place)


def _slot(spec: KernelSpec, scratch: Int64, place: Place, split: Int32) -> cute.Pointer:
    index = (split * place.tiles + place.tile) * place.groups + place.group
    return memory.pointer(Int64, scratch) + index * spec.partial_words


def _encode(spec: KernelSpec, sums: Sums) -> list[Int64]:
    if spec.accumulator == "float64":
        return [total.bitcast(Int64) ^ Int64(SIGN_BIT) for total in sums]  # a sum is never -0.0
    if spec.accumulator == "float32":
        halves = [total.bitcast(Uint32) for total in sums]
    else:
        halves = [Uint32(total >> shift) for total in sums for shift in (0, 32)]
    return [Int64(half) | Int64(READY_BIT) for half in halves]


def _decode(spec: KernelSpec, words: list[Int64]) -> Sums:
    if spec.accumulator == "float64":
        return tuple((word ^ Int64(SIGN_BIT)).bitcast(Float64) for word in words)
    if spec.accumulator == "float32":
        return tuple(Uint32(word).bitcast(Float32) for word in words)
    return tuple((high << 32) | Int64(Uint32(low)) for low, high in zip(words[::2], words[1::2], strict=True))


def _publish(spec: KernelSpec, sums: Sums, scratch: Int64, place: Place) -> None:
    slot = _slot(spec, scratch, place, place.split)
    for index, word in enumerate(_encode(spec, sums)):
        memory.store_coherent(slot + index, word)


@cute.jit
def _collect(
    spec: Constexpr[KernelSpec], sums: Sums, scratch: Int64, place: Place, first: Int32, end: Int32
) -> Sums:
    """Add the partials of a range of splits, dealt to the lanes in turn, and clear them."""
    batch = max(POLLED_WORDS // spec.partial_words, 1)
    while first < end:
        splits = [first + index * place.lanes + place.lane for index in range(batch)]
        partials = [[Int64(0)] * spec.partial_words for _ in splits]
        # The whole warp leaves together: after a divergent wait, shuffles take a slow path.
        waiting = Boolean(True)
        while waiting:
            partials = [_poll(spec, _slot(spec, scratch, place, split), split < end) for split in splits]
            waiting = cute.arch.vote_any_sync(_any_missing(partials))
        for index in cutlass.range_constexpr(batch):
            sums = registers.merge(sums, _decode(spec, partials[index]))
            if splits[index] < end:
                _clear(spec, _slot(spec, scratch, place, splits[index]))
        first += batch * place.lanes
    return sums


def _poll(spec: KernelSpec, slot: cute.Pointer, present: Boolean) -> list[Int64]:
    nothing = _encode(spec, registers.start(spec))
    return [memory.load_coherent(slot + index, present, word) for index, word in enumerate(nothing)]


def _any_missing(partials: list[list[Int64]]) -> Boolean:
    missing = Boolean(False)
    for words in partials:
        for word in words:
            missing |= word == 0
    return missing


def _clear(spec: KernelSpec, slot: cute.Pointer) -> None:
    for index in range(spec.partial_words):
        slot[index] = Int64(0)


@cute.jit
def _add_to_shared_total(
    spec: Constexpr[KernelSpec], sums: Sums, out: Int64, scratch: Int64, place: Place
) -> None:
    """Scratch: the ticket, then the totals. Floats meet in float64, as float32 atomics flush subnormals."""
    dtype: Any = Int64 if cutlass.const_expr(spec.accumulator == "int64") else Float64
    if place.splits == 1:
        store_totals(spec, sums, out, place)
    else:
        totals = memory.pointer(dtype, scratch) + 1
        for index in cutlass.range_constexpr(spec.width):
            memory.add_atomically(totals + index, dtype(sums[index]))
        if memory.arrive_last(memory.pointer(Int64, scratch), place.splits):
            store_totals(
                spec, tuple([memory.take(totals + index) for index in range(spec.width)]), out, place
            )

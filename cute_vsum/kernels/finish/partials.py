"""Carries register sums from block to block. The workspace is zero before and after.

A partial is its own ready flag: it is encoded so that none of its words is zero. That spares each
block a fence and a ticket.

A collector waits only for blocks of lower index. The GPU has started those before it, so the wait
ends whatever else is running. A collector that started early would be a little simpler, and could
deadlock against a kernel of higher priority that needs every SM.
"""

from functools import reduce
from operator import or_
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, cute

from cute_vsum.kernels.accumulate import registers
from cute_vsum.kernels.accumulate.registers import Sums
from cute_vsum.kernels.load.place import Place
from cute_vsum.kernels.primitives import control, memory
from cute_vsum.kernels.primitives.arithmetic import halves, joined, where
from cute_vsum.plan.spec import FIRST_PARTIAL_WORD, KernelSpec

# In flight in each of a collector's threads.
POLLED_WORDS = {"span": 4, "list": 4, "each": 4, "rows": 8, "columns": 16}
MOST_POLLED_WITH_A_FALLBACK = 12  # which keeps registers for starting over; with more, DSL 4.9.1 spills
SIGN_BIT = -(2**63)
READY_BIT = 2**32


def publish(spec: KernelSpec, sums: Sums, workspace: Int64, place: Place) -> None:
    slot = _slot(spec, workspace, place, place.split)
    for index, word in enumerate(_encode(spec, sums)):
        memory.store_coherent(slot + index, word)


@cute.jit
def collect(spec: KernelSpec, sums: Sums, workspace: Int64, place: Place, first: Int32, end: Int32) -> Sums:
    """Add a range of splits' partials, dealt to the members. Clear them, unless a fallback may want them."""
    while first < end:
        partials = [_poll(spec, *slot) for slot in _batch(spec, workspace, place, first, end)]
        # The whole warp goes on together: after a divergent wait, shuffles take a slow path.
        if cutlass.not_(cute.arch.vote_any_sync(_any_missing(partials))):
            for index in cutlass.range_constexpr(len(partials)):
                sums = registers.merge(spec, sums, _decode(spec, partials[index]))
            if cutlass.const_expr(spec.fallback is None):
                _clear_batch(spec, workspace, place, first, end)
            first += len(partials) * place.members
    return sums


def read(spec: KernelSpec, workspace: Int64, place: Place, split: Int32) -> Sums:
    """Return a partial that has been collected and not cleared."""
    return _decode(spec, _poll(spec, _slot(spec, workspace, place, split), Boolean(True)))


@cute.jit
def clear_collected(spec: KernelSpec, workspace: Int64, place: Place) -> None:
    if place.active:
        for split in cutlass.range(place.member, place.split, place.members, unroll=1):
            _clear(spec, _slot(spec, workspace, place, split))


def ticket_of(spec: KernelSpec, workspace: Int64, place: Place) -> cute.Pointer:
    """Where all splits add into one place, a tile has a ticket and then each team's words."""
    words = place.teams * spec.partial_words + 1
    return memory.pointer(Int64, workspace) + (FIRST_PARTIAL_WORD + place.tile * words)


def shared_total(spec: KernelSpec, workspace: Int64, place: Place) -> cute.Pointer:
    return ticket_of(spec, workspace, place) + (1 + place.team * spec.partial_words)


def add_to_shared_total(spec: KernelSpec, sums: Sums, workspace: Int64, place: Place) -> Boolean:
    """Tell whether this was the last split. Only one output may use it."""
    for cell, word in zip(_atomic_cells(spec, workspace, place), sums, strict=True):
        memory.add_atomically(cell, cell.dtype(word))
    return memory.arrive_last(ticket_of(spec, workspace, place), place.splits)


def take_shared_total(spec: KernelSpec, workspace: Int64, place: Place) -> Sums:
    return tuple(map(memory.take, _atomic_cells(spec, workspace, place)))


def _atomic_cells(spec: KernelSpec, workspace: Int64, place: Place) -> list[cute.Pointer]:
    """Floats meet in float64, because float32 atomics flush subnormals."""
    dtype: Any = Int64 if registers.word_type(spec) is Int64 else Float64
    words = memory.pointer(dtype, shared_total(spec, workspace, place).toint())
    return [words + channel for channel in range(spec.problem.channels)]


def _slot(spec: KernelSpec, workspace: Int64, place: Place, split: Int32) -> cute.Pointer:
    """A team's partials lie side by side, as do the members that collect them."""
    index = place.earlier_splits * place.teams + place.team * place.splits + split
    return memory.pointer(Int64, workspace) + (FIRST_PARTIAL_WORD + index * spec.partial_words)


def _batch(
    spec: KernelSpec, workspace: Int64, place: Place, first: Int32, end: Int32
) -> list[tuple[cute.Pointer, Boolean]]:
    """Return the slots that a member polls at once, and whether each exists."""
    left = where(place.active, end - first - place.member, 0)
    slot, slots = _slot(spec, workspace, place, first + place.member), []
    words = POLLED_WORDS[spec.mapping]
    words = words if spec.fallback is None else min(words, MOST_POLLED_WITH_A_FALLBACK)
    for _ in range(max(words // spec.partial_words, 1)):
        slots.append((slot, left > 0))
        slot, left = slot + place.members * spec.partial_words, left - place.members
    return slots


@cute.jit
def _clear_batch(spec: KernelSpec, workspace: Int64, place: Place, first: Int32, end: Int32) -> None:
    slots = _batch(spec, workspace, place, control.opaque(first), end)  # kept from the poll, they would spill
    for index in cutlass.range_constexpr(len(slots)):
        slot, present = slots[index]
        if present:
            _clear(spec, slot)


def _encode(spec: KernelSpec, sums: Sums) -> list[Int64]:
    if spec.passes_on_lossless:
        sums = sums[::2]
    if spec.problem.epilogue.summary is not None:  # whose words may be -0.0
        sums = tuple(word + 0.0 for word in sums)
    if sums[0].dtype is Float64:
        return [word.bitcast(Int64) ^ Int64(SIGN_BIT) for word in sums]  # a sum is never -0.0
    if sums[0].dtype is Float32:
        narrow = [word.bitcast(Uint32) for word in sums]
    else:
        narrow = [half for word in sums for half in halves(word)]
    return [Int64(word) | Int64(READY_BIT) for word in narrow]


def _decode(spec: KernelSpec, words: list[Int64]) -> Sums:
    if registers.word_type(spec) is Float64:
        sums = tuple((word ^ Int64(SIGN_BIT)).bitcast(Float64) for word in words)
        if spec.passes_on_lossless:
            return tuple(word for total in sums for word in (total, Float64(0) - total))
        return sums
    if registers.word_type(spec) is Float32:
        return tuple(Uint32(word).bitcast(Float32) for word in words)
    return tuple(Int64(joined(low, high)) for low, high in zip(words[::2], words[1::2], strict=True))


def _poll(spec: KernelSpec, slot: cute.Pointer, present: Boolean) -> list[Int64]:
    nothing = _encode(spec, registers.zero(spec))
    return [memory.load_coherent(slot + index, present, word) for index, word in enumerate(nothing)]


def _any_missing(partials: list[list[Int64]]) -> Boolean:
    return reduce(or_, (word == 0 for words in partials for word in words))


def _clear(spec: KernelSpec, slot: cute.Pointer) -> None:
    for index in range(spec.partial_words):
        slot[index] = Int64(0)

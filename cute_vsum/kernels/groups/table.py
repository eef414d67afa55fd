"""Fixed-point totals that any thread adds into, by integer atomics and so in any order.

`plan.table` has the layout. Each block also has a *cache* of words in shared memory, where the first word
to come to a slot keeps it: popular words come early, and so seldom meet in the table.
"""

from functools import reduce
from operator import mul
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint8, Uint32, cute

from cute_vsum.ir import Product
from cute_vsum.kernels.accumulate import superaccumulator
from cute_vsum.kernels.accumulate.superaccumulator import Digits
from cute_vsum.kernels.primitives import control, limbs, memory
from cute_vsum.kernels.primitives.arithmetic import joined, where
from cute_vsum.plan import table
from cute_vsum.plan.spec import KernelSpec
from cute_vsum.plan.superaccumulator import LIMB_BITS, LOG_LIMB_BITS

LOG_SLOTS = 12
SLOTS = 2**LOG_SLOTS
GOLDEN_RATIO = 0x9E3779B1  # in 32 bits; its multiples spread neighbouring words evenly over the slots
PLANE_CEILING = 2**10  # the header counts the lowest plane down from here, so that zero stands for none


class Table(NamedTuple):
    address: Int64
    pitch: Int32  # outputs
    spare_planes: Int32  # for carries, above the highest that was added to
    first_plane: Int32  # of the window
    end_plane: Int32
    name_words: Int32
    is_second_round: Boolean


class Used(NamedTuple):
    """The planes that a thread has added to, as the header holds them."""

    below_ceiling: Int32
    end: Int32


@cute.jit
def exit_if_idle(spec: KernelSpec, totals: Table) -> None:
    """The first round notes in the header the planes of all terms, even of those that it leaves."""
    if totals.is_second_round:
        first, end = _used_planes(spec, totals)
        is_in_window = (first >= totals.first_plane) & (end <= totals.end_plane)
        control.exit_if(is_in_window & cutlass.not_(_has_flags(totals)))


@cute.jit
def clear(spec: KernelSpec, totals: Table) -> None:
    """Zero what this round may write. Every thread of the grid must call this."""
    if totals.is_second_round:
        if _has_flags(totals):
            _clear_planes(spec, totals, Int32(table.FLAG_PLANE), Int32(0))
        first, end = _used_planes(spec, totals)
        _clear_planes(spec, totals, first, totals.first_plane)
        _clear_planes(spec, totals, totals.end_plane, end)
    else:
        _clear_words(spec, totals, -table.HEADER_WORDS - totals.name_words, Int32(0))
        _clear_planes(spec, totals, totals.first_plane, totals.end_plane)


@cute.jit
def open_cache(spec: KernelSpec) -> cute.Pointer:
    """For each slot its word's place plus one; then all low halves, all high ones, and a `Used`."""
    cache = memory.shared_array(Int32, 3 * SLOTS + 2)
    for cell in cutlass.range(cute.arch.thread_idx()[0], 3 * SLOTS + 2, spec.max_threads):
        cache[cell] = Int32(0)
    cute.arch.sync_threads()
    return cache


@cute.jit
def flush_cache(spec: KernelSpec, totals: Table, cache: cute.Pointer, used: Used) -> None:
    thread = cute.arch.thread_idx()[0]
    memory.raise_atomically(cache + 3 * SLOTS, used.below_ceiling, "cta")
    memory.raise_atomically(cache + (3 * SLOTS + 1), used.end, "cta")
    cute.arch.sync_threads()
    if thread < 2:
        memory.raise_atomically(_header(totals) + thread, cache[3 * SLOTS + thread], "gpu")
    for slot in cutlass.range(thread, SLOTS, spec.max_threads, unroll=1):
        value = Int64(joined(cache[slot + SLOTS], cache[slot + 2 * SLOTS]))
        if value != 0:
            memory.add_and_go_on(_words(totals) + (cache[slot] - 1), value)


def add(
    spec: KernelSpec, totals: Table, cache: cute.Pointer, output: Int32, product: Product, used: Used
) -> Used:
    if spec.has_cells:
        digits, special = superaccumulator.FORMS[spec.accumulator].digits(spec, product)
    else:
        digits, special = [(Int32(0), reduce(mul, (factor.widened(Int64) for factor in product)))], Float32(0)
    return _add_digits(spec, totals, cache, output, digits, special, used)


@cute.jit
def pass_carries(spec: KernelSpec, totals: Table, output: Int32) -> None:
    """Leave every plane of an output's channel room for as many additions as at first."""
    first, end = _used_planes(spec, totals)
    spacing, carry = table.planes(spec).spacing, Int64(0)
    for plane in cutlass.range(first, end, unroll=1):
        word = _words(totals) + _place(spec, totals, output, plane)
        total = word[0] + carry
        carry = where(plane < end - 1, (total + 2 ** (spacing - 1)) >> spacing, 0)
        word[0] = total - (carry << spacing)


def note_names(totals: Table, groups: list[Int64], present: list[Boolean]) -> None:
    """A cached look spares a popular group's byte a store from each of its rows."""
    known = [is_named(totals, group, flag) for group, flag in zip(groups, present, strict=True)]
    for group, flag, is_known in zip(groups, present, known, strict=True):
        memory.store_if(flag & cutlass.not_(is_known), memory.pointer(Uint8, _name(totals, group)), Uint8(1))


def is_named(totals: Table, group: Int64, present: Boolean) -> Boolean:
    return memory.load_words(_name(totals, group), 1, present, False)[0] != 0


def read_integer(spec: KernelSpec, totals: Table, output: Int32) -> Int64:
    return _words(totals)[_place(spec, totals, output, Int32(0))]


@cute.jit
def read_limbs(spec: KernelSpec, totals: Table, output: Int32, cells: cute.Pointer) -> None:
    """Fill a settled channel of a fixed-point column."""
    flags = Int64(0)
    if _has_flags(totals):
        flags = _words(totals)[output]
    for row in cutlass.range(len(spec.limbs), unroll=4):
        cells[row * spec.max_threads] = Int64(0)
    own = superaccumulator.flags_of(spec, cells)
    own[0], own[spec.max_threads] = Int64(Uint32(flags)), flags >> 32
    first, end = _used_planes(spec, totals)
    for plane in cutlass.range(first, end, unroll=2):
        low, high = limbs.split(_words(totals)[_place(spec, totals, output, plane)])
        position = plane * table.planes(spec).spacing
        cell = cells + (position >> LOG_LIMB_BITS) * spec.max_threads
        shift = Int64(position & (LIMB_BITS - 1))
        cell[0] = cell[0] + (low << shift)
        cell[spec.max_threads] = cell[spec.max_threads] + (high << shift)  # the top limb has nothing above it


def _name(totals: Table, group: Int64) -> Int64:
    return totals.address - 1 - group


def _header(totals: Table) -> cute.Pointer:
    return memory.pointer(Int32, totals.address)


def _words(totals: Table) -> cute.Pointer:
    return memory.pointer(Int64, totals.address) + table.HEADER_WORDS


def _place(spec: KernelSpec, totals: Table, output: Int32, plane: Int32) -> Int32:
    return output + (plane + table.flag_planes(spec)) * (totals.pitch * spec.problem.channels)


def _used_planes(spec: KernelSpec, totals: Table) -> tuple[Int32, Int32]:
    header, most = _header(totals), table.planes(spec).filled + table.planes(spec).spare
    return PLANE_CEILING - header[0], cutlass.min(header[1] + totals.spare_planes, most)


def _has_flags(totals: Table) -> Boolean:
    return _header(totals)[2] != 0


def _is_in_round(totals: Table, plane: Int32) -> Boolean:
    return ((plane < totals.first_plane) | (plane >= totals.end_plane)) == totals.is_second_round


def _clear_planes(spec: KernelSpec, totals: Table, first: Int32, end: Int32) -> None:
    first = cutlass.min(first, end)  # which would otherwise overflow, where nothing was added
    _clear_words(spec, totals, *(_place(spec, totals, Int32(0), plane) for plane in (first, end)))


@cute.jit
def _clear_words(spec: KernelSpec, totals: Table, begin: Int32, end: Int32) -> None:
    own = begin + cute.arch.block_idx()[0] * spec.max_threads + cute.arch.thread_idx()[0]
    for word in cutlass.range(own, end, cute.arch.grid_dim()[0] * spec.max_threads, unroll=1):
        _words(totals)[word] = Int64(0)


@cute.jit
def _add_digits(
    spec: KernelSpec,
    totals: Table,
    cache: cute.Pointer,
    output: Int32,
    digits: Digits,
    special: Any,
    used: Used,
) -> Used:
    if abs(special) < special.dtype(float("inf")):
        for index in cutlass.range_constexpr(len(digits)):
            plane, value = digits[index]
            if value != 0:
                if _is_in_round(totals, plane):
                    _add_to_word(totals, cache, _place(spec, totals, output, plane), value)
                used = Used(*map(cutlass.max, used, (PLANE_CEILING - plane, plane + 1)))
    else:
        _raise_flags(totals, output, special)
    return used


@cute.jit
def _raise_flags(totals: Table, output: Int32, special: Any) -> None:
    """NaN raises both."""
    halves = memory.pointer(Int32, (_words(totals) + output).toint())
    memory.store_coherent(_header(totals) + 2, Int32(1))
    is_due = _is_in_round(totals, Int32(table.FLAG_PLANE))
    if is_due & cutlass.not_(special < 0):
        memory.store_coherent(halves, Int32(1))
    if is_due & cutlass.not_(special > 0):
        memory.store_coherent(halves + 1, Int32(1))


@cute.jit
def _add_to_word(totals: Table, cache: cute.Pointer, word: Int32, value: Int64) -> None:
    slot = cache + Int32((Uint32(word) * Uint32(GOLDEN_RATIO)) >> (32 - LOG_SLOTS))
    owner = cute.arch.load(slot, Int32, sem="relaxed", scope="cta")
    if owner == 0:
        owner = cute.arch.atomic_cas(slot, cmp=Int32(0), val=word + 1, sem="relaxed", scope="cta")
    if (owner == 0) | (owner == word + 1):  # shared memory has no 64-bit addition
        before = Uint32(memory.add_in_block(slot + SLOTS, Int32(value)))
        memory.add_in_block(slot + 2 * SLOTS, Int32(value >> 32) + Int32(before + Uint32(value) < before))
    else:
        memory.add_and_go_on(_words(totals) + word, value)

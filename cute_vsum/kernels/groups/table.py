"""Fixed-point totals that any thread adds into, by integer atomics and so in any order.

The *table* has a plane for each of an output's words. A limb that overflows passes the carry on, so it
takes any number of additions. Each block also has a *cache* of words in shared memory, where the first
word to come to a slot keeps it: popular words come early, and so seldom meet in the table.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Float64, Int32, Int64, Uint32, cute, select_

from cute_vsum.kernels.accumulate import fixed_point, terms
from cute_vsum.kernels.accumulate.terms import Product
from cute_vsum.kernels.primitives import memory
from cute_vsum.plan.fixed_point import LIMB_BITS
from cute_vsum.plan.spec import KernelSpec

LOG_SLOTS = 12
SLOTS = 2**LOG_SLOTS
GOLDEN_RATIO = 0x9E3779B1  # in 32 bits; its multiples spread neighbouring words evenly over the slots


class Table(NamedTuple):
    address: Int64
    pitch: Int32  # words in a plane
    cache: cute.Pointer  # for each slot its word's place plus one, then all low halves, then all high ones


@cute.jit
def open_cache(spec: Constexpr[KernelSpec], address: Int64, pitch: Int32) -> Table:
    cache = memory.shared_array(Int32, 3 * SLOTS)
    for slot in cutlass.range(cute.arch.thread_idx()[0], 3 * SLOTS, spec.max_threads):
        cache[slot] = Int32(0)
    cute.arch.sync_threads()
    return Table(address, pitch, cache)


@cute.jit
def flush_cache(spec: Constexpr[KernelSpec], table: Table) -> None:
    cute.arch.sync_threads()
    for slot in cutlass.range(cute.arch.thread_idx()[0], SLOTS, spec.max_threads, unroll=1):
        value = (Int64(table.cache[slot + 2 * SLOTS]) << 32) | Int64(Uint32(table.cache[slot + SLOTS]))
        _add_to_table(spec, table, table.cache[slot] - 1, value)


def add(spec: KernelSpec, table: Table, output: Int32, channel: int, product: Product) -> None:
    first = output + table.pitch * (channel * (spec.node_words // spec.problem.channels))
    if spec.accumulator == "int64":
        value = Int64(1)
        for factor in product:
            value *= factor.widened(Int64)
        _add_to_word(spec, table, first, value)
    elif spec.accumulator == "bins":
        _add_float32(spec, table, first, product[0].widened(Float32))
    elif spec.problem.term.can_be_exact:
        _add_pieces(spec, table, first, terms.exact_pieces(product), fixed_point.scaled_down(product))
    else:  # the products are rounded, and only their sum is exact
        rounded = terms.rounded(product)
        _add_pieces(spec, table, first, [rounded], rounded)


@cute.jit
def _add_float32(spec: Constexpr[KernelSpec], table: Table, first: Int32, value: Float32) -> None:
    """One addition takes the whole mantissa. The lowest limb starts at the last bit of exponent 0."""
    bits = value.bitcast(Int32)
    exponent = (bits >> 23) & 0xFF
    mantissa = (bits & 0x7FFFFF) | (cutlass.min(exponent, 1) << 23)
    position = cutlass.max(exponent, 1)
    if exponent == 0xFF:
        _raise_flags(spec, table, first, value)
    else:
        word = Int64(Int32(select_(bits < 0, -mantissa, mantissa))) << Int64(position & (LIMB_BITS - 1))
        _add_to_word(spec, table, first + (position >> 5) * table.pitch, word)


@cute.jit
def _add_pieces(
    spec: Constexpr[KernelSpec], table: Table, first: Int32, pieces: list[Float64], special: Float64
) -> None:
    if abs(special) < Float64(float("inf")):
        for index in cutlass.range_constexpr(len(pieces)):
            row, low, high = fixed_point.in_two_limbs(spec, pieces[index])
            _add_to_word(spec, table, first + row * table.pitch, low)
            _add_to_word(spec, table, first + (row + 1) * table.pitch, high)
    else:
        _raise_flags(spec, table, first, special)


@cute.jit
def _raise_flags(spec: Constexpr[KernelSpec], table: Table, first: Int32, special: Any) -> None:
    flags = memory.pointer(Int64, table.address) + (first + len(spec.limbs) * table.pitch)
    if cutlass.not_(special < 0):  # NaN raises both
        memory.store_coherent(flags, Int64(1))
    if cutlass.not_(special > 0):
        memory.store_coherent(flags + table.pitch, Int64(1))


@cute.jit
def _add_to_word(spec: Constexpr[KernelSpec], table: Table, word: Int32, value: Int64) -> None:
    if value != 0:
        slot = table.cache + Int32((Uint32(word) * Uint32(GOLDEN_RATIO)) >> (32 - LOG_SLOTS))
        if _claim(slot, word + 1):
            low_before = Uint32(_add_in_block(slot + SLOTS, Int32(value)))
            high = Int32(value >> 32) + Int32(low_before + Uint32(value) < low_before)
            value = _carry(spec, _add_in_block(slot + 2 * SLOTS, high), high)
            word += 2 * table.pitch
        _add_to_table(spec, table, word, value)


@cute.jit
def _claim(slot: cute.Pointer, tag: Int32) -> Boolean:
    owner = cute.arch.load(slot, Int32, sem="relaxed", scope="cta")
    if owner == 0:
        owner = cute.arch.atomic_cas(slot, cmp=Int32(0), val=tag, sem="relaxed", scope="cta")
    return (owner == 0) | (owner == tag)


def _add_in_block(half: cute.Pointer, value: Int32) -> Int32:
    """Shared memory has no 64-bit addition."""
    return cute.arch.atomic_add(half, value, sem="relaxed", scope="cta")


@cute.jit
def _add_to_table(spec: Constexpr[KernelSpec], table: Table, word: Int32, value: Int64) -> None:
    while value != 0:
        value = _carry(spec, memory.add_atomically(memory.pointer(Int64, table.address) + word, value), value)
        word += 2 * table.pitch


def _carry(spec: KernelSpec, before: Any, added: Any) -> Int64:
    """Return what a signed addition that wrapped owes to the limb two above. An int64 total may wrap."""
    if spec.accumulator == "int64":
        return Int64(0)
    after = before + added
    wrapped = ((before ^ after) & (added ^ after)) < 0
    return Int64(select_(wrapped, Int64(added >> (added.dtype.width - 1)) | 1, Int64(0)))

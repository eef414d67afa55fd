"""Fixed-point totals that any thread adds into, by integer atomics and so in any order.

The *table* has a plane for each of an output's words. A limb that overflows passes the carry on, so it
takes any number of additions. Each block also has a *cache* of words in shared memory, where the first
word to come to a slot keeps it: popular words come early, and so seldom meet in the table.
"""

from functools import reduce
from operator import mul, or_
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Float64, Int32, Int64, Uint32, cute, select_

from cute_vsum.kernels.accumulate import fixed_point, terms
from cute_vsum.kernels.accumulate.terms import Product
from cute_vsum.kernels.primitives import arithmetic, memory
from cute_vsum.plan.fixed_point import LIMB_BITS
from cute_vsum.plan.spec import KernelSpec

LOG_SLOTS = 12
SLOTS = 2**LOG_SLOTS
GOLDEN_RATIO = 0x9E3779B1  # in 32 bits; its multiples spread neighbouring words evenly over the slots


class Table(NamedTuple):
    address: Int64
    pitch: Int32  # words in a plane
    cache: cute.Pointer  # for each slot its word's place plus one, then all low halves, then all high ones


class Addition(NamedTuple):
    word: Int32
    value: Int64  # zero if there is nothing to add, and the word may then be anything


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
        _add_to_table(spec, table, [Addition(table.cache[slot] - 1, value)])


def additions_of(
    spec: KernelSpec, table: Table, output: Int32, channel: int, product: Product, is_wanted: Boolean
) -> list[Addition]:
    """Return what a product adds to an output's limbs. One that is not finite raises its flags instead."""
    first = output + table.pitch * (channel * (spec.node_words // spec.problem.channels))
    if spec.accumulator == "int64":
        return [
            Addition(
                first,
                arithmetic.or_zero(is_wanted, reduce(mul, (factor.widened(Int64) for factor in product))),
            )
        ]
    if spec.accumulator == "bins":
        special = product[0].widened(Float32)
        rows = [_in_one_limb(special)]
    else:
        pieces, special = _pieces(spec, product)
        limbs = [fixed_point.in_two_limbs(spec, piece) for piece in pieces]
        rows = [pair for row, low, high in limbs for pair in ((row, low), (row + 1, high))]
    is_finite = abs(special) < special.dtype(float("inf"))
    _raise_flags(table, first + len(spec.limbs) * table.pitch, special, is_wanted & cutlass.not_(is_finite))
    return [
        Addition(first + row * table.pitch, arithmetic.or_zero(is_wanted & is_finite, value))
        for row, value in rows
    ]


def add(spec: KernelSpec, table: Table, additions: list[Addition]) -> None:
    _add_to_table(spec, table, [_through_cache(spec, table, *addition) for addition in additions])


def _in_one_limb(value: Float32) -> tuple[Int32, Int64]:
    """The lowest limb starts at the last bit that exponent 0 would have."""
    bits = value.bitcast(Int32)
    exponent = (bits >> 23) & 0xFF
    mantissa = (bits & 0x7FFFFF) | (cutlass.min(exponent, 1) << 23)
    position = cutlass.max(exponent, 1)
    return position >> 5, Int64(Int32(select_(bits < 0, -mantissa, mantissa))) << Int64(
        position & (LIMB_BITS - 1)
    )


def _pieces(spec: KernelSpec, product: Product) -> tuple[list[Float64], Float64]:
    """Also return a value that is finite if they are. With a float64 factor, only the products' sum is exact."""
    if spec.problem.term.can_be_exact:
        return terms.exact_pieces(product), fixed_point.scaled_down(product)
    rounded = terms.rounded(product)
    return [rounded], rounded


@cute.jit
def _raise_flags(table: Table, word: Int32, special: Any, is_wanted: Boolean) -> None:
    if is_wanted:
        flags = memory.pointer(Int64, table.address) + word
        if cutlass.not_(special < 0):  # NaN raises both
            memory.store_coherent(flags, Int64(1))
        if cutlass.not_(special > 0):
            memory.store_coherent(flags + table.pitch, Int64(1))


@cute.jit
def _through_cache(spec: Constexpr[KernelSpec], table: Table, word: Int32, value: Int64) -> Addition:
    """Return what is left for the table: all of it, or a carry."""
    slot = table.cache + Int32((Uint32(word) * Uint32(GOLDEN_RATIO)) >> (32 - LOG_SLOTS))
    owner = cute.arch.load(slot, Int32, sem="relaxed", scope="cta")
    if (value != 0) & ((owner == 0) | (owner == word + 1)):
        if owner == 0:
            owner = cute.arch.atomic_cas(slot, cmp=Int32(0), val=word + 1, sem="relaxed", scope="cta")
        if (owner == 0) | (owner == word + 1):  # shared memory has no 64-bit addition
            low_before = Uint32(memory.add_in_block(slot + SLOTS, Int32(value)))
            high = Int32(value >> 32) + Int32(low_before + Uint32(value) < low_before)
            value = _carry(spec, memory.add_in_block(slot + 2 * SLOTS, high), high)
            word += 2 * table.pitch
    return Addition(word, value)


@cute.jit
def _add_to_table(spec: Constexpr[KernelSpec], table: Table, additions: list[Addition]) -> None:
    carries = _add_at_once(spec, table, additions)
    if _any(
        carries
    ):  # the common path stays out of the loop, after which a warp need not come together again
        while _any(carries):
            carries = _add_at_once(spec, table, carries)


def _add_at_once(spec: KernelSpec, table: Table, additions: list[Addition]) -> list[Addition]:
    """Return the carries."""
    words = memory.pointer(Int64, table.address)
    befores = [
        memory.add_unless_zero((words + word).toint(), value, spec.finish == "atomic")
        for word, value in additions
    ]
    return [
        Addition(word + 2 * table.pitch, _carry(spec, before, value))
        for (word, value), before in zip(additions, befores, strict=True)
    ]


def _any(additions: list[Addition]) -> Boolean:
    return reduce(or_, (addition.value for addition in additions)) != 0


def _carry(spec: KernelSpec, before: Any, added: Any) -> Int64:
    """Return what a signed addition that wrapped owes to the limb two above. An int64 total may wrap."""
    if spec.accumulator == "int64":
        return Int64(0)
    after = before + added
    wrapped = ((before ^ after) & (added ^ after)) < 0
    return Int64(select_(wrapped, Int64(added >> (added.dtype.width - 1)) | 1, Int64(0)))

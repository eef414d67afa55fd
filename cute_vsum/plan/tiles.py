"""Chooses how a strided sum's work is dealt to threads.

The constants were fitted on an NVIDIA H100 80GB HBM3, to shapes of other seeds than the benchmark's, and
are used on every card.
"""

from typing import NamedTuple

from cute_vsum.plan.grids import MAX_BLOCKS
from cute_vsum.plan.spec import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP_THREADS, KernelSpec
from cute_vsum.plan.tuning import Card

THREADS = 256
VECTOR_LOADS, WORD_LOADS, SCALAR_LOADS = 4, 8, 16  # in flight in a thread
MAX_SPLITS = 16384
MAX_THREAD_WORDS = 16  # of running sums, where a thread serves a vector of outputs

SMALL_TERMS = 2**22  # up to here latency decides, and beyond it bandwidth
SHORT_COUNT = 4  # columns this short need vectors of outputs to keep enough loads in flight
FULL_CARD_THREADS_PER_MULTIPROCESSOR = 1024
TILE_COLUMNS = 32  # where the outputs are many and long
MOST_COLLECTED_PARTIALS = 8192  # by one block
SUMMARY_BATCHES = 4  # that a member makes in a row; fitted on an NVIDIA H200


class Magnitudes(NamedTuple):
    """The largest sum of a class. The *run* is the input's fastest axis. All are powers of two."""

    is_columns: bool  # the run is kept
    items: int  # that a vector along the run can have, if all are whole and for columns aligned
    run: int
    outputs: int
    length: int  # terms for each output
    has_one_run: bool  # of the input, for each output; a mask or weights may have several

    @property
    def terms(self) -> int:
        return self.outputs * self.length


class Deal(NamedTuple):
    is_columns: bool
    items: int
    loads: int
    teams: int  # at most
    members: int
    batches: int = 1  # of loads, that a member makes before another split is worth its while
    splits: int = 1  # at most
    blocks: int = MAX_BLOCKS  # at most, from splitting


def deal(spec: KernelSpec, sizes: Magnitudes, threads: int, card: Card) -> Deal:
    return (_deal_columns if sizes.is_columns else _deal_rows)(spec, sizes, threads, card)


def min_blocks(spec: KernelSpec) -> int:
    """Return the blocks that an SM must have registers for. Only the simple kernels fit without spills."""
    simple = spec.is_simple and not spec.wide and spec.summed_ndim <= 2
    is_heavy = spec.accumulator.is_heavy or spec.with_fallback().accumulator.is_heavy
    if not simple or is_heavy or spec.items > 8:
        return 1
    is_long = spec.accumulator.avoids_float64 or (spec.fallback is not None and spec.loads == SCALAR_LOADS)
    if is_long and spec.arch >= 120:  # DSL 4.6.2 spills with more
        return 2
    is_tight = (spec.is_bounds and spec.width > 4) or (spec.fallback is not None and spec.arch != 90)
    # Short of registers, the compiler starts on a batch's first vector before it loads the others.
    is_tight |= spec.loads == WORD_LOADS and spec.items >= 4 and spec.fallback is None
    return 3 if is_tight else 4


def _deal_rows(spec: KernelSpec, sizes: Magnitudes, threads: int, card: Card) -> Deal:
    """For batch invariance, the deal for a row of one run follows from its length alone."""
    widest = max(spec.value_bytes)
    is_full = sizes.items * widest >= VECTOR_BYTES
    is_narrow = widest <= 2 and not is_full  # a batch of loads is few bytes, so a member makes several
    items = sizes.items if is_full or (is_narrow and sizes.length >= WARP_THREADS) else 1
    vectors = sizes.length // items
    if is_full:
        loads = min(vectors, VECTOR_LOADS)
    else:
        loads = min(_scalar_loads(spec, vectors), WORD_LOADS if items > 1 else SCALAR_LOADS)
    batches, least_batches = max(vectors // loads, 1), 2 if is_narrow else 1
    wanted = _full_card(card) // sizes.outputs

    if spec.has_cells:  # any order will do, and a thread's cells are slow to set up and to settle
        members = min(batches, threads, max(wanted, batches // 16, 1))
        blocks = 2 * _full_card(card) // threads
        return Deal(False, items, loads, threads // members, members, 4, MAX_SPLITS, blocks)
    if not sizes.has_one_run and sizes.outputs >= WARP_THREADS:
        # Neighbouring teams share the sectors of a short run.
        most = WARP_THREADS if sizes.run * widest <= SECTOR_BYTES else threads
        members = min(max(batches // least_batches, 1), most, max(wanted, 8))
        splits = 1 if members < WARP_THREADS or batches <= 8 * members else MAX_SPLITS
        return Deal(False, items, loads, threads // members, members, 2 * least_batches, splits)
    if spec.problem.epilogue.summary is not None:  # a merge costs as much as a batch
        if batches > SUMMARY_BATCHES * threads:
            return Deal(False, items, loads, 1, threads, 2 * SUMMARY_BATCHES, MAX_SPLITS)
        members = min(batches, max(batches // SUMMARY_BATCHES, 2))
        return Deal(False, items, loads, threads // members, members)
    if batches > (threads if is_narrow else 2 * threads):
        return Deal(False, items, loads, 1, threads, least_batches, MAX_SPLITS)
    members = min(max(batches // least_batches, 1), max(batches // 4, WARP_THREADS) if is_narrow else threads)
    return Deal(False, items, loads, threads // members, members)


def _deal_columns(spec: KernelSpec, sizes: Magnitudes, threads: int, card: Card) -> Deal:
    size, is_small = spec.operand_bytes[0], sizes.terms <= SMALL_TERMS
    items = _column_items(spec, sizes)
    if sizes.length == 1 and not spec.problem.is_light:  # padding would be computed too
        loads = 1
    elif items == 1:
        loads = _scalar_loads(spec, sizes.length)
    else:
        is_word = items * max(spec.value_bytes) <= 4 and sizes.length > SHORT_COUNT
        loads = WORD_LOADS if is_word else VECTOR_LOADS if sizes.length > 2 else 2
    vectors, batches = max(sizes.outputs // items, 1), max(sizes.length // loads, 1)
    members = min(batches, max(_full_card(card) // vectors, 1))
    if (spec.fallback and items > 1) or (sizes.length <= 64 and members == 2):  # not worth a meeting
        members = 1

    if not is_small and sizes.run * size < SECTOR_BYTES and members in (8, 16) and members < batches:
        # The teams lie far apart, so it is the members that must fill a cache line between them.
        return Deal(True, items, loads, threads // (2 * members), 2 * members)

    # Neighbouring threads read neighbouring bytes. A small input needs many threads more than it needs that.
    width = SECTOR_BYTES // 2 if is_small else min(TILE_COLUMNS * max(size, 2), LINE_BYTES)
    least_teams = min(vectors, max(width // (items * size), 1), threads)
    if members * least_teams <= threads * (2 if is_small else 1):
        members = min(members, threads // least_teams)
        return Deal(items > 1 or members > 1, items, loads, threads // members, members)

    # Few tiles take many splits each, so they are narrow, or their collectors would have much to read.
    is_few = sizes.outputs <= 2 * TILE_COLUMNS
    columns = TILE_COLUMNS // (4 if is_small else 2 if is_few else 1)
    teams = min(vectors, max(columns // items, 1))
    members = min(threads // teams, batches)
    splits = MAX_SPLITS if spec.has_cells else MOST_COLLECTED_PARTIALS // (teams * items)
    is_full = items * size == VECTOR_BYTES  # and so fewer threads keep the memory busy
    per_multiprocessor = 2 if is_small or (is_few and is_full) else 4 if is_few or spec.has_cells else 3
    blocks = card.multiprocessors * per_multiprocessor
    return Deal(True, items, loads, threads // members, members, 1, splits, blocks)


def _column_items(spec: KernelSpec, sizes: Magnitudes) -> int:
    is_short = sizes.length <= SHORT_COUNT
    if spec.has_cells or (spec.fallback and sizes.length > SCALAR_LOADS):  # too large to hold several
        return 1
    if sizes.terms <= (SMALL_TERMS // 16 if is_short else 2 * SMALL_TERMS):
        return 1
    widest = max(spec.value_bytes)
    most = _power_of_two_in(MAX_THREAD_WORDS // (spec.problem.channels * spec.accumulator.words))
    if sizes.items * widest >= VECTOR_BYTES:
        # Eight sums in each of many members take long to add up.
        is_crowded = widest == 2 and sizes.length > 256
        return min(2 if is_crowded else sizes.items, most)
    if is_short and sizes.run >= 64:  # its items are read one by one
        return min(4, VECTOR_BYTES // widest, most)
    return min(sizes.items, max(4 // widest, 1), most)


def _scalar_loads(spec: KernelSpec, count: int) -> int:
    most = SCALAR_LOADS if sum(spec.operand_bytes) <= 8 else SCALAR_LOADS // 2
    return min(max(count, 4), most)


def _full_card(card: Card) -> int:
    return _power_of_two_in(FULL_CARD_THREADS_PER_MULTIPROCESSOR * card.multiprocessors)


def _power_of_two_in(number: int) -> int:
    return 1 << number.bit_length() - 1

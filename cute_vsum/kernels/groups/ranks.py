"""A block's stable sort of one tile of words by one digit, in shared memory, with a thread per digit."""

from typing import NamedTuple

from cutlass import Int32, Int64, Uint32, cute

from cute_vsum.kernels.primitives import memory
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.plan.sort import DIGIT_BITS, DIGITS
from cute_vsum.plan.spec import LOG_WARP_THREADS, WARP_THREADS, KernelSpec

WARPS = DIGITS // WARP_THREADS


class Digit(NamedTuple):
    shift: Int32
    mask: Int32


class Stage(NamedTuple):
    """Shared memory."""

    words: cute.Pointer
    counts: cute.Pointer  # for each warp and digit; then those of the warps before it
    starts: cute.Pointer  # of each digit in the sorted tile
    shifts: cute.Pointer  # for each digit, from a place in the sorted tile to one in the whole array
    subtotals: cute.Pointer  # of each warp, for `exclusive_sum`


def allocate(spec: KernelSpec) -> Stage:
    words = memory.shared_array(Int64, DIGITS * spec.loads)
    return Stage(
        words, *[memory.shared_array(Int32, size) for size in (WARPS * DIGITS, DIGITS, DIGITS, WARPS)]
    )


def digit_of(word: Int64, digit: Digit) -> Int32:
    return Int32(word >> Int64(digit.shift)) & digit.mask


def sort_tile(stage: Stage, digit: Digit, words: list[Int64], position: Int32) -> Int32:
    """Fill `stage.words` and `stage.shifts`. Each warp holds the next words, lane by lane and load by load.

    `position` is where this tile's words with the thread's digit go. Return it for the next tile.
    """
    thread = cute.arch.thread_idx()[0]
    own = stage.counts + (thread >> LOG_WARP_THREADS) * DIGITS
    for first in range(0, DIGITS, WARP_THREADS):
        own[first + (thread & (WARP_THREADS - 1))] = Int32(0)
    cute.arch.sync_warp()
    ranks = [_rank_in_warp(own, digit_of(word, digit)) for word in words]
    cute.arch.sync_threads()

    total = Int32(0)
    for warp, count in enumerate([stage.counts[warp * DIGITS + thread] for warp in range(WARPS)]):
        stage.counts[warp * DIGITS + thread] = total
        total += count
    start = exclusive_sum(stage, total)
    stage.starts[thread], stage.shifts[thread] = start, position - start
    cute.arch.sync_threads()

    for word, rank in zip(words, ranks, strict=True):
        value = digit_of(word, digit)
        stage.words[stage.starts[value] + own[value] + rank] = word
    cute.arch.sync_threads()
    return position + total


def exclusive_sum(stage: Stage, value: Int32) -> Int32:
    """Add the values of all threads before this one. A barrier must come between two calls."""
    thread = cute.arch.thread_idx()[0]
    lane, warp, inclusive = (
        thread & (WARP_THREADS - 1),
        thread >> LOG_WARP_THREADS,
        _inclusive_sum_in_warp(value),
    )
    memory.store_if(lane == WARP_THREADS - 1, stage.subtotals + warp, inclusive)
    cute.arch.sync_threads()
    earlier = _inclusive_sum_in_warp(where(lane < warp, stage.subtotals[lane & (WARPS - 1)], 0))
    return cute.arch.shuffle_sync(earlier, WARP_THREADS - 1) + inclusive - value


def _rank_in_warp(counts: cute.Pointer, value: Int32) -> Int32:
    """Return how many of the warp's words before this one have its digit, and count it."""
    lane, peers = Uint32(cute.arch.lane_idx()), Uint32(0xFFFFFFFF)
    for bit in range(DIGIT_BITS):  # `match.any` takes a turn for each distinct value
        is_set = value & (1 << bit) != 0
        votes = Uint32(cute.arch.vote_ballot_sync(is_set))
        peers &= where(is_set, votes, ~votes)
    rank = counts[value] + Int32(cute.arch.popc(peers & ((Uint32(1) << lane) - 1)))
    cute.arch.sync_warp()
    memory.store_if(peers >> lane == 1, counts + value, rank + 1)
    cute.arch.sync_warp()
    return rank


def _inclusive_sum_in_warp(value: Int32) -> Int32:
    lane = cute.arch.lane_idx()
    for distance in (1, 2, 4, 8, 16):
        below = cute.arch.shuffle_sync(value, (lane - distance) & (WARP_THREADS - 1))
        value += where(lane >= distance, below, 0)
    return value

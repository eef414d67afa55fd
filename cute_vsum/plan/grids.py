"""From a tile, which serves a whole class of sizes, to the grid for one of them.

The compiled host functions run this arithmetic on every call. It has no branch, and takes `min` and `max`
as arguments, so that the planner and its tests can run the same code on Python's integers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from cute_vsum.plan.spec import PARTIAL_WORDS, WARP_THREADS, KernelSpec

MAX_BLOCKS = 2**31 - 1

Choice = Callable[[Any, Any], Any]


class SpanTile(NamedTuple):
    threads: int
    most_workers: int
    streaming: int  # nonzero to mark the cache lines for early eviction
    claiming: int = 0  # nonzero if blocks claim their chunks as they go


class ListTile(NamedTuple):
    """The input is the list's *directory*: three device arrays of `entries + 1` words.

    They hold each stretch's address, the elements in all earlier ones, and for "each" its place in the
    output. Stretch i belongs to the blocks from `(earlier elements >> log_block_items) + i` on.
    """

    log_block_items: int


class StridedTile(NamedTuple):
    most_teams: int
    members: int
    least_share: int  # vectors for a split
    most_splits: int
    most_blocks: int  # that splitting may lead to
    log_adders: int  # columns: the threads that add up the members' sums of one output
    partial_words: int  # of workspace; tiles whose partials do not fit at once take several launches
    repairers: int  # the blocks that a repair starts, which take the grid's blocks in turn


class SegmentTile(NamedTuple):
    """A warp has `lanes` neighbouring vectors of columns, and `members` threads for each in a group."""

    log_lanes: int
    log_members: int
    short_rows: int  # a longer group gets the whole warp
    log_leaf: int  # the rows under a node of the first level
    log_fan: int  # the nodes under one of the next level
    most_blocks: int  # where warps take turns


class ScatterTile(NamedTuple):
    blocks: int  # unless the columns need more


class SortTile(NamedTuple):
    blocks: int  # at most


class Grid(NamedTuple):
    """`tiles * splits` blocks."""

    threads: Any
    splits: Any
    share: Any  # a span's workers; a list's entries; or the vectors for each split
    teams: Any = 1
    tiles: Any = 1
    tiles_per_launch: Any = 1


def ceil_div(numerator: Any, denominator: Any) -> Any:
    return (numerator + denominator - 1) // denominator


def span_grid(spec: KernelSpec, tile: SpanTile, count: Any, least: Choice = min, most: Choice = max) -> Grid:
    vectors = ceil_div(count, tile.threads * spec.items)  # for one thread, were there one block
    wanted = least(ceil_div(vectors, spec.loads), tile.most_workers)
    workers = most(most(wanted, ceil_div(vectors, spec.most_vectors)), 1)
    # A collector with no terms of its own is already waiting when the last partial arrives.
    collectors = least(workers - 1, 1) if spec.finish == "single_pass" else 0
    return Grid(tile.threads, workers + collectors, workers)


def list_grid(spec: KernelSpec, tile: ListTile, entries: Any, count: Any) -> Grid:
    return Grid(spec.max_threads, (count >> tile.log_block_items) + entries, entries)


def strided_grid(
    spec: KernelSpec, tile: StridedTile, outputs: Any, vectors: Any, least: Choice = min, most: Choice = max
) -> Grid:
    """`outputs` counts vectors of outputs for columns, and `vectors` are those of one output."""
    tiles = ceil_div(outputs, tile.most_teams)
    teams = ceil_div(outputs, tiles)
    threads = ceil_div(teams * tile.members, WARP_THREADS) * WARP_THREADS
    allowed = least(tile.most_splits, tile.most_blocks // tiles)
    splits = most(least(ceil_div(vectors, tile.least_share), allowed), 1)
    batches = least(ceil_div(vectors, splits * tile.members * spec.loads), spec.most_vectors // spec.loads)
    share = most(batches, 1) * tile.members * spec.loads
    splits = most(ceil_div(vectors, share), 1)
    words = least(splits - 1, 1) * tile_words(spec, teams, splits)
    fitting = least(most(tile.partial_words, 1) // most(words, 1), MAX_BLOCKS // splits)
    return Grid(threads, splits, share, teams, tiles, most(fitting, MAX_BLOCKS * (1 - least(words, 1))))


def tile_words(spec: KernelSpec, teams: Any, splits: Any) -> Any:
    """Return the workspace that the splits of one tile meet in."""
    partials = teams * spec.width * spec.partial_words * splits
    # Fixed-point and atomic splits add into one place, which has a ticket.
    shared = spec.with_fallback()
    shared_words = teams * shared.partial_words + 1
    if spec.has_cells or spec.finish == "atomic":
        return shared_words
    return partials + shared_words if spec.fallback else partials


def most_splits(spec: KernelSpec, teams: int) -> int:
    """Return how many splits of one tile the workspace has room for."""
    fixed = tile_words(spec, teams, 0)
    each = tile_words(spec, teams, 1) - fixed
    return (PARTIAL_WORDS - fixed) // each if each else MAX_BLOCKS

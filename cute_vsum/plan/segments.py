"""How a sum by offsets, or by a sorted index, is dealt to warps and cut into nodes."""

from typing import NamedTuple

from cute_vsum.plan import tuning
from cute_vsum.plan.grids import MAX_BLOCKS, SegmentTile
from cute_vsum.plan.spec import FIRST_PARTIAL_WORD, LOG_WARP_THREADS, VECTOR_BYTES, KernelSpec, Step
from cute_vsum.plan.strided import NARROW_INDEX_BITS
from cute_vsum.plan.tiles import MAX_THREAD_WORDS
from cute_vsum.plan.tuning import Card

# From times on an NVIDIA H100 80GB HBM3, and used on every card.
SEGMENT_THREADS = 128
LOG_SHORT_GROUP_ROWS = 6
THIN_BLOCKS_PER_MULTIPROCESSOR = 96


class SegmentClass(NamedTuple):
    """All that a plan by offsets depends on. The sizes are rounded up."""

    is_sorted: bool
    is_sparse: bool
    is_carried: bool
    is_wide: bool  # keys take part of the rows' half of a sort's words, or an index names rows past 2**30
    labels: str
    items: int
    readers: tuple[str, ...]
    kept_ndim: int
    has_adjacent_rows: bool  # closer in memory than its columns are
    log_rows: int
    log_width: int
    log_groups: int


def segment_step(spec: KernelSpec, kind: SegmentClass, card: Card) -> Step:
    items = 1 if spec.has_cells else kind.items
    while items > 1 and items * spec.node_words > MAX_THREAD_WORDS:
        items //= 2
    log_vectors = max(kind.log_width - (items.bit_length() - 1), 0)
    log_lanes = 0 if kind.has_adjacent_rows else min(log_vectors, LOG_WARP_THREADS)
    log_slots, log_length = LOG_WARP_THREADS - log_lanes, kind.log_rows - kind.log_groups
    vector_bytes = items * (spec.operand_bytes[0] if spec.problem.term.gathers else sum(spec.operand_bytes))
    log_loads = 2 if items > 4 or vector_bytes > VECTOR_BYTES else 3 if log_lanes or vector_bytes > 4 else 4
    log_loads = min(log_loads, 3) if spec.accumulator.avoids_float64 else log_loads  # padding is added too
    log_members = min(max(log_length - log_loads, 0), log_slots)
    log_leaf = _log_leaf(spec, log_slots, log_length)

    log_tasks = max(kind.log_groups, kind.log_rows - log_leaf) + log_vectors - log_lanes
    is_wide = kind.is_wide or max(log_tasks, kind.log_rows, kind.log_width) > NARROW_INDEX_BITS
    is_thin = log_length <= 0 and log_slots == 0  # starting a block for every few groups would be the limit
    spec = spec._replace(
        mapping="sorted" if kind.is_sorted else "segments",
        finish="alone" if log_slots == 0 else "single_pass",
        labels=kind.labels,
        items=items,
        readers=kind.readers if items > 1 else spec.readers,
        loads=2**log_loads,
        max_threads=min(SEGMENT_THREADS, tuning.cell_threads(spec) if spec.has_cells else 1024),
        kept_ndim=kind.kept_ndim,
        summed_ndim=1,
        wide=is_wide,
        is_thin=is_thin,
        is_sparse=kind.is_sparse,
    )
    most_blocks = THIN_BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors if is_thin else MAX_BLOCKS
    if spec.is_repair:  # it seldom has work, and then its blocks must be few
        most_blocks = tuning.resident_blocks(spec, card) * card.multiprocessors
    short_rows = 2 ** (log_members + log_loads + 3)
    tile = SegmentTile(log_lanes, log_members, short_rows, log_leaf, max(log_slots + 3, 5), most_blocks)
    needs_flag = spec.is_bounds or spec.is_repair
    spec = _with_gathers(spec, log_lanes) if spec.problem.term.gathers else _with_occupancy(spec, log_length)
    return Step(_with_carried_index(spec) if kind.is_carried else spec, tile, FIRST_PARTIAL_WORD * needs_flag)


def _with_carried_index(spec: KernelSpec) -> KernelSpec:
    types = list(spec.problem.operands)
    types[spec.problem.term.indices[-1]] = "int32"
    return spec._replace(problem=spec.problem._replace(operands=tuple(types)), carried="int32")


def _log_leaf(spec: KernelSpec, log_slots: int, log_length: int) -> int:
    """Small leaves spread a long group well. But each is searched for, and its node takes memory."""
    if spec.has_cells or (log_slots == LOG_WARP_THREADS and log_length <= 8):
        log_leaf = log_slots + 9
    else:
        log_leaf = log_slots + (7 if log_length > 0 else 6)
    # The nodes take an eighth of the input at most. Gathered rows are not in memory, so cells get less.
    share = 16 if spec.problem.term.gathers and spec.has_cells else 8
    while 8 * spec.node_words > (spec.operand_bytes[0] << log_leaf) // share:
        log_leaf += 1
    return log_leaf


def _with_occupancy(spec: KernelSpec, log_length: int) -> KernelSpec:
    """Set the blocks that an SM must have registers for, and cut the loads to fit. The tile stays."""
    is_usual = spec.kept_ndim == 2 and not spec.wide and spec.arch == 90
    has_wide_summary = spec.problem.epilogue.summary is not None and spec.node_words == MAX_THREAD_WORDS
    if is_usual and has_wide_summary and spec.finish == "alone" and spec.operand_bytes == (4,):
        return spec._replace(loads=4, min_blocks=4 if spec.takes_turns else 5)
    if not (is_usual and spec.is_simple and spec.accumulator.is_lean):
        return spec  # it has no registers to spare
    if spec.items == 1:
        return spec._replace(min_blocks=10 if spec.operand_bytes[0] <= 4 and not spec.takes_turns else 6)
    is_alone = spec.finish == "alone"
    # Short groups gain more from many warps than from many loads in each.
    is_short = (spec.is_thin and spec.loads == 4) if is_alone else log_length <= LOG_SHORT_GROUP_ROWS
    if is_short and spec.node_words <= 8:  # more words would spill
        return spec._replace(loads=4, min_blocks=8)
    return spec._replace(min_blocks=6 if is_alone else 5)


def _with_gathers(spec: KernelSpec, log_lanes: int) -> KernelSpec:
    """A row comes after two other loads, so many warps must be waiting at once."""
    spec = spec._replace(loads=min(spec.loads, 4), shares_lookups=log_lanes >= 3 and not spec.has_cells)
    is_lean = spec.accumulator.is_lean and spec.problem.is_light and spec.node_words <= 4
    if not (is_lean and spec.shares_lookups and spec.kept_ndim == 2 and spec.arch == 90) or spec.takes_turns:
        return spec
    is_bare = len(spec.readers) == 2  # more blocks than these would spill
    if spec.finish == "alone":
        return spec._replace(min_blocks=8 if is_bare else 6)
    return spec._replace(min_blocks=6 + (spec.items == 4) if is_bare else 4)

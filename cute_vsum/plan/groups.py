"""Plans for sums by groups. docs/architecture.md explains the two ways.

A *row* is a position along the grouped dimension, and a *column* a position in all the others.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from cute_vsum.plan import table, tuning
from cute_vsum.plan.grids import MAX_BLOCKS, ScatterTile, SegmentTile, ceil_div
from cute_vsum.plan.layout import Axis
from cute_vsum.plan.planner import Planner
from cute_vsum.plan.problem import choose_accumulator, choose_bounds
from cute_vsum.plan.spec import FIRST_PARTIAL_WORD, PACKET_BYTES, WARP_THREADS, KernelSpec, Plan, Step
from cute_vsum.plan.strided import NARROW_INDEX_BITS
from cute_vsum.plan.tiles import MAX_THREAD_WORDS
from cute_vsum.plan.tuning import MIB, Card

BAD_INDEX: Final = "an index is out of range for the number of groups"
BAD_OFFSETS: Final = "offsets must not fall, and must lie between 0 and the number of rows"

# A call's temporary memory stays below the larger of this and the input's size.
LEAST_MEMORY_LIMIT: Final = 256 * MIB
SORT_BYTES_PER_ROW: Final = 38  # at the peak of torch's
SORT_BYTES_PER_GROUP: Final = 4
MOST_SORTED: Final = 2**30  # rows or groups, which a sort counts in 32 bits

LOG_WARP_THREADS: Final = 5
SORT_BLOCK_BUCKETS: Final = 512

# From times on an NVIDIA H100 80GB HBM3, and used on every card.
SEGMENT_THREADS = 128
LOG_SHORT_GROUP_ROWS = 6
THIN_BLOCKS_PER_MULTIPROCESSOR = 96
SCATTER_THREADS_PER_MULTIPROCESSOR = 1024
MOST_SHORT_SORT_ROWS = 2**17
SHORT_SORT_BLOCKS = 64  # if they have room for the buckets
MOST_SCATTERED_COLUMNS = 8
# A sort takes as long as a table of so many bytes, and of so many more for each row.
TABLE_BYTES_WORTH_A_SORT = 32 * MIB
TABLE_BYTES_WORTH_A_ROW = 96
TABLE_BYTES_WORTH_A_ROUND = 32 * MIB
TABLE_BYTES_WORTH_A_READ = 1 / 3  # for each byte of the input and the index


class GroupedSum(NamedTuple):
    rows: Axis  # whose last stride is from one group's results to the next's
    columns: tuple[Axis, ...]
    width: int  # the number of columns
    groups: int


class Labels(NamedTuple):
    """Offsets, or an index."""

    address: int
    stride: int
    type: str
    negatives: str = "skipped"  # as in `KernelSpec`


class SegmentClass(NamedTuple):
    """All that a plan by offsets depends on. The sizes are rounded up."""

    is_sorted: bool
    labels: str
    items: int
    readers: tuple[str, ...]
    kept_rank: int
    has_adjacent_rows: bool  # closer in memory than its columns are
    log_rows: int
    log_width: int
    log_groups: int


class ScatterClass(NamedTuple):
    labels: str
    negatives: str
    kept_rank: int
    is_wide: bool


class Passes(NamedTuple):
    """Where a table of all outputs would be too large, each pass over the input serves some."""

    padded_width: int
    table_words: int
    window: tuple[int, int]  # the first plane, and the end
    rounds: int
    parts: list[tuple[int, int]]  # the first output, and how many


class GroupPlanner:
    def __init__(self, planner: Planner, card: Card) -> None:
        self._planner, self._card = planner, card
        problem = planner.spec.problem._replace(lengths="counted")
        # Atomics add in any order, so only fixed point is repeatable there.
        accumulator = planner.spec.accumulator
        if not problem.term.is_integer:
            accumulator = choose_accumulator(problem, "exact", 0)
        self._scatter_spec = planner.spec._replace(
            program="scatter", mapping="scatter", problem=problem, accumulator=accumulator, items=1
        )

    def scatters(self, job: GroupedSum) -> bool:
        """Choose between atomics into a table and a sort, by sizes alone: a kept sort must change no bit."""
        rows = job.rows[0]
        node_bytes = self._input_bytes(job) // 7
        sort_bytes = SORT_BYTES_PER_ROW * rows + SORT_BYTES_PER_GROUP * job.groups
        if max(rows, job.groups) > MOST_SORTED or sort_bytes + node_bytes > self._memory_limit(job):
            return True
        table_bytes = (
            8 * table.words_per_output(self._scatter_spec, rows) * job.groups * table.padded_width(job.width)
        )
        is_narrow = job.width <= MOST_SCATTERED_COLUMNS
        return is_narrow and table_bytes <= TABLE_BYTES_WORTH_A_SORT + TABLE_BYTES_WORTH_A_ROW * rows

    def passes(self, job: GroupedSum) -> Passes:
        spec, rows = self._scatter_spec, job.rows[0]
        padded, words = table.padded_width(job.width), table.words_per_output(spec, rows)
        outputs = job.groups * padded
        count = max(ceil_div(outputs, min(self._memory_limit(job) // 8, 2**NARROW_INDEX_BITS) // words), 1)
        each = ceil_div(outputs, count * WARP_THREADS) * WARP_THREADS  # so that the planes start on sectors
        # Even no outputs have their index checked.
        parts = [(first, min(each, outputs - first)) for first in range(0, outputs or 1, each or 1)]
        table_words = table.HEADER_WORDS + each * words
        at_stake = TABLE_BYTES_WORTH_A_READ * (self._input_bytes(job) + 8 * rows)  # in a second round
        is_large = 8 * table_words > max(TABLE_BYTES_WORTH_A_ROUND, at_stake)
        has_carries = rows > table.rows_per_launch(spec)  # which would leave any window
        planes = table.all_planes(spec, rows)
        window = table.usual_planes(spec) if is_large and not has_carries else planes
        return Passes(padded, table_words, (window.start, window.stop), 1 + (window != planes), parts)

    def classify_scatter(
        self, job: GroupedSum, labels: str, negatives: str
    ) -> tuple[ScatterClass, tuple[int, ...]]:
        columns = _padded(job)
        is_wide = max(job.groups, 1) * table.padded_width(job.width) > 2**NARROW_INDEX_BITS
        return ScatterClass(labels, negatives, len(columns), is_wide), sum(columns, job.rows)

    def classify_segments(
        self, job: GroupedSum, labels: str, is_sorted: bool, addresses: Sequence[int]
    ) -> tuple[SegmentClass, tuple[int, ...]]:
        rows, columns = job.rows, _padded(job)
        run, items, readers = columns[0], 1, self._planner.spec.readers
        if run[1] == 1 and run[0] and not run[0] & 1:
            items, readers = self._planner.packets(run, [rows, *columns], addresses, is_columns=True)
        has_adjacent_rows = 0 < rows[1] < run[1] and not is_sorted
        logs = ((max(size, 1) - 1).bit_length() for size in (rows[0], job.width, job.groups))
        return SegmentClass(is_sorted, labels, items, readers, len(columns), has_adjacent_rows, *logs), sum(
            columns, rows
        )

    def plan(self, kind: SegmentClass | ScatterClass) -> Plan:
        if isinstance(kind, ScatterClass):
            return [_scatter_step(self._scatter_spec, kind, self._card)]
        spec = self._planner.spec._replace(program="segments")
        bounds = choose_bounds(spec.problem) if spec.is_fixed_point else None
        if bounds is None:
            return [_segment_step(spec, kind, self._card)]
        repair = spec._replace(program="repair_segments")
        return [_segment_step(step, kind, self._card) for step in (spec._replace(accumulator=bounds), repair)]

    def _input_bytes(self, job: GroupedSum) -> int:
        return job.rows[0] * job.width * self._planner.spec.operand_bytes[0]

    def _memory_limit(self, job: GroupedSum) -> int:
        """Leave room for small tensors and for the allocator's rounding."""
        return max(LEAST_MEMORY_LIMIT, self._input_bytes(job)) * 15 // 16


def is_short_sort(rows: int, groups: int, card: Card) -> bool:
    return rows <= MOST_SHORT_SORT_ROWS and groups + 2 <= SORT_BLOCK_BUCKETS * card.multiprocessors


def plan_sort(program: str, labels: str, negatives: str, card: Card) -> Plan:
    spec = KernelSpec(program, card.arch, labels=labels, negatives=negatives, loads=8, max_threads=1024)
    return [Step(spec, (SHORT_SORT_BLOCKS,), FIRST_PARTIAL_WORD if spec.is_repair else 0)]


def node_words(plan: Plan, job: GroupedSum) -> int:
    """Return the memory that the nodes of every level take."""
    words = 0
    for spec, tile, _ in plan:
        assert isinstance(tile, SegmentTile)
        leaves = job.rows[0] >> tile.log_leaf
        nodes = leaves + leaves // (2**tile.log_fan - 1)
        words = max(words, nodes * spec.node_words * (job.width // spec.items))
    return words


def _padded(job: GroupedSum) -> list[Axis]:
    """One binary serves up to two axes of columns."""
    no_axis = (1,) + (0,) * (len(job.rows) - 1)
    columns = list(job.columns) if job.width else [(0, *no_axis[1:])]
    return columns + [no_axis] * (2 - len(columns))


def _scatter_step(spec: KernelSpec, kind: ScatterClass, card: Card) -> Step:
    is_simple = len(spec.readers) == 1 and spec.problem.channels == 1 and spec.accumulator != "limbs"
    threads = 1024 if is_simple and not kind.is_wide else 512  # the others need more registers
    spec = spec._replace(
        labels=kind.labels,
        negatives=kind.negatives,
        kept_rank=kind.kept_rank,
        summed_rank=1,
        wide=kind.is_wide,
        loads=4,
        max_threads=threads,
    )
    return Step(spec, ScatterTile(SCATTER_THREADS_PER_MULTIPROCESSOR // threads * card.multiprocessors), 0)


def _segment_step(spec: KernelSpec, kind: SegmentClass, card: Card) -> Step:
    items = 1 if spec.is_fixed_point else kind.items
    while items > 1 and items * spec.node_words > MAX_THREAD_WORDS:
        items //= 2
    log_packets = max(kind.log_width - (items.bit_length() - 1), 0)
    log_lanes = 0 if kind.has_adjacent_rows else min(log_packets, LOG_WARP_THREADS)
    log_slots, log_length = LOG_WARP_THREADS - log_lanes, kind.log_rows - kind.log_groups
    packet_bytes = items * sum(spec.operand_bytes)
    log_loads = 2 if items > 4 or packet_bytes > PACKET_BYTES else 3 if log_lanes or packet_bytes > 4 else 4
    log_members = min(max(log_length - log_loads, 0), log_slots)
    log_leaf = _log_leaf(spec, log_slots, log_length)

    log_tasks = max(kind.log_groups, kind.log_rows - log_leaf) + log_packets - log_lanes
    is_wide = max(log_tasks, kind.log_rows, kind.log_width) > NARROW_INDEX_BITS
    is_thin = log_length <= 0 and log_slots == 0  # starting a block for every few groups would be the limit
    spec = spec._replace(
        mapping="sorted" if kind.is_sorted else "segments",
        finish="alone" if log_slots == 0 else "single_pass",
        labels=kind.labels,
        items=items,
        readers=kind.readers if items > 1 else spec.readers,
        loads=2**log_loads,
        max_threads=min(SEGMENT_THREADS, tuning.fixed_point_threads(spec) if spec.is_fixed_point else 1024),
        kept_rank=kind.kept_rank,
        summed_rank=1,
        wide=is_wide,
        is_thin=is_thin,
    )
    most_blocks = THIN_BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors if is_thin else MAX_BLOCKS
    if spec.is_repair:  # it seldom has work, and then its blocks must be few
        most_blocks = tuning.resident_blocks(spec, card) * card.multiprocessors
    short_rows = 2 ** (log_members + log_loads + 3)
    tile = SegmentTile(log_lanes, log_members, short_rows, log_leaf, max(log_slots + 3, 5), most_blocks)
    needs_flag = spec.is_bounds or spec.is_repair
    return Step(_with_occupancy(spec, log_length), tile, FIRST_PARTIAL_WORD if needs_flag else 0)


def _log_leaf(spec: KernelSpec, log_slots: int, log_length: int) -> int:
    """Small leaves spread a long group well. But each is searched for, and its node takes memory."""
    if spec.is_fixed_point or (log_slots == LOG_WARP_THREADS and log_length <= 8):
        log_leaf = log_slots + 9
    else:
        log_leaf = log_slots + (7 if log_length > 0 else 6)
    while 8 * spec.node_words > (spec.operand_bytes[0] << log_leaf) // 8:  # an eighth of the input
        log_leaf += 1
    return log_leaf


def _with_occupancy(spec: KernelSpec, log_length: int) -> KernelSpec:
    """Set the blocks that an SM must have registers for, and cut the loads to fit. The tile stays."""
    is_simple = (
        len(spec.readers) == 1 and spec.problem.channels == 1 and spec.kept_rank == 2 and not spec.wide
    )
    if not is_simple or spec.accumulator not in ("float32", "float64", "interval") or spec.arch != 90:
        return spec  # it has no registers to spare
    if spec.items == 1:
        return spec._replace(min_blocks=10 if spec.operand_bytes[0] <= 4 and not spec.takes_turns else 6)
    is_alone = spec.finish == "alone"
    # Short groups gain more from many warps than from many loads in each.
    if (spec.is_thin and spec.loads == 4) if is_alone else log_length <= LOG_SHORT_GROUP_ROWS:
        return spec._replace(loads=4, min_blocks=8 if spec.node_words <= 8 else 7)
    return spec._replace(min_blocks=6 if is_alone else 5)

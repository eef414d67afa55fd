"""Plans for sums by groups. docs/architecture.md explains the two ways.

A *row* is a position along the grouped dimension, and a *column* a position in all the others.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from cute_vsum.plan import sort, table
from cute_vsum.plan.accumulators import choose_accumulator
from cute_vsum.plan.arguments import ScatterSizes
from cute_vsum.plan.grids import ScatterTile, SegmentTile, ceil_div
from cute_vsum.plan.layout import Axis
from cute_vsum.plan.planner import Planner, Sizes
from cute_vsum.plan.segments import SegmentClass, segment_step
from cute_vsum.plan.spec import WARP_THREADS, KernelSpec, Plan, Step
from cute_vsum.plan.strided import NARROW_INDEX_BITS
from cute_vsum.plan.tuning import MIB, Card

BAD_INDEX: Final = "an index is out of range for the number of groups"
TOO_MANY_TO_SORT: Final = "a statistic by an index takes at most 2**30 rows and groups; use offsets"
BAD_OFFSETS: Final = "offsets must not fall, and must lie between 0 and the number of rows"

# A call's temporary memory stays below the largest of this, the input's size, and what torch's deterministic
# sum by index takes for the same rows. A sort always does.
LEAST_MEMORY_LIMIT: Final = 256 * MIB
MEMORY_LIMIT_PER_ROW: Final = 48

# From times on an NVIDIA H100 80GB HBM3 and an H200, and used on every card.
SCATTER_THREADS_PER_MULTIPROCESSOR = 1024
MOST_SCATTERED_COLUMNS = 8
MOST_CACHED_OUTPUTS = 3 * 2**20  # with more, a plane leaves the L2 cache, and only single columns still gain
# A sort takes as long as a table of so many bytes, and so many more for each row.
TABLE_BYTES_WORTH_A_SORT = 48 * MIB
TABLE_BYTES_WORTH_A_ROW = 128
TABLE_BYTES_WORTH_A_ROUND = 32 * MIB
TABLE_BYTES_WORTH_A_READ = 1 / 3  # for each byte of the input and the index


class GroupedSum(NamedTuple):
    rows: Axis  # whose last stride is from one group's results to the next's
    columns: tuple[Axis, ...]
    width: int  # the number of columns
    groups: int
    named_rows: int = 0  # the most that an index could name, where operands are gathered


class Labels(NamedTuple):
    """How offsets, or an index, lie in memory."""

    type: str
    stride: int = 1
    negatives: str = "skipped"  # as in `KernelSpec`


class Order(NamedTuple):
    """The kind of sort that rows are read through."""

    is_sorted: bool = False  # or else they lie in order
    is_sparse: bool = False  # its offsets are
    is_fresh: bool = False  # the last launch made it
    carries: bool = False  # the last gather's index


class ScatterClass(NamedTuple):
    """Fields of `KernelSpec`."""

    labels: str
    negatives: str
    kept_ndim: int
    wide: bool


class GroupPlanner:
    def __init__(self, planner: Planner, card: Card) -> None:
        self._planner, self._card = planner, card
        problem = planner.spec.problem._replace(lengths="counted")
        # Atomics add in any order, so only an associative accumulator is repeatable there.
        accumulator = planner.spec.accumulator
        if not accumulator.is_associative:
            accumulator = choose_accumulator(problem, "exact", 0, card.slow_float64)
        self._scatter_spec = planner.spec._replace(
            program="scatter", mapping="scatter", problem=problem, accumulator=accumulator, items=1
        )

    def scatters(self, job: GroupedSum) -> bool:
        """Choose between atomics into a table and a sort, by sizes alone: a kept sort must change no bit."""
        rows = job.rows[0]
        can_sort = sort.can_sort(rows, job.groups, self.is_sparse(job))
        if not self._scatter_spec.accumulator.is_associative:
            if not can_sort:
                raise ValueError(TOO_MANY_TO_SORT)
            return False
        if not can_sort:
            return True
        outputs = job.groups * table.padded_width(job.width)
        table_bytes = 8 * table.words_per_output(self._scatter_spec, rows) * outputs
        most_bytes = min(TABLE_BYTES_WORTH_A_SORT + TABLE_BYTES_WORTH_A_ROW * rows, self._memory_limit(job))
        most_columns = MOST_SCATTERED_COLUMNS if outputs <= MOST_CACHED_OUTPUTS else 1
        return job.width <= most_columns and table_bytes <= most_bytes

    def is_sparse(self, job: GroupedSum) -> bool:
        """Sparse offsets pass over the empty groups, whose outputs must then stay or be zero."""
        problem = self._scatter_spec.problem
        may_skip = problem.skips_empty or problem.epilogue.is_identity
        return may_skip and sort.prefers_sparse(job.rows[0], job.groups)

    def passes(self, job: GroupedSum, label_stride: int = 1) -> list[ScatterSizes]:
        """Where a table of all outputs would be too large, each pass over the input serves some."""
        spec, rows = self._scatter_spec, job.rows[0]
        padded, words = table.padded_width(job.width), table.words_per_output(spec, rows)
        outputs = job.groups * padded
        count = max(ceil_div(outputs, min(self._memory_limit(job) // 8, 2**NARROW_INDEX_BITS) // words), 1)
        each = ceil_div(outputs, count * WARP_THREADS) * WARP_THREADS  # so that the planes start on sectors
        table_words = table.HEADER_WORDS + each * words
        at_stake = TABLE_BYTES_WORTH_A_READ * (self._input_bytes(job) + 8 * rows)  # in a second round
        is_large = 8 * table_words > max(TABLE_BYTES_WORTH_A_ROUND, at_stake)
        has_carries = rows > table.planes(spec).rows  # which would leave any window
        planes = table.all_planes(spec, rows)
        window = table.planes(spec).usual if is_large and not has_carries else planes
        whole = ScatterSizes(
            label_stride=label_stride,
            groups=job.groups,
            padded_width=padded,
            table_words=table_words,
            name_words=table.name_words(spec, job.groups),
            first_plane=window.start,
            end_plane=window.stop,
            rounds=1 + (window != planes),
            first_output=0,
            outputs=outputs,
        )
        firsts = range(0, outputs or 1, each or 1)  # even no outputs have their index checked
        return [whole._replace(first_output=first, outputs=min(each, outputs - first)) for first in firsts]

    def classify_scatter(self, job: GroupedSum, labels: str, negatives: str) -> tuple[ScatterClass, Sizes]:
        columns = _padded(job)
        is_wide = max(job.groups, 1) * table.padded_width(job.width) > 2**NARROW_INDEX_BITS
        return ScatterClass(labels, negatives, len(columns), is_wide), sum(columns, job.rows)

    def classify_segments(
        self, job: GroupedSum, labels: str, order: Order, addresses: Sequence[int]
    ) -> tuple[SegmentClass, Sizes]:
        rows, columns = job.rows, _padded(job)
        run, items, readers = columns[0], 1, self._planner.spec.readers
        if run[1] == 1 and run[0] and not run[0] & 1:
            items, readers = self._planner.vectors(run, [rows, *columns], addresses, is_columns=True)
        has_long_keys = order.is_sorted and sort.row_bits(job.groups) < sort.HALF_BITS
        kind = SegmentClass(
            is_sorted=order.is_sorted,
            is_sparse=order.is_sparse,
            is_carried=order.carries,
            is_wide=has_long_keys or job.named_rows > 2**NARROW_INDEX_BITS,
            labels=labels,
            items=items,
            readers=readers,
            kept_ndim=len(columns),
            has_adjacent_rows=0 < rows[1] < run[1] and not order.is_sorted,
            log_rows=_log_above(rows[0]),
            log_width=_log_above(job.width),
            log_groups=_log_above(rows[0] if order.is_sparse else job.groups),
        )
        return kind, sum(columns, rows)

    def plan(self, kind: SegmentClass | ScatterClass) -> Plan:
        if isinstance(kind, ScatterClass):
            return [_scatter_step(self._scatter_spec, kind, self._card)]
        spec = self._planner.spec._replace(program="segments")
        bounds = spec.accumulator.bounds(spec.problem)
        if bounds is None:
            return [segment_step(spec, kind, self._card)]
        repair = spec._replace(program="repair_segments")
        return [segment_step(step, kind, self._card) for step in (spec._replace(accumulator=bounds), repair)]

    def _input_bytes(self, job: GroupedSum) -> int:
        return job.rows[0] * job.width * self._planner.spec.operand_bytes[0]

    def _memory_limit(self, job: GroupedSum) -> int:
        """Leave room for small tensors and for the allocator's rounding."""
        return max(LEAST_MEMORY_LIMIT, self._input_bytes(job), MEMORY_LIMIT_PER_ROW * job.rows[0]) * 15 // 16


def tree_words(plan: Plan, job: GroupedSum) -> int:
    """Return the memory that the nodes of every level take."""
    words = 0
    for spec, tile, _ in plan:
        assert isinstance(tile, SegmentTile)
        leaves = job.rows[0] >> tile.log_leaf
        nodes = leaves + leaves // (2**tile.log_fan - 1)
        words = max(words, nodes * spec.node_words * (job.width // spec.items))
    return words


def mark_words(plan: Plan, job: GroupedSum) -> int:
    """Return the memory that `arguments.SegmentBuffers.marks` takes."""
    spec = plan[0].spec
    entries = job.rows[0] if spec.is_sparse else job.groups
    return ceil_div(entries * job.width, 64) if spec.is_bounds and spec.problem.has_initial else 0


def _log_above(size: int) -> int:
    return (max(size, 1) - 1).bit_length()


def _padded(job: GroupedSum) -> list[Axis]:
    """One binary serves up to two axes of columns."""
    no_axis = (1,) + (0,) * (len(job.rows) - 1)
    columns = list(job.columns) if job.width else [(0, *no_axis[1:])]
    return columns + [no_axis] * (2 - len(columns))


def _scatter_step(spec: KernelSpec, kind: ScatterClass, card: Card) -> Step:
    is_simple = spec.is_simple and not spec.accumulator.is_heavy
    threads = 1024 if is_simple and not kind.wide else 512  # the others need more registers
    spec = spec._replace(**kind._asdict(), summed_ndim=1, loads=4, max_threads=threads)
    return Step(spec, ScatterTile(SCATTER_THREADS_PER_MULTIPROCESSOR // threads * card.multiprocessors), 0)

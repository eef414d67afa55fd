"""A stable counting sort of an index, in one launch where a radix sort takes ten.

Each block owns a range of *buckets* and reads the whole index twice, so no block needs another. Bucket 0
is the rows of no group, bucket g + 1 is group g, and the last takes every index that is out of range.

That is quick only for a short index. But it can be left to the GPU to decide whether to run it, so it also
mends the kept sort of any index that no longer matches a copy of its buckets.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, cute

from cute_vsum.ir.dtypes import TYPES
from cute_vsum.kernels.finish import repair
from cute_vsum.kernels.groups import operands
from cute_vsum.kernels.primitives import control, memory
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.kernels.start import start
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.grids import ceil_div
from cute_vsum.plan.sort import SORT_BLOCK_BUCKETS
from cute_vsum.plan.spec import WARP_THREADS, KernelSpec

COPY_THREADS, COPY_LOADS = 256, 4


class Sort(NamedTuple):
    index: Int64
    stride: Int64  # in bytes
    order: Int64
    offsets: Int64
    rows: Int32
    groups: Int32
    buckets: Int32  # for each block
    share: Int32  # rows for each warp


class Tally(NamedTuple):
    """Shared memory."""

    counts: cute.Pointer  # for each warp and bucket; then where the warp's next row goes within the bucket
    starts: cute.Pointer  # of each bucket
    subtotals: cute.Pointer  # the rows of earlier blocks' buckets, then of each 32 of this block's


def launch_sort(spec: KernelSpec, given: Arguments) -> None:
    sizes, workspace, stream = given.sizes, given.workspace, given.stream
    buckets = cutlass.min(ceil_div(sizes.groups + 2, given.tile.blocks), SORT_BLOCK_BUCKETS)
    share = ceil_div(sizes.rows, spec.max_threads) * WARP_THREADS
    index = given.data.operands[0], sizes.label_stride * TYPES[spec.labels].size
    job = Sort(*index, given.data.out, sizes.offsets, *map(Int32, (sizes.rows, sizes.groups, buckets, share)))
    if spec.program != "short_sort":
        copiers = cutlass.max(ceil_div(sizes.rows, COPY_THREADS * COPY_LOADS), 1)
        start(spec, copy_kernel, (job, sizes.copy, workspace), copiers, COPY_THREADS, stream)
    if spec.program != "copy_index":
        blocks = ceil_div(sizes.groups + 2, buckets)
        start(spec, sort_kernel, (job, workspace), blocks, spec.max_threads, stream, spec.is_repair)


@cute.kernel
def copy_kernel(spec: Constexpr[KernelSpec], job: Sort, copy: Int64, workspace: Int64) -> None:
    if cutlass.const_expr(spec.is_repair):
        control.let_next_launch_start(spec.arch)
    first = cute.arch.block_idx()[0] * (COPY_THREADS * COPY_LOADS) + cute.arch.thread_idx()[0]
    rows = [first + load * COPY_THREADS for load in range(COPY_LOADS)]
    before = [
        memory.load_words(copy + 4 * Int64(row), 4, Boolean(spec.is_repair) & (row < job.rows), False)[0]
        for row in rows
    ]
    buckets = _buckets_of(spec, job, rows, job.rows)
    for load in cutlass.range_constexpr(COPY_LOADS):
        if (rows[load] < job.rows) & (Boolean(not spec.is_repair) | (buckets[load] != Int32(before[load]))):
            memory.pointer(Int32, copy)[rows[load]] = buckets[load]
            repair.ask(workspace, Boolean(spec.is_repair))


@cute.kernel
def sort_kernel(spec: Constexpr[KernelSpec], job: Sort, workspace: Int64) -> None:
    if cutlass.const_expr(spec.is_repair):
        control.wait_for_earlier_launch(spec.arch)
        if repair.is_asked(workspace):
            _sort(spec, job)
            repair.close(workspace, Boolean(True))
    else:
        _sort(spec, job)


@cute.jit
def _sort(spec: KernelSpec, job: Sort) -> None:
    thread, warps = cute.arch.thread_idx()[0], spec.max_threads // WARP_THREADS
    sizes = warps * SORT_BLOCK_BUCKETS, SORT_BLOCK_BUCKETS, 1 + SORT_BLOCK_BUCKETS // WARP_THREADS
    tally = Tally(*[memory.shared_array(Int32, size) for size in sizes])
    for cell in cutlass.range(thread, warps * job.buckets, spec.max_threads):
        tally.counts[cell] = Int32(0)
    if thread == 0:
        tally.subtotals[0] = Int32(0)
    cute.arch.sync_threads()
    earlier = _inclusive_scan(_for_own_rows(spec, _count, job, tally))
    if cute.arch.lane_idx() == WARP_THREADS - 1:
        memory.add_in_block(tally.subtotals, earlier)
    cute.arch.sync_threads()
    _find_starts(spec, job, tally)
    _for_own_rows(spec, _place, job, tally)


@cute.jit
def _for_own_rows(spec: KernelSpec, visit: Any, job: Sort, tally: Tally) -> Int32:
    """Visit this warp's rows in order, and return how many of the thread's belong to earlier blocks."""
    warp, earlier = cute.arch.warp_idx(), Int32(0)
    own = tally._replace(counts=tally.counts + warp * job.buckets)
    end = cutlass.min((warp + 1) * job.share, job.rows)
    for first in cutlass.range(warp * job.share, end, spec.loads * WARP_THREADS, unroll=1):
        earlier += _visit_batch(spec, visit, job, own, first + cute.arch.lane_idx(), end)
    return earlier


def _visit_batch(spec: KernelSpec, visit: Any, job: Sort, tally: Tally, first: Int32, end: Int32) -> Int32:
    rows = [first + load * WARP_THREADS for load in range(spec.loads)]
    earlier = Int32(0)
    for row, any_bucket in zip(rows, _buckets_of(spec, job, rows, end), strict=True):
        bucket = any_bucket - _first_bucket(job)
        visit(job, tally, row, bucket, (row < end) & (Uint32(bucket) < Uint32(job.buckets)))
        earlier += Int32((row < end) & (bucket < 0))
    return earlier


def _buckets_of(spec: KernelSpec, job: Sort, rows: list[Int32], end: Int32) -> list[Int32]:
    labels = [operands.load_label(spec, job.index, job.stride, row, row < end) for row in rows]
    cute.arch.sync_warp()  # as in `vectors.add_batch`
    groups = labels[0].dtype(job.groups)
    named = (operands.group_of(spec, label, groups) for label in labels)
    return [Int32(cutlass.min(cutlass.max(group, -1), groups)) + 1 for group in named]


def _first_bucket(job: Sort) -> Int32:
    return cute.arch.block_idx()[0] * job.buckets


@cute.jit
def _count(job: Sort, tally: Tally, row: Int32, bucket: Int32, is_own: Boolean) -> None:
    if is_own:
        memory.add_in_block(tally.counts + bucket, Int32(1))


@cute.jit
def _place(job: Sort, tally: Tally, row: Int32, bucket: Int32, is_own: Boolean) -> None:
    if cute.arch.vote_any_sync(is_own):
        peers = control.lanes_like(where(is_own, bucket, -1))
        rank, lane = Int32(0), Uint32(cute.arch.lane_idx())
        if is_own:
            rank = tally.counts[bucket] + Int32(cute.arch.popc(peers & ((Uint32(1) << lane) - 1)))
            memory.pointer(Int64, job.order)[tally.starts[bucket] + rank] = Int64(row)
        cute.arch.sync_warp()
        if is_own & (peers >> lane == 1):
            tally.counts[bucket] = rank + 1
        cute.arch.sync_warp()


@cute.jit
def _find_starts(spec: KernelSpec, job: Sort, tally: Tally) -> None:
    """A thread for each bucket. Every thread of the block must call this."""
    bucket, warp, rows = cute.arch.thread_idx()[0], cute.arch.warp_idx(), Int32(0)
    is_bucket = bucket < job.buckets
    if is_bucket:
        for other in cutlass.range(spec.max_threads // WARP_THREADS, unroll=8):
            cell = tally.counts + (other * job.buckets + bucket)
            count = cell[0]
            cell[0] = rows
            rows += count
    end = _inclusive_scan(rows)
    if is_bucket & (cute.arch.lane_idx() == WARP_THREADS - 1):
        tally.subtotals[warp + 1] = end
    cute.arch.sync_threads()
    if is_bucket:
        for other in cutlass.range(warp + 1):
            end += tally.subtotals[other]
        tally.starts[bucket] = end - rows
        if _first_bucket(job) + bucket <= job.groups:
            memory.pointer(Int32, job.offsets)[_first_bucket(job) + bucket] = end
    cute.arch.sync_threads()


def _inclusive_scan(value: Int32) -> Int32:
    """Add the values of all lanes up to this one."""
    lane = cute.arch.lane_idx()
    for distance in (1, 2, 4, 8, 16):
        below = cute.arch.shuffle_sync(value, (lane - distance) & (WARP_THREADS - 1))
        value += where(lane >= distance, below, 0)
    return value

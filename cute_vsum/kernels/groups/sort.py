"""A stable radix sort of an index, over only the bits that its keys have. `plan.sort` has the terms.

It is one launch, because a small sum is bound by the host. Each pass counts one digit of the words and then
places them, and a last phase finds the offsets and orders what is carried. A sort that was kept is first
compared with its sources, and the launch then returns at once unless they differ: the host never waits.
"""

from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from cute_vsum.ir.dtypes import TYPES
from cute_vsum.kernels.finish import repair
from cute_vsum.kernels.groups import carried, operands, ranks, tasks
from cute_vsum.kernels.groups.carried import Carried
from cute_vsum.kernels.groups.ranks import Digit, Stage
from cute_vsum.kernels.primitives import control, memory
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.kernels.start import start
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.grids import ceil_div
from cute_vsum.plan.sort import DIGIT_BITS, DIGITS, MOST_RUNS, RUN_SHARES
from cute_vsum.plan.spec import FIRST_PARTIAL_WORD, STALE_SORT_WORD, WARP_THREADS, KernelSpec

COMPARE_THREADS, COMPARE_LOADS = 256, 4
SEARCHES = 4  # that a thread makes side by side


class Index(NamedTuple):
    address: Int64
    stride: Int64  # in bytes
    rows: Int32
    groups: Int64
    copy: Int64  # of the keys that were sorted; null unless the sort is kept
    carried: Carried


class Sort(NamedTuple):
    source: Index
    words: Int64
    alternate: Int64
    offsets: Int64
    workspace: Int64  # holds each pass's counts for each run
    entries: Int32  # of the offsets, before the last
    is_sparse: Boolean
    row_bits: Int32
    digit_bits: Int32
    passes: Int32
    shares: Int32
    share_rows: Int32
    searches: Int32  # the tasks that find the offsets
    first_span: Int32


@cute.jit
def launch_sort(spec: KernelSpec, given: Arguments) -> None:
    job, was_kept = _describe(spec, given), given.buffers.was_kept != 0
    if was_kept:
        blocks = cutlass.max(ceil_div(job.source.rows, COMPARE_THREADS * COMPARE_LOADS), 1)
        start(spec, compare_kernel, (job.source, job.workspace), blocks, COMPARE_THREADS, given.stream)
    sorters = cutlass.max(job.shares, job.searches)
    start(spec, sort_kernel, (job, was_kept), sorters, DIGITS, given.stream, dependent=was_kept)


@cute.kernel
def compare_kernel(spec: Constexpr[KernelSpec], index: Index, workspace: Int64) -> None:
    control.let_next_launch_start(spec.arch)
    first = cute.arch.block_idx()[0] * (COMPARE_THREADS * COMPARE_LOADS) + cute.arch.thread_idx()[0]
    rows = [first + load * COMPARE_THREADS for load in range(COMPARE_LOADS)]
    repair.ask(workspace, _differs(spec, index, rows), STALE_SORT_WORD)


@cute.kernel
def sort_kernel(spec: Constexpr[KernelSpec], job: Sort, was_kept: Boolean) -> None:
    control.wait_for_earlier_launch(spec.arch)
    if was_kept:
        control.exit_if(cutlass.not_(repair.is_asked(job.workspace, STALE_SORT_WORD)))
    stage, cell = ranks.allocate(spec), memory.shared_array(Int32, 1)
    last = 2 * job.passes * job.shares
    end = last + job.searches
    task = tasks.claim(job.workspace, cell, False, job.shares, last, end)
    while task < end:
        phase = task // job.shares
        if task >= last:
            _clear_runs(job, task - last)
            _find_offsets(job, task - last)
            if cutlass.const_expr(spec.carried):
                carried.put_in_order(
                    spec, job.source.carried, job.words, job.row_bits, task - last, job.searches
                )
        elif phase & 1 == 0:
            _count(spec, job, stage, phase >> 1, task - phase * job.shares)
        else:
            _place(spec, job, stage, phase >> 1, task - phase * job.shares)
        task = tasks.claim(job.workspace, cell, True, job.shares, last, end)
    tasks.close(job.workspace)


def _describe(spec: KernelSpec, given: Arguments) -> Sort:
    buffers, sizes, most_blocks = given.buffers, given.sizes, given.tile.blocks
    stride = sizes.label_stride * TYPES[spec.labels].size
    passes, tiles = ceil_div(sizes.key_bits, DIGIT_BITS), ceil_div(sizes.rows + 1, DIGITS * spec.loads)
    share_tiles, entries = ceil_div(tiles, most_blocks), where(sizes.is_sparse != 0, sizes.rows, sizes.groups)
    shares, searches = ceil_div(tiles, share_tiles), cutlass.min(ceil_div(entries + 1, DIGITS), most_blocks)
    own = carried.describe(spec, buffers, sizes, entries)
    return Sort(
        source=Index(given.data.operands[0], stride, Int32(sizes.rows), sizes.groups, buffers.copy, own),
        words=given.data.out,
        alternate=buffers.alternate,
        offsets=buffers.offsets,
        workspace=given.workspace,
        entries=Int32(entries),
        is_sparse=sizes.is_sparse != 0,
        row_bits=Int32(sizes.row_bits),
        digit_bits=Int32(ceil_div(sizes.key_bits, passes)),
        passes=Int32(passes),
        shares=Int32(shares),
        share_rows=Int32(share_tiles * (DIGITS * spec.loads)),
        searches=Int32(cutlass.max(searches, shares) if spec.carried else searches),
        first_span=Int32(sizes.first_span),
    )


def _keys_of(spec: KernelSpec, index: Index, rows: list[Int32]) -> list[Int64]:
    load = partial(operands.load_label, spec.labels, index.address, index.stride)
    labels = [load(row, row < index.rows) for row in rows]
    cute.arch.sync_warp()  # as in `vectors.add_batch`
    named = (operands.group_of(spec, Int64(label), index.groups) for label in labels)
    return [cutlass.min(cutlass.max(group, -1), index.groups) + 1 for group in named]


def _differs(spec: KernelSpec, index: Index, rows: list[Int32]) -> Boolean:
    copies = [operands.load_int32(index.copy, row, row < index.rows) for row in rows]
    differs = carried.differs(spec, index.carried, rows) if spec.carried else Boolean(False)
    for row, key, copy in zip(rows, _keys_of(spec, index, rows), copies, strict=True):
        differs |= (row < index.rows) & (Int32(key) != copy)
    return differs


def _before_pass(job: Sort, turn: Int32) -> Int64:
    """The words go to and fro, and end in their own array."""
    return where((job.passes - turn) & 1 == 0, job.words, job.alternate)


def _digit(job: Sort, turn: Int32) -> Digit:
    return Digit(job.row_bits + turn * job.digit_bits, (Int32(1) << job.digit_bits) - 1)


def _share_counts(job: Sort) -> Int64:
    return job.alternate + 8 * Int64(job.source.rows)


def _run_counts(job: Sort, turn: Int32) -> Int64:
    return job.workspace + 8 * FIRST_PARTIAL_WORD + Int64(turn * (4 * MOST_RUNS * DIGITS))


@cute.jit
def _count(spec: KernelSpec, job: Sort, stage: Stage, turn: Int32, share: Int32) -> None:
    thread, end = cute.arch.thread_idx()[0], cutlass.min((share + 1) * job.share_rows, job.source.rows)
    stage.counts[thread] = Int32(0)
    cute.arch.sync_threads()
    for first in cutlass.range(share * job.share_rows, end, DIGITS * spec.loads, unroll=1):
        if turn == 0:
            _count_tile(spec, job, stage, turn, first + thread, True)
            if cutlass.const_expr(spec.carried):
                carried.copy_tile(spec, job.source.carried, first + thread)
        else:
            _count_tile(spec, job, stage, turn, first + thread, False)
    cute.arch.sync_threads()
    count = stage.counts[thread]
    memory.pointer(Int32, _share_counts(job))[share * DIGITS + thread] = count
    if count != 0:
        run = memory.pointer(Int32, _run_counts(job, turn)) + (share // RUN_SHARES * DIGITS + thread)
        memory.add_atomically(run, count)


def _count_tile(
    spec: KernelSpec, job: Sort, stage: Stage, turn: Int32, first: Int32, is_first_pass: bool
) -> None:
    """The first pass also makes the words."""
    rows, array = [first + load * DIGITS for load in range(spec.loads)], _before_pass(job, turn)
    if is_first_pass:
        keys = _keys_of(spec, job.source, rows)
        words = [(key << Int64(job.row_bits)) | Int64(row) for key, row in zip(keys, rows, strict=True)]
        for row, key, word in zip(rows, keys, words, strict=True):
            memory.store_if(row < job.source.rows, memory.pointer(Int64, array) + row, word)
            is_copied = (row < job.source.rows) & (job.source.copy != 0)
            memory.store_if(is_copied, memory.pointer(Int32, job.source.copy) + row, Int32(key))
    else:
        words = [operands.load_word(array, row, row < job.source.rows) for row in rows]
        cute.arch.sync_warp()
    for row, word in zip(rows, words, strict=True):
        _count_if(row < job.source.rows, stage.counts + ranks.digit_of(word, _digit(job, turn)))


@cute.jit
def _count_if(wanted: Boolean, cell: cute.Pointer) -> None:
    if wanted:
        memory.add_in_block(cell, Int32(1))


@cute.jit
def _place(spec: KernelSpec, job: Sort, stage: Stage, turn: Int32, share: Int32) -> None:
    """Each thread keeps the position that the next word with its digit goes to."""
    total, earlier = _counts_of_own_digit(job, turn, share)
    position = ranks.exclusive_sum(stage, total) + earlier
    end = cutlass.min((share + 1) * job.share_rows, job.source.rows)
    for first in cutlass.range(share * job.share_rows, end, DIGITS * spec.loads, unroll=1):
        position = _place_tile(spec, job, stage, turn, first, position)


def _counts_of_own_digit(job: Sort, turn: Int32, share: Int32) -> tuple[Int32, Int32]:
    """Return its count in all shares, and in those before this one."""
    thread, own_run = cute.arch.thread_idx()[0], share // RUN_SHARES
    runs = [
        operands.load_int32(_run_counts(job, turn), run * DIGITS + thread, run * RUN_SHARES < job.shares)
        for run in range(MOST_RUNS)
    ]
    beside = [own_run * RUN_SHARES + step for step in range(RUN_SHARES - 1)]
    earlier = [
        operands.load_int32(_share_counts(job), other * DIGITS + thread, other < share) for other in beside
    ]
    earlier += [where(run < own_run, count, 0) for run, count in enumerate(runs)]
    return sum(runs, Int32(0)), sum(earlier, Int32(0))


def _place_tile(
    spec: KernelSpec, job: Sort, stage: Stage, turn: Int32, first: Int32, position: Int32
) -> Int32:
    """The tile is sorted in shared memory first, so that neighbouring threads write neighbouring words."""
    thread, digit, left = cute.arch.thread_idx()[0], _digit(job, turn), job.source.rows - first
    own = (thread & -WARP_THREADS) * spec.loads + (thread & (WARP_THREADS - 1))
    places = [own + load * WARP_THREADS for load in range(spec.loads)]
    words = [operands.load_word(_before_pass(job, turn), first + place, place < left) for place in places]
    words = [where(place < left, word, -1) for place, word in zip(places, words, strict=True)]  # to go last
    position = ranks.sort_tile(stage, digit, words, position)
    target = memory.pointer(Int64, _before_pass(job, turn + 1))
    for place in (thread + load * DIGITS for load in range(spec.loads)):
        word = stage.words[place]
        memory.store_if(place < left, target + (stage.shifts[ranks.digit_of(word, digit)] + place), word)
    return position


@cute.jit
def _clear_runs(job: Sort, search: Int32) -> None:
    runs = ceil_div(job.shares, RUN_SHARES)
    for row in cutlass.range(search, job.passes * runs, job.searches, unroll=1):
        turn = row // runs
        counts = memory.pointer(Int32, _run_counts(job, turn))
        counts[(row - turn * runs) * DIGITS + cute.arch.thread_idx()[0]] = Int32(0)


@cute.jit
def _find_offsets(job: Sort, search: Int32) -> None:
    """Make a binary search for each entry."""
    step = job.searches * DIGITS
    for first in cutlass.range(search * DIGITS, job.entries + 1, step * SEARCHES, unroll=1):
        entries = [first + cute.arch.thread_idx()[0] + load * step for load in range(SEARCHES)]
        sought = _least_words(job, entries)
        found, span = tuple([Int32(0) for _ in entries]), job.first_span
        while span > 0:
            found = _step_on(job, entries, sought, found, span)
            span >>= 1
        for load in cutlass.range_constexpr(SEARCHES):
            cell = memory.pointer(Int32, job.offsets) + entries[load]
            memory.store_if(entries[load] <= job.entries, cell, found[load])


def _least_words(job: Sort, entries: list[Int32]) -> list[Int64]:
    """Return the least word that each entry's group could have. The last entry's is out of range."""
    shift = Int64(job.row_bits)
    words = [operands.load_word(job.words, entry, job.is_sparse & (entry < job.entries)) for entry in entries]
    keys = (
        where(
            entry < job.entries, where(job.is_sparse, word >> shift, Int64(entry) + 1), job.source.groups + 1
        )
        for entry, word in zip(entries, words, strict=True)
    )
    return [cutlass.max(key, 1) << shift for key in keys]


def _step_on(
    job: Sort, entries: list[Int32], sought: list[Int64], found: tuple[Int32, ...], span: Int32
) -> tuple[Int32, ...]:
    """Pass over the next `span` words in each search in which they are all less than the one sought."""
    fits = [
        (entry <= job.entries) & (span <= job.source.rows - at)
        for entry, at in zip(entries, found, strict=True)
    ]
    lasts = [operands.load_word(job.words, at + span - 1, fit) for at, fit in zip(found, fits, strict=True)]
    searches = zip(found, fits, lasts, sought, strict=True)
    return tuple(where(fit & (last < least), at + span, at) for at, fit, last, least in searches)

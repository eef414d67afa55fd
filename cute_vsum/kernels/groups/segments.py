"""Sums by offsets, of rows that lie in order or that a sort has put in order.

A warp's *task* is up to 32 vectors of columns, of one node or of a *bundle* of neighbouring groups. No
warp waits for another, and none reads more than a few nodes' worth, however long a group is.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, cute

from cute_vsum.kernels.accumulate import registers
from cute_vsum.kernels.accumulation import accumulation
from cute_vsum.kernels.finish import epilogue, repair
from cute_vsum.kernels.finish.epilogue import Target, target_of
from cute_vsum.kernels.groups import initial, operands, stretch
from cute_vsum.kernels.groups.stretch import Team, Tree
from cute_vsum.kernels.load import axes
from cute_vsum.kernels.primitives import control
from cute_vsum.kernels.primitives.arithmetic import (
    Divisor,
    divide_with_remainder,
    divisor_of,
    lowest_bit,
    where,
)
from cute_vsum.kernels.start import start
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.grids import ceil_div
from cute_vsum.plan.groups import BAD_INDEX, BAD_OFFSETS
from cute_vsum.plan.spec import LOG_WARP_THREADS, WARP_THREADS, KernelSpec

# An upper level of so few nodes is not worth its launch in a repair, which seldom has work.
FEW_REPAIR_NODES = 7


class Deal(NamedTuple):
    """How tasks are dealt to warps, and a warp to its task. `plan.grids.SegmentTile` explains the fields."""

    groups: Any  # or entries of sparse offsets. Int32 or Int64, as is the next
    tasks: Any
    tiles: Divisor  # of columns
    log_lanes: Int32
    log_members: Int32
    short_rows: Int32
    follows_sort: Boolean


class Level(NamedTuple):
    first_node: Int64
    log_span: Int32  # the rows under each node


@cute.jit
def launch_segments(spec: KernelSpec, given: Arguments) -> None:
    tree, deal = _describe(spec, given)
    tile, workspace, for_nodes = given.tile, given.workspace, spec._replace(is_thin=False)
    levels, first_node, log_span = Int32(0), Int64(0), tile.log_leaf
    most_left_out = Int64(1)
    while Int64(tree.rows) >> log_span > most_left_out:
        count = Int64(tree.rows) >> log_span
        level = Level(first_node, Int32(log_span))
        _launch(for_nodes, nodes_kernel, tree._replace(levels=levels), deal, count, given, workspace, level)
        levels, first_node, log_span = levels + 1, first_node + count, log_span + tile.log_fan
        most_left_out = Int64(FEW_REPAIR_NODES if spec.is_repair else 1)
    bundles = ceil_div(Int64(deal.groups), Int64(WARP_THREADS) >> (tile.log_lanes + tile.log_members))
    bundles = cutlass.max(bundles, 1)  # even no groups have their offsets checked
    _launch(spec, groups_kernel, tree._replace(levels=levels), deal, bundles, given, target_of(spec, given))


@cute.kernel
def nodes_kernel(spec: Constexpr[KernelSpec], tree: Tree, deal: Deal, workspace: Int64, level: Level) -> None:
    """Sum those nodes of one level that lie within a group. No other is ever read."""
    if Boolean(not spec.is_repair) & (tree.levels == 0):
        # Later launches read the order without waiting, so they must not start until the sort has ended.
        control.wait_for_earlier_launch(spec.arch)
    control.let_next_launch_start(spec.arch)
    control.wait_for_earlier_launch(spec.arch)
    if _has_work(spec, workspace):
        _run_tasks(spec, _sum_node, tree, _simplified(spec, deal), level)


@cute.kernel
def groups_kernel(spec: Constexpr[KernelSpec], tree: Tree, deal: Deal, target: Target) -> None:
    if cutlass.const_expr(spec.has_dependent):
        control.let_next_launch_start(spec.arch)
    if cutlass.const_expr(spec.is_repair):
        control.wait_for_earlier_launch(spec.arch)
    if _has_work(spec, target.workspace):
        _run_tasks(spec, _sum_bundle, tree, _simplified(spec, deal), target)
        if cutlass.const_expr(spec.is_repair):
            repair.close(target.workspace, Boolean(True))
    if cute.arch.block_idx()[0] == cute.arch.grid_dim()[0] - 1:
        # Other blocks wait only when they come to a node. This one keeps the launches ending in order.
        control.wait_for_earlier_launch(spec.arch)
        if cutlass.const_expr(spec.mapping == "sorted"):
            has_every_row = Int64(_offset(spec, tree, deal.groups)) == Int64(tree.rows)
            control.fail_unless(has_every_row | (cute.arch.thread_idx()[0] > 0), BAD_INDEX)


def _describe(spec: KernelSpec, given: Arguments) -> tuple[Tree, Deal]:
    buffers, sizes, tile, index = given.buffers, given.sizes, given.tile, axes.index_type(spec)
    described, rows = operands.describe(spec, given, buffers.offsets, sizes.offset_stride)
    tree = Tree(
        described,
        rows=index(rows),
        order=buffers.order,
        row_bits=Int32(sizes.row_bits),
        marks=buffers.marks,
        nodes=buffers.nodes,
        levels=Int32(0),
        log_leaf=Int32(tile.log_leaf),
        log_fan=Int32(tile.log_fan),
    )
    return tree, Deal(
        groups=index(sizes.groups),
        tasks=index(0),
        tiles=divisor_of(ceil_div(Int64(described.vectors), Int64(1) << tile.log_lanes)),
        log_lanes=Int32(tile.log_lanes),
        log_members=Int32(tile.log_members),
        short_rows=Int32(tile.short_rows),
        follows_sort=sizes.follows_sort != 0,
    )


def _launch(
    spec: KernelSpec, kernel: Any, tree: Tree, deal: Deal, stretches: Int64, given: Arguments, *others: Any
) -> None:
    tasks = stretches * deal.tiles.value
    blocks = ceil_div(tasks, spec.max_threads // WARP_THREADS)
    blocks = cutlass.min(blocks, given.tile.most_blocks) if spec.takes_turns else blocks
    arguments = tree, deal._replace(tasks=deal.tasks.dtype(tasks)), *others
    # Another kernel may leave old operands in a cache, which only a plain launch is sure to empty.
    follows_sort = Boolean(kernel is nodes_kernel) & deal.follows_sort
    is_dependent = Boolean(spec.is_repair) | follows_sort | (tree.levels > 0)
    start(spec, kernel, arguments, blocks, spec.max_threads, given.stream, is_dependent)


def _has_work(spec: KernelSpec, workspace: Int64) -> Boolean:
    return repair.is_asked(workspace) if spec.is_repair else Boolean(True)


def _simplified(spec: KernelSpec, deal: Deal) -> Deal:
    """Where every lane has a column of its own, constants spare many registers."""
    if spec.finish != "alone":
        return deal
    return deal._replace(log_lanes=Int32(LOG_WARP_THREADS), log_members=Int32(0))


@cute.jit
def _run_tasks(spec: KernelSpec, run: Any, tree: Tree, deal: Deal, argument: Any) -> None:
    index, warps = axes.index_type(spec), spec.max_threads // WARP_THREADS
    task = index(cute.arch.block_idx()[0]) * warps + index(cute.arch.warp_idx())
    if cutlass.const_expr(spec.takes_turns):
        while task < deal.tasks:
            run(spec, tree, deal, argument, task)
            task += index(cute.arch.grid_dim()[0]) * warps
    elif task < deal.tasks:  # a loop would cost registers
        run(spec, tree, deal, argument, task)


@cute.jit
def _sum_node(spec: KernelSpec, tree: Tree, deal: Deal, level: Level, task: Any) -> None:
    node, tile = divide_with_remainder(task, deal.tiles)
    begin, end = node << node.dtype(level.log_span), (node + 1) << node.dtype(level.log_span)
    if _is_within_a_group(spec, tree, deal, Int64(begin), Int64(end)):
        team, exists, _ = _team(tree, deal, tile, LOG_WARP_THREADS - deal.log_lanes)
        state = stretch.team_total(spec, tree, team, begin, where(exists, end, begin))
        if exists & (team.member == 0):
            words = stretch.node_pointer(spec, tree, level.first_node + Int64(node), team.column)
            accumulation(spec).store_node(spec, state, words, Int64(tree.operands.vectors))


def _offset(spec: KernelSpec, tree: Tree, group: Any) -> Any:
    return operands.load_label(
        spec.labels, tree.operands.labels, tree.operands.label_stride, group, Boolean(True)
    )


def _team(tree: Tree, deal: Deal, tile: Any, log_members: Int32) -> tuple[Team, Boolean, Int64]:
    """Also tell whether the thread's column exists, and return its place in group 0's results."""
    lanes, members = Int32(1) << deal.log_lanes, Int32(1) << log_members
    column = (tile << tile.dtype(deal.log_lanes)) + tile.dtype(cute.arch.lane_idx() & (lanes - 1))
    addresses, output = operands.column_at(tree.operands, column)
    team = Team(column, addresses, (cute.arch.lane_idx() >> deal.log_lanes) & (members - 1), members, lanes)
    return team, column < tree.operands.vectors, output


@cute.jit
def _is_within_a_group(spec: KernelSpec, tree: Tree, deal: Deal, begin: Int64, end: Int64) -> Boolean:
    """The warp narrows the offsets down, 32 ways at a time, until it finds one between the two rows."""
    dtype = deal.groups.dtype
    low, high, lane = dtype(0), deal.groups, dtype(cute.arch.lane_idx())
    is_within, is_open = high > 0, high > 0
    while is_open:
        step = ceil_div(high - low, WARP_THREADS - 1)
        offset = Int64(_offset(spec, tree, cutlass.min(low + lane * step, high)))
        before = cute.arch.popc(cute.arch.vote_ballot_sync(offset <= begin))
        after = cute.arch.popc(cute.arch.vote_ballot_sync(offset >= end))
        is_within = (before > 0) & (after > 0) & (before + after == WARP_THREADS)
        low = cutlass.min(low + dtype(before - 1) * step, high)
        high = cutlass.min(low + step, high)
        is_open = is_within & (step > 1)
    return is_within


@cute.jit
def _sum_bundle(spec: KernelSpec, tree: Tree, deal: Deal, target: Target, task: Any) -> None:
    """Each team sums its own group if that is short. Then the whole warp takes the long ones in turn."""
    bundle, tile = divide_with_remainder(task, deal.tiles)
    log_team_lanes = deal.log_lanes + deal.log_members
    first_group = bundle << bundle.dtype(LOG_WARP_THREADS - log_team_lanes)
    own, log_members = cute.arch.lane_idx() >> log_team_lanes, deal.log_members
    put_off = Uint32(0)  # a bit for each lane whose group is still to come
    is_open, is_sound = Boolean(True), Boolean(True)
    while is_open:
        group = first_group + bundle.dtype(own)
        begin, end, is_sound = _rows_of(spec, tree, deal, group, is_sound)
        put_off |= _sum_group(spec, tree, deal, target, tile, (group, begin, end), log_members)
        is_open = (put_off != 0) & Boolean(spec.finish != "alone")
        own = lowest_bit(put_off) >> log_team_lanes
        put_off &= Uint32(Int64(-1) << Int64((own + 1) << log_team_lanes))
        log_members = LOG_WARP_THREADS - deal.log_lanes
    control.fail_unless(is_sound, BAD_OFFSETS)


@cute.jit
def _sum_group(
    spec: KernelSpec, tree: Tree, deal: Deal, target: Target, tile: Any, rows: Any, log_members: Int32
) -> Uint32:
    """Take a group with its first row and its end. Return the lanes for which it is too long."""
    group, begin, end = rows
    team, exists, output = _team(tree, deal, tile, log_members)
    is_wanted = exists & (group < deal.groups)
    if cutlass.const_expr(spec.skips_empty):
        is_wanted &= begin < end
    output += _group_at(spec, tree, group, is_wanted) * tree.operands.group_stride
    bit = (Int64(group) * Int64(tree.operands.vectors) + Int64(team.column)) * spec.width
    if cutlass.const_expr(spec.is_repair):
        is_wanted = _is_marked(spec, tree, target, output, bit, is_wanted)
    is_long = is_wanted & (end - begin > end.dtype(deal.short_rows))
    is_long &= team.members * team.nearest < WARP_THREADS
    is_wanted &= cutlass.not_(is_long)
    target = target._replace(count=epilogue.count_of(spec, end - begin + int(spec.problem.has_initial)))
    if cutlass.const_expr(spec.problem.has_initial):
        initial.prefetch(spec, target, output, is_wanted)
    if cutlass.const_expr(
        spec.is_thin and not (spec.skips_empty or spec.has_cells or spec.problem.sums_divisor)
    ):
        # Where most groups are empty, this is most of the work.
        if is_wanted & (begin == end) & (team.member == 0):
            _deliver(spec, tree, registers.start(spec), target, output, bit)
        is_wanted &= begin < end
    if cute.arch.vote_any_sync(is_wanted):
        state = stretch.team_total(spec, tree, team, begin, where(is_wanted, end, begin))
        if is_wanted & (team.member == 0):
            _deliver(spec, tree, state, target, output, bit)
    return Uint32(cute.arch.vote_ballot_sync(is_long))


def _rows_of(spec: KernelSpec, tree: Tree, deal: Deal, group: Any, is_sound: Boolean) -> tuple[Any, ...]:
    """Give no rows once offsets have proved unsound."""
    begin, end = (_offset(spec, tree, cutlass.min(position, deal.groups)) for position in (group, group + 1))
    is_sound &= (begin >= 0) & (begin <= end) & (Int64(end) <= Int64(tree.rows))
    return *(where(is_sound, tree.rows.dtype(offset), 0) for offset in (begin, end)), is_sound


def _group_at(spec: KernelSpec, tree: Tree, entry: Any, present: Boolean) -> Int64:
    """Return the group that an entry of the offsets stands for."""
    if not spec.is_sparse:
        return Int64(entry)
    return (operands.load_word(tree.order, entry, present) >> Int64(tree.row_bits)) - 1


def _is_marked(
    spec: KernelSpec, tree: Tree, target: Target, output: Int64, bit: Int64, present: Boolean
) -> Boolean:
    if spec.problem.has_initial:
        return initial.is_marked(tree.marks, bit, present)
    return epilogue.is_marked(spec, epilogue.peek(spec, target, output, present))


def _deliver(spec: KernelSpec, tree: Tree, state: Any, target: Target, output: Int64, bit: Int64) -> None:
    stride, results_of = tree.operands.output_item_stride, accumulation(spec).results
    if spec.problem.has_initial:
        results = results_of(spec, initial.added(spec, state, target, output, stride), target)
        initial.store_or_mark(spec, results, target, output, stride, tree.marks, bit)
    else:
        epilogue.store(spec, results_of(spec, state, target), target, output, stride)

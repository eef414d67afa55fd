"""Sums a stretch of rows: the nodes that lie within it, and the rows at its ragged ends."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from cute_vsum.kernels.accumulate import nodes, superaccumulator
from cute_vsum.kernels.accumulation import accumulation
from cute_vsum.kernels.groups import operands
from cute_vsum.kernels.groups.operands import Operands
from cute_vsum.kernels.load import axes, gathers, vectors
from cute_vsum.kernels.load.vectors import Addresses, Vector
from cute_vsum.kernels.primitives import control, memory
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.plan.spec import KernelSpec


class Tree(NamedTuple):
    """The rows and the levels of nodes above them. A level's nodes follow those of the level below."""

    operands: Operands
    rows: Any  # Int32 or Int64
    order: Int64  # the words of their sort, if they have one
    row_bits: Int32  # of those words
    marks: Int64  # for `initial`
    nodes: Int64
    levels: Int32  # that are ready
    log_leaf: Int32
    log_fan: Int32


class Team(NamedTuple):
    """A thread's place among the lanes that sum one vector of columns over one stretch."""

    column: Any
    addresses: Addresses  # of the column in row 0
    member: Int32
    members: Int32
    nearest: Int32  # the lanes from one member to the next


class Cut(NamedTuple):
    """A stretch's ragged ends, and the nodes of the next level that cover the rest."""

    head_end: Any
    tail_begin: Any
    inner_begin: Any
    inner_end: Any


@cute.jit
def team_total(spec: KernelSpec, tree: Tree, team: Team, begin: Any, end: Any) -> Any:
    """Return the settled sum. The whole warp must call this, and a thread with no work gives no rows."""
    cut = _cut(begin, end, tree.log_leaf, tree.levels > 0)
    add_rows = _add_gathered_rows if cutlass.const_expr(spec.shares_lookups) else _add_rows
    state = _add_ends(spec, add_rows, accumulation(spec).start(spec), tree, team, begin, end, cut)
    state = accumulation(spec).settle(spec, state)
    first_node, level_nodes, level = Int64(0), Int64(tree.rows) >> Int64(tree.log_leaf), Int32(1)
    while cute.arch.vote_any_sync(cut.inner_begin < cut.inner_end):
        control.wait_for_earlier_launch(spec.arch)
        begin, end = cut.inner_begin, cut.inner_end
        cut = _cut(begin, end, tree.log_fan, tree.levels > level)
        state = _add_ends(spec, _add_nodes, state, at_node(spec, tree, first_node), team, begin, end, cut)
        first_node += level_nodes
        level_nodes >>= Int64(tree.log_fan)
        level += 1
    distance = team.nearest
    while distance < team.nearest * team.members:
        state = accumulation(spec).add_neighbour(spec, state, distance)
        distance <<= 1
    return state


def at_node(spec: KernelSpec, tree: Tree, node: Int64) -> Tree:
    """Return the tree with its nodes counted from this one."""
    return tree._replace(nodes=tree.nodes + node * (Int64(tree.operands.vectors) * (8 * spec.node_words)))


def node_pointer(spec: KernelSpec, tree: Tree, node: Any, column: Any) -> cute.Pointer:
    """Return a node's first word. Each word has the columns side by side."""
    return memory.pointer(Int64, at_node(spec, tree, Int64(node)).nodes) + Int64(column)


def _cut(begin: Any, end: Any, log_span: Int32, has_nodes: Boolean) -> Cut:
    dtype = begin.dtype
    shift = dtype(log_span)
    first, last = (begin + ((dtype(1) << shift) - 1)) >> shift, end >> shift
    is_cut = has_nodes & (first < last)
    pairs = (first << shift, end), (last << shift, end), (first, 0), (last, 0)
    return Cut(*(where(is_cut, *pair) for pair in pairs))


@cute.jit
def _add_ends(
    spec: KernelSpec, add: Any, state: Any, tree: Tree, team: Team, begin: Any, end: Any, cut: Cut
) -> Any:
    count, next_count = Int32(cut.head_end - begin), Int32(end - cut.tail_begin)
    while cute.arch.vote_any_sync((count | next_count) != 0):
        state = add(spec, state, tree, team, begin, count)
        begin, count, next_count = cut.tail_begin, next_count, Int32(0)
    return state


@cute.jit
def _add_rows(spec: KernelSpec, state: Any, tree: Tree, team: Team, first: Any, count: Int32) -> Any:
    position, left, batches = first + first.dtype(team.member), count - team.member, Int32(0)
    while cute.arch.vote_any_sync(left > 0):
        batch = _read_batch(spec, tree, team, position, left)
        state = vectors.add_batch(spec, accumulation(spec).add, state, batch)
        position += first.dtype(team.members * spec.loads)
        left -= team.members * spec.loads
        if cutlass.const_expr(spec.accumulator.makes_room):
            batches += 1
            if batches == spec.most_vectors // (2 * spec.loads):  # half, as a stretch has two ends
                superaccumulator.make_room(spec, state)
                batches = Int32(0)
    return state


@cute.jit
def _add_gathered_rows(spec: KernelSpec, state: Any, tree: Tree, team: Team, first: Any, count: Int32) -> Any:
    """As `_add_rows`. But a member's lanes look up a row each, so that few batches wait for an index."""
    lane = cute.arch.lane_idx() & (team.nearest - 1)
    leader, reach = cute.arch.lane_idx() - lane, team.nearest * team.members
    # A lane that has no column was given no rows.
    position = cute.arch.shuffle_sync(first, leader) + first.dtype(team.member + lane * team.members)
    left, unseen = (
        count - team.member,
        cute.arch.shuffle_sync(count, leader) - team.member - lane * team.members,
    )
    while cute.arch.vote_any_sync(left > 0):
        found, step = _look_up(spec, tree, team, position, unseen > 0), Int32(0)
        while cute.arch.vote_any_sync((step < team.nearest) & (left > 0)):
            batch = _read_found(spec, tree, team, found, leader + step, left)
            state = vectors.add_batch(spec, accumulation(spec).add, state, batch)
            step, left = step + spec.loads, left - team.members * spec.loads
        position, unseen = position + first.dtype(reach), unseen - reach
    return state


def _look_up(spec: KernelSpec, tree: Tree, team: Team, position: Any, present: Boolean) -> tuple[Any, ...]:
    """Return a position's own row, and the one that each index names there."""
    own = (
        _sorted_row(spec, tree, tree.order + 8 * Int64(position), present)
        if spec.mapping == "sorted"
        else position
    )
    spot = _in_row(spec, tree, team, own, position), present
    return own, *map(axes.index_type(spec), gathers.rows_of(spec, tree.operands.gathers, [spot])[0])


def _in_row(spec: KernelSpec, tree: Tree, team: Team, row: Any, position: Any) -> Addresses:
    """An index that the sort carried lies in the order of the positions."""
    steps = list(axes.times(row, tree.operands.row_strides))
    if spec.carried:
        steps[spec.problem.term.indices[-1]] = 4 * Int64(position)
    return axes.plus(team.addresses, steps)


def _read_found(
    spec: KernelSpec, tree: Tree, team: Team, found: Any, lane: Int32, left: Int32
) -> list[Vector]:
    given, gathered, batch = tree.operands, spec.problem.term.gathered, []
    for load in range(spec.loads):
        own, *rows = (cute.arch.shuffle_sync(row, lane + load) for row in found)
        steps = enumerate(axes.times(own, given.row_strides))
        addresses = axes.plus(team.addresses, [0 if at in gathered else step for at, step in steps])
        spot = gathers.moved(spec, given.gathers, (addresses, load * team.members < left), rows)
        batch.append(operands.read(spec, given, spot))
    return batch


def _read_batch(spec: KernelSpec, tree: Tree, team: Team, position: Any, left: Int32) -> list[Vector]:
    strides = tree.operands.row_strides
    present = [load * team.members < left for load in range(spec.loads)]
    if spec.mapping == "sorted":
        first = tree.order + 8 * Int64(position)
        words = [first + Int64(8 * load * team.members) for load in range(spec.loads)]
        rows = [_sorted_row(spec, tree, *pair) for pair in zip(words, present, strict=True)]
        places = [
            _in_row(spec, tree, team, row, position + load * team.members) for load, row in enumerate(rows)
        ]
    else:
        places = [axes.plus(team.addresses, axes.times(position, strides))]
        step = axes.times(team.members, strides)
        for _ in range(spec.loads - 1):
            places.append(axes.plus(places[-1], step))
    spots = gathers.followed(spec, tree.operands.gathers, list(zip(places, present, strict=True)))
    return [operands.read(spec, tree.operands, spot) for spot in spots]


def _sorted_row(spec: KernelSpec, tree: Tree, word: Int64, present: Boolean) -> Uint32:
    """Its number is in the low half of its word. A wide key may reach into that half."""
    (row,) = memory.load_words(word, 4, present, False)
    return row & Uint32((Int64(1) << Int64(tree.row_bits)) - 1) if spec.wide else row


@cute.jit
def _add_nodes(spec: KernelSpec, state: Any, tree: Tree, team: Team, first: Any, count: Int32) -> Any:
    pitch = Int64(tree.operands.vectors)
    words, left = node_pointer(spec, tree, first + first.dtype(team.member), team.column), count - team.member
    step = Int64(team.members * spec.node_words) * pitch
    while cute.arch.vote_any_sync(left > 0):
        slots = [(words + step * node, node * team.members < left) for node in range(nodes.batch_size(spec))]
        state = accumulation(spec).add_nodes(spec, state, slots, pitch)
        words, left = words + step * len(slots), left - team.members * len(slots)
    return state

"""The mappings over any views: rows and columns.

A member adds the same vectors in the same order wherever they lie, so a row's sum does not depend on
its alignment.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_vsum.kernels.load import axes, gathers, vectors
from cute_vsum.kernels.load.axes import Axes, plus, times, volume
from cute_vsum.kernels.load.place import Place
from cute_vsum.kernels.load.vectors import Add, Addresses, Vector
from cute_vsum.kernels.primitives.arithmetic import Divisor, divide, divide_with_remainder, divisor_of, where
from cute_vsum.plan import grids
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.grids import Grid
from cute_vsum.plan.spec import KernelSpec


class Views(NamedTuple):
    addresses: Addresses
    kept: Axes  # counted in vectors, for columns
    summed: Axes  # counted in vectors, for rows
    item_strides: Addresses  # and then the output's
    outputs: Any  # Int32 or Int64, as are the next three
    first_output: Any
    vectors: Any
    share: Any
    teams: Int32
    members: Int32
    splits: Int32
    tiles: Divisor  # of this launch
    neighbours: Divisor  # the threads of a team for rows, and of one member's turn for columns
    overlap: Addresses  # how far the last vector of a run moves back, if `spec.has_overlaps`
    log_adders: Int32
    gathers: Any  # as in `arguments.Data`


class Walk(NamedTuple):
    """One thread's way through its vectors."""

    views: Views
    addresses: Addresses  # of its output's first terms


def describe(spec: KernelSpec, given: Arguments) -> tuple[Grid, Views, Int64]:
    """`for_tiles` completes the geometry for each launch."""
    tile, both = given.tile, axes.in_bytes(spec, given.axes)
    kept, summed = both[: spec.kept_ndim], [axis[:-1] for axis in both[spec.kept_ndim :]]
    count = volume(summed)

    columns = spec.mapping == "columns"
    packed = kept if columns else summed
    extent, *item_strides = packed[0]
    packed[0] = axes.in_vectors(spec, packed[0])
    grid = grids.strided_grid(spec, tile, volume(kept), volume(summed), cutlass.min, cutlass.max)
    index, excess = axes.index_type(spec), packed[0][0] * spec.items - extent
    views = Views(
        given.data.operands,
        axes.flattened(kept),
        axes.flattened(summed),
        tuple(item_strides),
        index(volume(kept)),
        index(0),
        index(volume(summed)),
        index(grid.share),
        Int32(grid.teams),
        Int32(tile.members),
        Int32(grid.splits),
        divisor_of(grid.tiles),
        divisor_of(grid.teams if columns else tile.members),
        tuple(excess * stride for stride in item_strides if spec.has_overlaps),
        Int32(tile.log_adders),
        given.data.gathers,
    )
    return grid, views, count


def for_tiles(views: Views, first: Int64, tiles: Int64) -> Views:
    """Return the geometry of the launch that sums these tiles."""
    first_output = views.outputs.dtype(first * Int64(views.teams))
    return views._replace(first_output=first_output, tiles=divisor_of(tiles))


def locate(spec: KernelSpec, views: Views, block: Int32) -> tuple[Place, Walk]:
    thread = cute.arch.thread_idx()[0]
    if spec.mapping == "columns":
        member, team = divide_with_remainder(thread, views.neighbours)
    else:
        team, member = divide_with_remainder(thread, views.neighbours)
    # The last splits come last, so they wait only for earlier blocks, and seldom for long.
    split, tile = divide_with_remainder(block, views.tiles)
    exists, (*offsets, output) = find_output(spec, views, tile, team)
    active = exists & (member < views.members)
    in_tile = thread, member, views.members, team, views.teams
    place = Place(*in_tile, tile, split, views.splits, tile * views.splits, active, output)
    return place, Walk(views, plus(views.addresses, offsets))


def find_output(spec: KernelSpec, views: Views, tile: Int32, team: Int32) -> tuple[Boolean, Addresses]:
    """Tell whether a team has an output, and return its offset in each operand and in the output."""
    dtype = views.outputs.dtype
    index = views.first_output + dtype(tile) * dtype(views.teams) + dtype(team)
    offsets = axes.offsets_at(views.kept, index)
    if spec.has_overlaps:
        run = views.kept.extents[0]
        is_last = divide(index + 1, run) != divide(index, run)
        offsets = plus(offsets, [where(is_last, -back, 0) for back in views.overlap])
    return (team < views.teams) & (index < views.outputs), offsets


@cute.jit
def add_walk(spec: KernelSpec, add: Add, state: Any, walk: Walk, place: Place, workspace: Int64) -> Any:
    views = walk.views
    dtype = views.vectors.dtype
    begin = dtype(place.split) * views.share
    end = begin + cutlass.min(views.share, views.vectors - begin)
    own_end = where(place.active, end, 0)
    # The whole block makes the same turns, so that its warps stay together.
    while begin < end:
        batch = _read_batch(spec, walk, begin + dtype(place.member), own_end)
        state = vectors.add_batch(spec, add, state, batch)
        begin += dtype(spec.loads * place.members)
    return state


def _read_batch(spec: KernelSpec, walk: Walk, index: Any, end: Any) -> list[Vector]:
    views = walk.views
    members = index.dtype(views.members)
    straight = plus(walk.addresses, times(index, views.summed.steps[0]))
    step = times(members, views.summed.steps[0])
    spots = (  # lazily: an address that waits for its load takes registers
        (plus(start, *axes.corrections(views.summed, index + load * members)), load * members < end - index)
        for load, start in enumerate(accumulate([step] * (spec.loads - 1), plus, initial=straight))
    )
    strides, batch = views.item_strides[: len(straight)], gathers.followed(spec, views.gathers, spots)
    return [vectors.read(spec, addresses, strides, present, True) for addresses, present in batch]

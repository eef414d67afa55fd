"""Where a thread stands in the grid, and so which output it serves."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, Uint64, cute

from cute_vsum.plan.layout import Axis
from cute_vsum.plan.spec import Grid, KernelSpec, Shape, StridedShape


class Place(NamedTuple):
    thread: Int32
    lane: Int32  # in its group
    lanes: Int32
    group: Int32  # in its block
    groups: Int32
    tile: Int32
    tiles: Int32
    split: Int32
    splits: Int32
    output: Int64  # the group's output packet
    active: Boolean  # false past the last output
    input_offset: Int64  # bytes to the first element of that output
    output_offset: Int64
    scalars: Int32  # of the packet's `width`, those that exist
    scalar_stride: Int64


def locate(spec: KernelSpec, grid: Grid, shape: Shape) -> Place:
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    zero, one = Int32(0), Int32(1)
    whole_block = Place(
        thread, thread, Int32(grid.threads), zero, one, zero, one, block, Int32(grid.splits),
        Int64(0), Boolean(True), Int64(0), Int64(0), Int32(spec.width), grid.scalar_stride,
    )  # fmt: skip
    if not isinstance(shape, StridedShape):
        return whole_block

    log_lanes, log_groups = Int32(grid.log_lanes), Int32(grid.log_groups)
    lanes, groups, tiles = one << log_lanes, one << log_groups, Int32(grid.tiles)
    if spec.columns:
        lane, group = thread >> log_groups, thread & (groups - 1)
    else:
        lane, group = thread & (lanes - 1), thread >> log_lanes
    # A tile's last split has its highest block index, so it only ever waits for earlier blocks.
    split = Int32(Uint32(block) // Uint32(tiles))
    tile = block - split * tiles
    output = grid.first_output + (Int64(tile) << Int64(log_groups)) + Int64(group)
    along_run, input_offset, output_offset = unravel(output, shape.kept)
    scalars = Int32(spec.width)
    if spec.packs_outputs:
        scalars = Int32(cutlass.min(shape.run - along_run * spec.width, Int64(spec.width)))
    return Place(
        thread, lane, lanes, group, groups, tile, tiles, split, whole_block.splits,
        output, output < grid.end_output, input_offset, output_offset, scalars, grid.scalar_stride,
    )  # fmt: skip


def unravel(index: Int64, axes: tuple[Axis, ...]) -> tuple[Int64, Int64, Int64]:
    """Return a flat index's coordinate on the first axis, and its offsets in the input and the output."""
    coordinates = []
    for axis in axes[:-1]:
        quotient = Int64(Uint64(index) // Uint64(axis.extent))
        coordinates.append(index - quotient * axis.extent)
        index = quotient
    coordinates.append(index)
    input_offset = output_offset = Int64(0)
    for coordinate, axis in zip(coordinates, axes, strict=False):
        input_offset += coordinate * axis.stride
        output_offset += coordinate * axis.out_stride
    return coordinates[0], input_offset, output_offset

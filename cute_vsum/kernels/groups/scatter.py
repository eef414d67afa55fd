"""Sums by index with no sort: one kernel adds every term into a table, and a second rounds the table."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint64, cute

from cute_vsum.kernels import arguments, launch
from cute_vsum.kernels.accumulate import terms
from cute_vsum.kernels.arguments import Arguments
from cute_vsum.kernels.finish import sink
from cute_vsum.kernels.finish.sink import Target
from cute_vsum.kernels.groups import operands, table
from cute_vsum.kernels.groups.operands import Operands
from cute_vsum.kernels.groups.table import Table
from cute_vsum.kernels.load import axes
from cute_vsum.kernels.load.packets import Addresses, Packet
from cute_vsum.kernels.primitives import control, limbs, memory
from cute_vsum.kernels.primitives.arithmetic import Divisor, divide_with_remainder, divisor_of
from cute_vsum.plan.grids import ceil_div
from cute_vsum.plan.groups import BAD_INDEX
from cute_vsum.plan.spec import KernelSpec

ROUNDING_THREADS = 256


class Scatter(NamedTuple):
    operands: Operands
    rows: Int64
    groups: Int64
    table: Int64
    first_output: Int64  # that the table holds, counting each group's columns in turn
    outputs: Int32
    width: Divisor
    lanes: Divisor  # neighbouring threads that read neighbouring columns
    tiles: Divisor  # of that many columns
    slots: Int32  # rows that a block reads side by side
    splits: Int32  # blocks for each tile


@cute.jit
def launch_scatter(spec: Constexpr[KernelSpec], *values: Any) -> None:
    given = arguments.read(spec, values)
    job = _describe(spec, given)
    launch.start(
        spec, scatter_kernel(spec, job), job.tiles.value * Int64(job.splits), spec.max_threads, given.stream
    )
    blocks = cutlass.max(ceil_div(job.outputs, ROUNDING_THREADS), 1)
    launch.start(spec, round_table_kernel(spec, job, given.target), blocks, ROUNDING_THREADS, given.stream)


@cute.kernel
def scatter_kernel(spec: Constexpr[KernelSpec], job: Scatter) -> None:
    cells = table.open_cache(spec, job.table, job.outputs)
    split, tile = divide_with_remainder(cute.arch.block_idx()[0], job.tiles)
    slot, lane = divide_with_remainder(cute.arch.thread_idx()[0], job.lanes)
    index = axes.index_type(spec)
    column = index(tile) * index(job.lanes.value) + index(lane)
    addresses, _ = operands.column_at(job.operands, column)
    if slot < job.slots:
        row = Int64(split * spec.loads * job.slots + slot)
        while row < job.rows:
            _add_batch(spec, job, cells, addresses, row, column)
            row += Int64(job.splits * spec.loads * job.slots)
    table.flush_cache(spec, cells)


@cute.kernel
def round_table_kernel(spec: Constexpr[KernelSpec], job: Scatter, target: Target) -> None:
    own = cute.arch.block_idx()[0] * ROUNDING_THREADS + cute.arch.thread_idx()[0]
    if own < job.outputs:
        group, column = divide_with_remainder(axes.index_type(spec)(job.first_output + Int64(own)), job.width)
        output = operands.column_at(job.operands, column)[1] + Int64(group) * job.operands.group_stride
        sink.store(
            spec, _results(spec, memory.pointer(Int64, job.table) + own, job.outputs, target), target, output
        )


def _describe(spec: KernelSpec, given: Arguments) -> Scatter:
    index, stride, address, groups, first_output, outputs, *sizes = given.sizes
    described, rows = operands.describe(spec, given.addresses, index, stride, tuple(sizes))
    width = divisor_of(Int64(described.packets))
    tiles = ceil_div(width.value, spec.max_threads)
    lanes = ceil_div(width.value, tiles)
    slots = spec.max_threads // lanes
    splits = cutlass.max(cutlass.min(ceil_div(rows, slots * spec.loads), given.tile.blocks // tiles), 1)
    divisors = width, divisor_of(lanes), divisor_of(tiles)
    return Scatter(
        described, rows, groups, address, first_output, Int32(outputs), *divisors, Int32(slots), Int32(splits)
    )


def _add_batch(
    spec: KernelSpec, job: Scatter, cells: Table, addresses: Addresses, first: Int64, column: Any
) -> None:
    batch = []
    for load in range(spec.loads):
        row = first + Int64(load * job.slots)
        is_row = row < job.rows
        place = axes.plus(addresses, axes.times(row, job.operands.row_strides))
        packet = operands.read(spec, job.operands, place, is_row & (column < job.operands.packets))
        batch.append((operands.load_label(spec, job.operands, row, is_row), is_row, packet))
    for group, is_row, packet in batch:
        control.fail_unless(cutlass.not_(is_row) | (Int64(group) < job.groups), BAD_INDEX)
        _add_packet(spec, job, cells, packet, Int64(group), column)


@cute.jit
def _add_packet(
    spec: Constexpr[KernelSpec], job: Scatter, cells: Table, packet: Packet, group: Int64, column: Any
) -> None:
    output = group * job.width.value + Int64(column) - job.first_output
    if packet.present & (group >= 0) & (Uint64(output) < Uint64(job.outputs)):
        _add_channels(spec, cells, Int32(output), packet)


def _add_channels(spec: KernelSpec, cells: Table, output: Int32, packet: Packet) -> None:
    for channel, (product,) in enumerate(terms.products(spec, packet)[0]):
        table.add(spec, cells, output, channel, product)


def _results(spec: KernelSpec, words: cute.Pointer, pitch: Int32, target: Target) -> list[sink.Result]:
    channels = range(spec.problem.channels)
    if spec.accumulator == "int64":
        return sink.results_of_bounds(spec, [[(words[channel * pitch],) for channel in channels]], target)
    totals = [
        limbs.leading_bits(spec.limbs, words + pitch * (channel * spec.channel_words), pitch)
        for channel in channels
    ]
    return [sink.result_of_limbs(spec, totals, target)]

"""Sums by index with no sort: kernels zero a table, add every term into it, and round it."""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint64, cute

from cute_vsum.kernels.accumulate import superaccumulator, terms
from cute_vsum.kernels.finish import enclosed, epilogue
from cute_vsum.kernels.finish import superaccumulator as finish_superaccumulator
from cute_vsum.kernels.finish.epilogue import Target, target_of
from cute_vsum.kernels.groups import initial, operands, table
from cute_vsum.kernels.groups.operands import Operands
from cute_vsum.kernels.groups.table import Table, Used
from cute_vsum.kernels.load import axes, gathers
from cute_vsum.kernels.load.vectors import Addresses, Vector
from cute_vsum.kernels.primitives import control
from cute_vsum.kernels.primitives.arithmetic import Divisor, divide_with_remainder, divisor_of, where
from cute_vsum.kernels.start import start
from cute_vsum.plan.accumulators import SPARE_PLANES
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.grids import ceil_div
from cute_vsum.plan.groups import BAD_INDEX
from cute_vsum.plan.spec import KernelSpec
from cute_vsum.plan.table import planes
from cute_vsum.plan.tuning import cell_threads


class Scatter(NamedTuple):
    operands: Operands
    groups: Int64
    totals: Table
    first_output: Int64  # that the table holds, counting each group's padded columns in turn
    padded_width: Divisor
    lanes: Divisor  # neighbouring threads that read neighbouring columns
    tiles: Divisor  # of that many columns
    slots: Int32  # rows that a block reads side by side
    splits: Int32  # blocks for each tile


@cute.jit
def launch_scatter(spec: KernelSpec, given: Arguments) -> None:
    job, rows = _describe(spec, given)
    for turn in cutlass.range(Int32(given.sizes.rounds), unroll=1):
        _launch_round(spec, job._replace(totals=job.totals._replace(is_second_round=turn > 0)), rows, given)
    _launch_by_output(spec, round_table_kernel, job, given.stream, target_of(spec, given))


@cute.jit
def _launch_round(spec: KernelSpec, job: Scatter, rows: Int64, given: Arguments) -> None:
    clearers = cutlass.min(ceil_div(given.sizes.table_words, spec.max_threads), given.tile.blocks)
    start(spec, clear_kernel, (job.totals,), clearers, spec.max_threads, given.stream, dependent=True)
    first, blocks = Int64(0), job.tiles.value * Int64(job.splits)
    while first < rows:
        end = cutlass.min(first + planes(spec).rows, rows)
        start(spec, scatter_kernel, (job, first, end), blocks, spec.max_threads, given.stream, dependent=True)
        first = end
        if cutlass.const_expr(spec.has_cells):
            if end < rows:
                _launch_by_output(spec, carry_kernel, job, given.stream)


def _launch_by_output(spec: KernelSpec, kernel: Any, job: Scatter, stream: Any, *others: Any) -> None:
    spec = spec._replace(max_threads=cell_threads(spec) if spec.has_cells else 256)
    blocks = cutlass.max(ceil_div(job.totals.pitch, spec.max_threads), 1)
    start(spec, kernel, (job, *others), blocks, spec.max_threads, stream, dependent=True)


@cute.kernel
def clear_kernel(spec: Constexpr[KernelSpec], totals: Table) -> None:
    control.wait_for_earlier_launch(spec.arch)
    table.clear(spec, totals)


@cute.kernel
def scatter_kernel(spec: Constexpr[KernelSpec], job: Scatter, first: Int64, end: Int64) -> None:
    control.wait_for_earlier_launch(spec.arch)
    table.exit_if_idle(spec, job.totals)
    cache = table.open_cache(spec)
    split, tile = divide_with_remainder(cute.arch.block_idx()[0], job.tiles)
    slot, lane = divide_with_remainder(cute.arch.thread_idx()[0], job.lanes)
    index = axes.index_type(spec)
    column = index(tile) * index(job.lanes.value) + index(lane)
    addresses, _ = operands.column_at(job.operands, column)
    row = where(slot < job.slots, first + Int64(split * spec.loads * job.slots + slot), end)
    used, is_sound = Used(Int32(0), Int32(0)), Boolean(True)
    while cute.arch.vote_any_sync(row < end):  # the vote also keeps the warp together
        batch = _read_batch(spec, job, addresses, column, row, end)
        for load in cutlass.range_constexpr(spec.loads):
            group, vector = batch[load]
            is_sound &= group < job.groups
            output = group * job.padded_width.value + Int64(column) - job.first_output
            has_group = vector.present & (Uint64(group) < Uint64(job.groups))
            if has_group & (Uint64(output) < Uint64(job.totals.pitch)):
                used = _add_channels(spec, job.totals, cache, Int32(output), vector, used)
        if cutlass.const_expr(spec.skips_empty):
            _note_names(job, column, batch)
        row += Int64(job.splits * spec.loads * job.slots)
    table.flush_cache(spec, job.totals, cache, used)
    control.fail_unless(is_sound, BAD_INDEX)


@cute.kernel
def carry_kernel(spec: Constexpr[KernelSpec], job: Scatter) -> None:
    control.wait_for_earlier_launch(spec.arch)
    own, totals = _own_output(spec), job.totals
    if own < totals.pitch:
        for channel in cutlass.range(spec.problem.channels, unroll=1):
            table.pass_carries(spec, totals, own + channel * totals.pitch)


@cute.kernel
def round_table_kernel(spec: Constexpr[KernelSpec], job: Scatter, target: Target) -> None:
    control.wait_for_earlier_launch(spec.arch)
    own = _own_output(spec)
    place = axes.index_type(spec)(job.first_output + Int64(own))
    group, column = divide_with_remainder(place, job.padded_width)
    is_wanted = (own < job.totals.pitch) & (column < job.operands.vectors)
    if cutlass.const_expr(spec.skips_empty):
        is_wanted = table.is_named(job.totals, Int64(group), is_wanted)
    if is_wanted:
        output = operands.column_at(job.operands, column)[1] + Int64(group) * job.operands.group_stride
        _deliver(spec, _totals(spec, job.totals, own, target, output), target, output)


def _describe(spec: KernelSpec, given: Arguments) -> tuple[Scatter, Int64]:
    """Also return the number of rows."""
    sizes = given.sizes
    described, rows = operands.describe(spec, given, given.buffers.labels, sizes.label_stride)
    width = cutlass.max(Int64(described.vectors), 1)
    tiles = ceil_div(width, spec.max_threads)
    lanes = ceil_div(width, tiles)
    slots = spec.max_threads // lanes
    splits = cutlass.max(cutlass.min(ceil_div(rows, slots * spec.loads), given.tile.blocks // tiles), 1)
    totals = Table(
        address=given.buffers.table,
        pitch=Int32(sizes.outputs),
        # Limbs too carry into the planes above, as far as they have any.
        spare_planes=Int32(rows > planes(spec).rows) * SPARE_PLANES,
        first_plane=Int32(sizes.first_plane),
        end_plane=Int32(sizes.end_plane),
        name_words=Int32(sizes.name_words),
        is_second_round=Boolean(False),
    )
    job = Scatter(
        described,
        groups=sizes.groups,
        totals=totals,
        first_output=sizes.first_output,
        padded_width=divisor_of(sizes.padded_width),
        lanes=divisor_of(lanes),
        tiles=divisor_of(tiles),
        slots=Int32(slots),
        splits=Int32(splits),
    )
    return job, rows


def _read_batch(
    spec: KernelSpec, job: Scatter, addresses: Addresses, column: Any, first: Int64, end: Int64
) -> list[tuple[Int64, Vector]]:
    """Return each row's group, which is negative past the end, and its vector."""
    given, rows = job.operands, [first + Int64(turn * job.slots) for turn in range(spec.loads)]
    load = partial(operands.load_label, spec.labels, given.labels, given.label_stride, streaming=True)
    labels = [load(row, row < end) for row in rows]
    places = [axes.plus(addresses, axes.times(row, given.row_strides)) for row in rows]
    present = [(row < end) & (column < given.vectors) for row in rows]
    spots = gathers.followed(spec, given.gathers, list(zip(places, present, strict=True)))
    vectors = [operands.read(spec, given, spot) for spot in spots]
    cute.arch.sync_warp()  # as in `vectors.add_batch`
    named = (operands.group_of(spec, Int64(label), job.groups) for label in labels)
    groups = (where(row < end, group, -1) for row, group in zip(rows, named, strict=True))
    return list(zip(groups, vectors, strict=True))


def _add_channels(
    spec: KernelSpec, totals: Table, cache: cute.Pointer, output: Int32, vector: Vector, used: Used
) -> Used:
    for channel, (product,) in enumerate(terms.products(spec, vector)[0]):
        used = table.add(spec, totals, cache, output + channel * totals.pitch, product, used)
    return used


def _note_names(job: Scatter, column: Any, batch: list[tuple[Int64, Vector]]) -> None:
    groups = [group for group, _ in batch]
    table.note_names(
        job.totals, groups, [(column == 0) & (Uint64(own) < Uint64(job.groups)) for own in groups]
    )


def _own_output(spec: KernelSpec) -> Int32:
    return cute.arch.block_idx()[0] * spec.max_threads + cute.arch.thread_idx()[0]


def _totals(spec: KernelSpec, totals: Table, own: Int32, target: Target, place: Int64) -> list[Any]:
    outputs = [own + channel * totals.pitch for channel in range(spec.problem.channels)]
    if not spec.has_cells:
        return [table.read_integer(spec, totals, own) for own in outputs]
    cells = superaccumulator.allocate(spec) + cute.arch.thread_idx()[0]
    for channel, output in enumerate(outputs):
        table.read_limbs(spec, totals, output, superaccumulator.settled(spec, cells, channel))
    if spec.problem.has_initial:
        initial.added(spec, superaccumulator.Column(cells, ()), target, place)
    return finish_superaccumulator.leading_bits(spec, cells)


@cute.jit
def _deliver(spec: KernelSpec, totals: list[Any], target: Target, output: Int64) -> None:
    if cutlass.const_expr(spec.accumulator.avoids_float64 and spec.problem.can_be_enclosed):
        result = enclosed.result_of(spec, list(map(enclosed.of_leading, totals)), target)
        epilogue.store(spec, [result], target, output)
        control.exit_if(cutlass.not_(result.undecided))
    epilogue.store(spec, [epilogue.result_of(spec, totals, target)], target, output)

"""Adds register sums across the lanes of a group, in a fixed order. Lane 0 gets the total."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float64, Int32, cute

from cute_vsum.kernels import memory, registers
from cute_vsum.kernels.place import Place
from cute_vsum.kernels.registers import Sums
from cute_vsum.plan.spec import WARP_THREADS, KernelSpec

SHUFFLE_DISTANCES = (16, 8, 4, 2, 1)
FLOAT64_TENSOR_CORES = (80, 90, 100)
# As PTX literals: inline PTX refuses a float constant as an operand.
ZERO, ONE = "0d0000000000000000", "0d3FF0000000000000"


@cute.jit
def group_sum(spec: Constexpr[KernelSpec], sums: Sums, place: Place) -> Sums:
    """Every thread of the block must call this."""
    cute.arch.sync_warp()
    if cutlass.const_expr(spec.columns):
        sums = _column_sum(spec, sums, place)
    elif cutlass.const_expr(not spec.is_strided):
        sums = _across_warps(spec, _warp_sums(spec, sums), place)
    elif place.lanes < WARP_THREADS:
        sums = shuffle_sum(sums, place.lanes - 1)
    else:
        sums = _warp_sums(spec, sums)
        if place.lanes > WARP_THREADS:
            sums = _across_warps(spec, sums, place)
    return sums


@cute.jit
def shuffle_sum(sums: Sums, lane_bits: Int32) -> Sums:
    """Add across the threads of a warp whose indices differ only in `lane_bits`."""
    for step in cutlass.range_constexpr(len(SHUFFLE_DISTANCES)):
        if (lane_bits & SHUFFLE_DISTANCES[step]) != 0:
            sums = _add_neighbour(sums, SHUFFLE_DISTANCES[step])
    return sums


def _add_neighbour(sums: Sums, distance: int) -> Sums:
    return tuple(total + cute.arch.shuffle_sync_bfly(total, distance) for total in sums)


def _warp_sums(spec: KernelSpec, sums: Sums) -> Sums:
    if spec.accumulator == "float64" and spec.arch in FLOAT64_TENSOR_CORES:
        return tuple(map(_tensor_core_sum, sums))
    for distance in SHUFFLE_DISTANCES:
        sums = _add_neighbour(sums, distance)
    return sums


def _tensor_core_sum(value: Float64) -> Float64:
    """Add a warp's values by two products with a matrix of ones: IEEE sums, sooner than ten shuffles."""
    four_lanes, next_four_lanes = _matrix_product(ONE, "{$r0}", value)
    return _matrix_product("{$r0}", ONE, four_lanes + next_four_lanes)[0]


def _matrix_product(left: str, right: str, value: Float64) -> tuple[Float64, Float64]:
    operands = ["{$w0}, {$w1}", left, right, f"{ZERO}, {ZERO}"]
    return cute.arch.inline_ptx(
        "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {" + "}, {".join(operands) + "};",
        write_only_types=[Float64, Float64],
        read_only_args=[value],
    )


@cute.jit
def _across_warps(spec: Constexpr[KernelSpec], sums: Sums, place: Place) -> Sums:
    """Shared memory: `width` sums for each warp."""
    cells = memory.shared_array(registers.DTYPES[spec.accumulator], spec.width * WARP_THREADS)
    warp = place.thread >> 5
    if (place.thread & (WARP_THREADS - 1)) == 0:
        _write(cells + warp, WARP_THREADS, sums)
    cute.arch.sync_threads()
    if place.lane < WARP_THREADS:
        sums = registers.start(spec)
        if place.lane < (place.lanes >> 5):
            sums = _read(cells + (warp + place.lane), WARP_THREADS, spec.width)
        cute.arch.sync_warp()
        sums = _warp_sums(spec, sums)
    return sums


@cute.jit
def _column_sum(spec: Constexpr[KernelSpec], sums: Sums, place: Place) -> Sums:
    """Shared memory: `width` sums for each thread."""
    cells = memory.shared_array(registers.DTYPES[spec.accumulator], spec.width * spec.max_threads)
    if place.lanes > 1:
        sums = shuffle_sum(sums, -place.groups)
        _write(cells + place.thread, spec.max_threads, sums)
        cute.arch.sync_threads()
        if place.lane == 0:
            step = cutlass.max(place.groups, WARP_THREADS)
            thread = place.thread + step
            while thread < spec.max_threads:
                sums = registers.merge(sums, _read(cells + thread, spec.max_threads, spec.width))
                thread += step
    return sums


def _write(cells: cute.Pointer, stride: int, sums: Sums) -> None:
    for index, total in enumerate(sums):
        cells[index * stride] = total


def _read(cells: cute.Pointer, stride: int, width: int) -> tuple[Any, ...]:
    return tuple(cells[index * stride] for index in range(width))

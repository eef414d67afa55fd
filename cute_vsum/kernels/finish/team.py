"""Adds register sums across the members of a team, in a fixed order. Member 0 gets the total."""

from typing import Any

import cutlass
from cutlass import Float64, Int32, cute

from cute_vsum.kernels.accumulate import registers
from cute_vsum.kernels.accumulate.registers import Sums
from cute_vsum.kernels.load.place import Place
from cute_vsum.kernels.primitives import functions, memory
from cute_vsum.plan.spec import LOG_WARP_THREADS, WARP_THREADS, KernelSpec

SHUFFLE_DISTANCES = (16, 8, 4, 2, 1)
FLOAT64_TENSOR_CORES = (80, 90, 100)
# As PTX literals: inline PTX refuses a float constant as an operand.
ZERO, ONE = "0d0000000000000000", "0d3FF0000000000000"


@cute.jit
def team_sum(spec: KernelSpec, sums: Sums, place: Place) -> Sums:
    """The whole block must call this. The members are neighbours, and whole warps or a power of two."""
    cute.arch.sync_warp()
    if cutlass.const_expr(spec.mapping == "columns"):
        sums = _within_warp(spec, sums, place.members)
    elif cutlass.const_expr(spec.mapping != "rows"):
        sums = _across_warps(spec, _warp_sum(spec, sums), place)
    elif place.members < WARP_THREADS:
        sums = _within_warp(spec, sums, place.members)
    else:
        sums = _warp_sum(spec, sums)
        if place.members > WARP_THREADS:
            sums = _across_warps(spec, sums, place)
    return sums


def write(cells: cute.Pointer, stride: int, sums: Sums) -> None:
    for index, word in enumerate(sums):
        cells[index * stride] = word


def read(spec: KernelSpec, cells: cute.Pointer, stride: int) -> Sums:
    return tuple(cells[index * stride] for index in range(len(registers.zero(spec))))


@cute.jit
def _within_warp(spec: KernelSpec, sums: Sums, members: Int32) -> Sums:
    distance = members >> 1
    while distance > 0:
        sums = _add_neighbour(spec, sums, distance)
        distance >>= 1
    return sums


def _add_neighbour(spec: KernelSpec, sums: Sums, distance: Any) -> Sums:
    return registers.merge(spec, sums, tuple(cute.arch.shuffle_sync_bfly(word, distance) for word in sums))


def _warp_sum(spec: KernelSpec, sums: Sums) -> Sums:
    rounding = registers.form(spec).tensor_core_rounding
    if rounding is not None and spec.arch in FLOAT64_TENSOR_CORES:
        return tuple(_tensor_core_sum(word, rounding) for word in sums)
    for distance in SHUFFLE_DISTANCES:
        sums = _add_neighbour(spec, sums, distance)
    return sums


def _tensor_core_sum(value: Float64, rounding: str) -> Float64:
    """Add a warp's values by two products with a matrix of ones: IEEE sums, sooner than ten shuffles."""
    fours = _matrix_product(ONE, "{$r0}", value, rounding)
    eight = functions.add_upward(*fours) if rounding else fours[0] + fours[1]
    return _matrix_product("{$r0}", ONE, eight, rounding)[0]


def _matrix_product(left: str, right: str, value: Float64, rounding: str) -> tuple[Float64, Float64]:
    operands = ["{$w0}, {$w1}", left, right, f"{ZERO}, {ZERO}"]
    return cute.arch.inline_ptx(
        f"mma.sync.aligned.m8n8k4.row.col{rounding}.f64.f64.f64.f64 {{" + "}, {".join(operands) + "};",
        write_only_types=[Float64, Float64],
        read_only_args=[value],
    )


@cute.jit
def _across_warps(spec: KernelSpec, sums: Sums, place: Place) -> Sums:
    """Shared memory: the sums of each warp."""
    cells = memory.shared_array(registers.word_type(spec), len(sums) * WARP_THREADS)
    warp = place.thread >> LOG_WARP_THREADS
    if (place.thread & (WARP_THREADS - 1)) == 0:
        write(cells + warp, WARP_THREADS, sums)
    cute.arch.sync_threads()
    if place.member < WARP_THREADS:
        sums = registers.zero(spec)
        if place.member < (place.members >> LOG_WARP_THREADS):
            sums = read(spec, cells + (warp + place.member), WARP_THREADS)
        cute.arch.sync_warp()
        sums = _warp_sum(spec, sums)
    return sums

"""The host half of a sum: works out the grid and what threads should not have to, and launches."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float64, Int32, Int64, cute

from cute_vsum.kernels import arguments
from cute_vsum.kernels.arguments import Arguments
from cute_vsum.kernels.finish.epilogue import Target
from cute_vsum.kernels.floor import floor_kernel
from cute_vsum.kernels.load import strided
from cute_vsum.kernels.start import start
from cute_vsum.kernels.tile import MAPPINGS, final_reduce_kernel, repair_kernel, tile_kernel
from cute_vsum.plan.grids import Grid
from cute_vsum.plan.spec import KernelSpec


class Job(NamedTuple):
    grid: Grid
    geometry: Any
    target: Target
    repairers: Int64


@cute.jit
def launch_step(spec: Constexpr[KernelSpec], *values: Any) -> None:
    job, stream = _describe(spec, arguments.read(spec, values))
    if cutlass.const_expr(spec.mapping in ("span", "list", "each")):
        _launch_tiles(spec, job, job.geometry, Int64(1), Int32(1), stream)
    else:
        first = Int64(0)
        while first < job.grid.tiles:
            tiles = cutlass.min(job.grid.tiles_per_launch, job.grid.tiles - first)
            views = strided.for_tiles(job.geometry, first, tiles)
            first += tiles
            _launch_tiles(spec, job, views, tiles, Int32(first == job.grid.tiles), stream)


def _describe(spec: KernelSpec, given: Arguments) -> tuple[Job, Any]:
    grid, geometry, count = MAPPINGS[spec.mapping].describe(spec, given.tile, given.addresses, given.sizes)
    target = given.target._replace(count=Float64(count))
    return Job(grid, geometry, target, getattr(given.tile, "repairers", Int64(0))), given.stream


def _launch_tiles(
    spec: KernelSpec, job: Job, geometry: Any, tiles: Int64, is_closing: Int32, stream: Any
) -> None:
    blocks, threads = tiles * job.grid.splits, job.grid.threads
    if spec.is_repair:
        kernel = repair_kernel(spec, geometry, job.target, Int32(blocks), is_closing)
        start(spec, kernel, cutlass.min(blocks, job.repairers), threads, stream, is_dependent=True)
    elif spec.program == "floor":
        start(spec, floor_kernel(spec, geometry, job.target.out), blocks, threads, stream)
    else:
        start(spec, tile_kernel(spec, geometry, job.target), blocks, threads, stream)
        if spec.finish == "two_pass":
            start(
                spec, final_reduce_kernel(spec, geometry, job.target), 1, threads, stream, is_dependent=True
            )

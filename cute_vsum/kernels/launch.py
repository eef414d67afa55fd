"""The host half of a sum: works out the grid and what threads should not have to, and launches."""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from cute_vsum.kernels.finish.epilogue import Target, target_of
from cute_vsum.kernels.floor import floor_kernel
from cute_vsum.kernels.load import strided
from cute_vsum.kernels.start import start
from cute_vsum.kernels.tile import MAPPINGS, final_reduce_kernel, repair_kernel, tile_kernel
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.grids import Grid
from cute_vsum.plan.spec import KernelSpec


@cute.jit
def launch_tiles(spec: KernelSpec, given: Arguments) -> None:
    grid, geometry, count = MAPPINGS[spec.mapping].describe(spec, given)
    if cutlass.const_expr(not MAPPINGS[spec.mapping].has_tiles):
        _launch(
            spec, given, grid._replace(tiles=Int64(1)), (geometry, target_of(spec, given, count)), Int32(1)
        )
    else:
        first = Int64(0)
        while first < grid.tiles:
            tiles = cutlass.min(grid.tiles_per_launch, grid.tiles - first)
            work = strided.for_tiles(geometry, first, tiles), target_of(spec, given, count)
            first += tiles
            _launch(spec, given, grid._replace(tiles=tiles), work, Int32(first == grid.tiles))


def _launch(spec: KernelSpec, given: Arguments, grid: Grid, work: tuple[Any, Target], is_last: Int32) -> None:
    blocks, threads, stream = grid.tiles * grid.splits, grid.threads, given.stream
    if spec.is_repair:
        started = cutlass.min(blocks, given.tile.repairers) if MAPPINGS[spec.mapping].has_tiles else blocks
        start(spec, repair_kernel, (*work, Int32(blocks), is_last), started, threads, stream, dependent=True)
    else:
        start(spec, floor_kernel if spec.program == "floor" else tile_kernel, work, blocks, threads, stream)
        if spec.finish == "two_pass":
            start(spec, final_reduce_kernel, work, 1, threads, stream, dependent=True)

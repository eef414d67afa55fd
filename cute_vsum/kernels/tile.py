"""The sum's two kernels. Each composes a way to load, an accumulator and a finish, as the spec says."""

from functools import partial
from typing import Any

import cuda.bindings.driver as cuda
import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from cute_vsum.kernels import exact, finish, finish_exact, load_dense, load_strided, memory, registers
from cute_vsum.kernels.place import locate
from cute_vsum.plan.budget import exact_table_rows
from cute_vsum.plan.spec import KernelSpec

DRIVER_DEFAULT = -1
LOADERS = {"span": load_dense.add_span, "table": load_dense.add_table}


@cute.kernel
def tile_kernel(
    spec: Constexpr[KernelSpec], source: Any, out: Int64, scratch: Int64, grid: Any, shape: Any
) -> None:
    if cutlass.const_expr(_has_dependent_launch(spec)):
        cute.arch.griddepcontrol_launch_dependents()
    place = locate(spec, grid, shape)
    load = LOADERS.get(spec.source, load_strided.add_strided)
    if cutlass.const_expr(spec.is_exact):
        table = _exact_table(spec)
        column = exact.start(spec, table + place.thread)
        exact.settle(spec, load(spec, partial(exact.add_packet, spec), column, source, shape, place))
        finish_exact.finish_tile(spec, table, out, scratch, place)
    else:
        sums = load(spec, partial(registers.add_packet, spec), registers.start(spec), source, shape, place)
        finish.finish_tile(spec, sums, out, scratch, place)


@cute.kernel
def final_reduce_kernel(
    spec: Constexpr[KernelSpec], out: Int64, scratch: Int64, grid: Any, shape: Any
) -> None:
    if cutlass.const_expr(_has_dependent_launch(spec)):
        cute.arch.griddepcontrol_wait()
    place = locate(spec, grid, shape)
    if cutlass.const_expr(spec.is_exact):
        finish_exact.finish_partials(spec, _exact_table(spec), out, scratch, place)
    else:
        finish.finish_partials(spec, out, scratch, place)


@cute.jit
def launch_sum(
    spec: Constexpr[KernelSpec],
    address: Int64,
    out: Int64,
    scratch: Int64,
    grid: Any,
    shape: Any,
    stream: cuda.CUstream,
) -> None:
    # A lone span is peeled here, so that no thread does it ahead of its first load.
    source = load_dense.peel(address, shape.size) if cutlass.const_expr(spec.source == "span") else address
    block = (Int32(grid.threads), 1, 1)
    bounds = (spec.max_threads, 1, 1)
    tile_kernel(spec, source, out, scratch, grid, shape).launch(
        grid=(Int32(grid.tiles * grid.splits), 1, 1),
        block=block,
        max_number_threads=bounds,
        min_blocks_per_mp=spec.min_blocks,
        preferred_smem_carveout=DRIVER_DEFAULT,  # or the DSL derives one from the compiling machine's GPU
        stream=stream,
    )
    if cutlass.const_expr(spec.finish == "two_pass"):
        final_reduce_kernel(spec, out, scratch, grid, shape).launch(
            grid=(Int32(grid.tiles), 1, 1),
            block=block,
            max_number_threads=bounds,
            use_pdl=_has_dependent_launch(spec),
            stream=stream,
        )


def _has_dependent_launch(spec: KernelSpec) -> bool:
    return spec.finish == "two_pass" and spec.arch >= 90


def _exact_table(spec: KernelSpec) -> cute.Pointer:
    return memory.shared_array(Int64, exact_table_rows(spec) * spec.max_threads)

"""A kernel that loads its input and sums nothing: the benchmark's floor."""

from typing import Any

import cuda.bindings.driver as cuda
from cutlass import Constexpr, Int32, Int64, Uint32, cute

from cute_vsum.kernels import load_dense, memory
from cute_vsum.kernels.memory import Packet
from cute_vsum.kernels.place import locate
from cute_vsum.plan.spec import KernelSpec

UNLIKELY = 0x7FA5A5A5


def _fold(state: Uint32, packet: Packet) -> Uint32:
    return state ^ packet[0] ^ packet[1] ^ packet[2] ^ packet[3]


@cute.kernel
def floor_kernel(spec: Constexpr[KernelSpec], span: Any, out: Int64, grid: Any, shape: Any) -> None:
    folded = load_dense.add_span(spec, _fold, Uint32(0), span, shape, locate(spec, grid, shape))
    if folded == UNLIKELY:  # a possible store keeps the compiler from dropping the loads
        memory.pointer(Uint32, out)[0] = folded


@cute.jit
def launch_floor(
    spec: Constexpr[KernelSpec],
    address: Int64,
    out: Int64,
    scratch: Int64,
    grid: Any,
    shape: Any,
    stream: cuda.CUstream,
) -> None:
    floor_kernel(spec, load_dense.peel(address, shape.size), out, grid, shape).launch(
        grid=(Int32(grid.splits), 1, 1),
        block=(Int32(grid.threads), 1, 1),
        max_number_threads=(spec.max_threads, 1, 1),
        stream=stream,
    )

"""A kernel that loads its input and sums nothing: the benchmark's floor."""

from cutlass import Constexpr, Int64, Uint32, cute

from cute_vsum.kernels.finish.epilogue import Target
from cute_vsum.kernels.load import dense
from cute_vsum.kernels.load.dense import Span
from cute_vsum.kernels.load.vectors import Vector
from cute_vsum.kernels.primitives import memory
from cute_vsum.plan.spec import KernelSpec

UNLIKELY = 0x7FA5A5A5


def _fold(spec: KernelSpec, state: Uint32, vectors: list[Vector]) -> Uint32:
    for word in (word for vector in vectors for word in vector.loads[0][0]):
        state ^= word
    return state


@cute.kernel
def floor_kernel(spec: Constexpr[KernelSpec], span: Span, target: Target) -> None:
    place, share = dense.locate_in_span(spec, span, cute.arch.block_idx()[0])
    folded = dense.add_share(spec, _fold, Uint32(0), share, place, Int64(0))
    if folded == UNLIKELY:  # a possible store keeps the compiler from dropping the loads
        memory.pointer(Uint32, target.out)[0] = folded

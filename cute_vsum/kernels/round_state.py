"""Rounds an ExactSum's state."""

import cuda.bindings.driver as cuda
from cutlass import Constexpr, Int64, cute

from cute_vsum.kernels.primitives import limbs, memory, rounding
from cute_vsum.plan.spec import KernelSpec
from cute_vsum.plan.superaccumulator import LIMBS, OVERFLOW, STATE_WORDS


@cute.kernel
def round_state_kernel(spec: Constexpr[KernelSpec], state: Int64, out: Int64) -> None:
    thread = cute.arch.thread_idx()[0]
    cells = memory.shared_array(Int64, STATE_WORDS)
    cells[thread] = memory.pointer(Int64, state)[thread]
    cute.arch.sync_threads()
    if thread == 0:
        _round(spec, cells, out)


def _round(spec: KernelSpec, cells: cute.Pointer, out: Int64) -> None:
    total = limbs.leading_bits(range(LIMBS), cells, 1)
    overflowed = cells[OVERFLOW] != 0
    total = total._replace(special=total.special + limbs.infinities(overflowed, overflowed))
    bits = rounding.result_bits(spec.problem.result, limbs.value_of(total, spec.problem.result), spec.arch)
    memory.pointer(bits.dtype, out)[0] = bits


@cute.jit
def launch_round_state(
    spec: Constexpr[KernelSpec], stream: cuda.CUstream, workspace: Int64, out: Int64, state: Int64
) -> None:
    round_state_kernel(spec, state, out).launch(grid=(1, 1, 1), block=(STATE_WORDS, 1, 1), stream=stream)

"""Rounds an ExactSum's state."""

from cutlass import Constexpr, Int64, cute

from cute_vsum.kernels.primitives import limbs, memory, rounding
from cute_vsum.kernels.start import start
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.spec import KernelSpec
from cute_vsum.plan.superaccumulator import LIMB_COUNT, OVERFLOW, STATE_WORDS


@cute.kernel
def round_state_kernel(spec: Constexpr[KernelSpec], state: Int64, out: Int64) -> None:
    thread = cute.arch.thread_idx()[0]
    cells = memory.shared_array(Int64, STATE_WORDS)
    cells[thread] = memory.pointer(Int64, state)[thread]
    cute.arch.sync_threads()
    if thread == 0:
        _round(spec, cells, out)


def _round(spec: KernelSpec, cells: cute.Pointer, out: Int64) -> None:
    total = limbs.leading_bits(range(LIMB_COUNT), cells, 1)
    overflowed = cells[OVERFLOW] != 0
    total = total._replace(special=total.special + limbs.infinities(overflowed, overflowed))
    bits = rounding.result_bits(spec.problem.result, limbs.value_of(total, spec.problem.result), spec.arch)
    memory.pointer(bits.dtype, out)[0] = bits


def launch_round_state(spec: KernelSpec, given: Arguments) -> None:
    start(spec, round_state_kernel, (given.data.operands[0], given.data.out), 1, STATE_WORDS, given.stream)

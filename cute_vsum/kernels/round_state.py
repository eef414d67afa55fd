"""Applies an epilogue to exact states, a block to each output."""

from cutlass import Constexpr, Int64, cute

from cute_vsum.ir import Leading
from cute_vsum.kernels.finish import epilogue
from cute_vsum.kernels.finish.epilogue import Target, target_of
from cute_vsum.kernels.primitives import limbs, memory
from cute_vsum.kernels.start import start
from cute_vsum.plan.arguments import Arguments
from cute_vsum.plan.spec import KernelSpec
from cute_vsum.plan.superaccumulator import LIMB_COUNT, OVERFLOW, STATE_WORDS


@cute.kernel
def round_state_kernel(spec: Constexpr[KernelSpec], states: Int64, target: Target) -> None:
    thread, output = cute.arch.thread_idx()[0], Int64(cute.arch.block_idx()[0])
    channels = _staged(spec, memory.pointer(Int64, states) + output * STATE_WORDS)
    cute.arch.sync_threads()
    if thread == 0:
        epilogue.store(spec, [epilogue.result_of(spec, list(map(_total, channels)), target)], target, output)


def _staged(spec: KernelSpec, first: cute.Pointer) -> list[cute.Pointer]:
    """Copy each channel's state to shared memory. A channel has the states of all outputs side by side."""
    thread, pitch = cute.arch.thread_idx()[0], Int64(cute.arch.grid_dim()[0]) * STATE_WORDS
    cells = memory.shared_array(Int64, spec.problem.channels * STATE_WORDS)
    channels = [cells + channel * STATE_WORDS for channel in range(spec.problem.channels)]
    for channel, own in enumerate(channels):
        own[thread] = (first + channel * pitch)[thread]
    return channels


def _total(cells: cute.Pointer) -> Leading:
    total, overflowed = limbs.leading_bits(range(LIMB_COUNT), cells, 1), cells[OVERFLOW] != 0
    return total._replace(special=total.special + limbs.infinities(overflowed, overflowed))


def launch_round_state(spec: KernelSpec, given: Arguments) -> None:
    work = given.data.operands[0], target_of(spec, given)
    start(spec, round_state_kernel, work, given.sizes.elements, STATE_WORDS, given.stream)

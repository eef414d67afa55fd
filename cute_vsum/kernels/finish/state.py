"""The epilogue that leaves each output unrounded, in an exact state."""

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from cute_vsum.kernels.primitives import limbs, memory
from cute_vsum.kernels.primitives.arithmetic import lowest_bit, where
from cute_vsum.plan.spec import WARP_THREADS, KernelSpec
from cute_vsum.plan.superaccumulator import LIMB_COUNT, NEGATIVE_INFINITY, POSITIVE_INFINITY


@cute.jit
def add_to_states(spec: KernelSpec, cells: cute.Pointer, column: Int32, state: Int64, leads: Boolean) -> None:
    """Each thread that leads a team gives its column and its state. Its whole warp must call this."""
    leaders = Uint32(cute.arch.vote_ballot_sync(leads))
    while leaders != 0:
        lane = lowest_bit(leaders)
        own = memory.pointer(Int64, cute.arch.shuffle_sync(state, lane))
        _add_to_state(spec, cells + cute.arch.shuffle_sync(column, lane), own)
        leaders &= leaders - 1


@cute.jit
def _add_to_state(spec: KernelSpec, total: cute.Pointer, state: cute.Pointer) -> None:
    """Every word is read before any is written."""
    indices = [cute.arch.lane_idx() + first for first in range(0, NEGATIVE_INFINITY + 1, WARP_THREADS)]
    words = [_new_word(spec, total, state, index) for index in indices]
    cute.arch.sync_warp()
    for turn in cutlass.range_constexpr(len(indices)):
        memory.store_if(indices[turn] <= NEGATIVE_INFINITY, state + indices[turn], words[turn])


@cute.jit
def _new_word(spec: KernelSpec, total: cute.Pointer, state: cute.Pointer, index: Int32) -> Int64:
    """Each limb's carry goes one step up, which keeps every limb but the top below 2**33."""
    word = Int64(0)
    if index < LIMB_COUNT:
        own = _summed_limb(spec, total, state, index)
        word = where(index == LIMB_COUNT - 1, own, limbs.split(own)[0])
        if index > 0:
            word += limbs.split(_summed_limb(spec, total, state, index - 1))[1]
    elif index <= NEGATIVE_INFINITY:
        flag = (index - POSITIVE_INFINITY) ^ int(spec.problem.negated_channels[0])
        word = state[index] | Int64(total[(len(spec.limbs) + flag) * spec.max_threads] != 0)
    return word


@cute.jit
def _summed_limb(spec: KernelSpec, total: cute.Pointer, state: cute.Pointer, limb: Int32) -> Int64:
    value, sign = state[limb], 1 - 2 * spec.problem.negated_channels[0]
    if (limb >= spec.limbs.start) & (limb < spec.limbs.stop):
        value += total[(limb - spec.limbs.start) * spec.max_threads] * sign
    return value

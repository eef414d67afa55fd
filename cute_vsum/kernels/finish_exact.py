"""How the settled columns of exact accumulators become one total. Limbs add in any order.

A group's total gathers in the column of its lane 0. Scratch, for each tile: a ticket, then the
limbs and flags of each group. It is zero before and after.
"""

import cutlass
from cutlass import Constexpr, Int32, Int64, cute, select_

from cute_vsum.kernels import memory, rounding
from cute_vsum.kernels.group_reduce import shuffle_sum
from cute_vsum.kernels.place import Place
from cute_vsum.kernels.store import store_totals
from cute_vsum.plan.dtypes import STATE
from cute_vsum.plan.fixed_point import LIMBS, NEGATIVE_INFINITY, POSITIVE_INFINITY
from cute_vsum.plan.spec import KernelSpec

COLUMNS_PER_THREAD = 16  # when a group adds up its columns


@cute.jit
def finish_tile(
    spec: Constexpr[KernelSpec], table: cute.Pointer, out: Int64, scratch: Int64, place: Place
) -> None:
    is_last = memory.shared_array(Int32, 1)
    cute.arch.sync_threads()
    if place.lanes > 1:
        _add_columns(spec, table, place)
        cute.arch.sync_threads()

    total = table + _column(spec, place, place.group, Int32(0))
    if cutlass.const_expr(spec.finish == "two_pass"):
        _deposit(spec, total, scratch, place)
    else:
        done = place.splits == 1
        if not done:
            _deposit(spec, total, scratch, place)
            cute.arch.sync_threads()
            if place.thread == 0:
                is_last[0] = Int32(memory.arrive_last(_ticket(spec, scratch, place), place.splits))
            cute.arch.sync_threads()
            done = is_last[0] != 0
            if done:
                _withdraw(spec, total, scratch, place)
        if done:
            _deliver(spec, table, out, place)


@cute.jit
def finish_partials(
    spec: Constexpr[KernelSpec], table: cute.Pointer, out: Int64, scratch: Int64, place: Place
) -> None:
    """The second of two passes."""
    total = table + _column(spec, place, place.group, Int32(0))
    _withdraw(spec, total, scratch, place)
    _deliver(spec, table, out, place)


def _column(spec: KernelSpec, place: Place, group: Int32, lane: Int32) -> Int32:
    return lane * place.groups + group if spec.columns else group * place.lanes + lane


@cute.jit
def _add_columns(spec: Constexpr[KernelSpec], table: cute.Pointer, place: Place) -> None:
    """Teams of neighbouring threads each add one row of a group's columns."""
    columns = cutlass.min(place.lanes, COLUMNS_PER_THREAD)
    team_size = place.lanes // columns
    group, member = place.thread // place.lanes, place.thread & (place.lanes - 1)
    team = member // team_size
    for first_row in cutlass.range(0, spec.partial_words, columns, unroll=1):
        present = first_row + team < spec.partial_words
        row = table + (first_row + team) * spec.max_threads
        total = Int64(0)
        if present:
            # Each member starts at its own column, which keeps the teams on different banks.
            for step in cutlass.range(columns, unroll=4):
                total += row[_column(spec, place, group, (member + step * team_size) & (place.lanes - 1))]
        cute.arch.sync_warp()
        total = shuffle_sum((total,), team_size - 1)[0]
        if present & ((member & (team_size - 1)) == 0):
            row[_column(spec, place, group, Int32(0))] = total


def _ticket(spec: KernelSpec, scratch: Int64, place: Place) -> cute.Pointer:
    return memory.pointer(Int64, scratch) + place.tile * (place.groups * spec.partial_words + 1)


def _shared_total(spec: KernelSpec, scratch: Int64, place: Place) -> cute.Pointer:
    return _ticket(spec, scratch, place) + (1 + place.group * spec.partial_words)


@cute.jit
def _deposit(spec: Constexpr[KernelSpec], total: cute.Pointer, scratch: Int64, place: Place) -> None:
    for row in cutlass.range(place.lane, spec.partial_words, place.lanes, unroll=1):
        limb = total[row * spec.max_threads]
        if limb != 0:
            memory.add_atomically(_shared_total(spec, scratch, place) + row, limb)


@cute.jit
def _withdraw(spec: Constexpr[KernelSpec], total: cute.Pointer, scratch: Int64, place: Place) -> None:
    for row in cutlass.range(place.lane, spec.partial_words, place.lanes, unroll=1):
        total[row * spec.max_threads] = memory.take(_shared_total(spec, scratch, place) + row)
    cute.arch.sync_threads()


@cute.jit
def _deliver(spec: Constexpr[KernelSpec], table: cute.Pointer, out: Int64, place: Place) -> None:
    if cutlass.const_expr(spec.result == STATE):
        # There is one output, in the first column, and threads of every group help with it.
        _add_to_state(spec, table, memory.pointer(Int64, out), place.thread)
    elif place.lane == 0:
        total = table + place.thread
        store_totals(
            spec, (rounding.round_limbs(spec.result, spec.limbs, total, spec.max_threads),), out, place
        )


@cute.jit
def _add_to_state(
    spec: Constexpr[KernelSpec], total: cute.Pointer, state: cute.Pointer, thread: Int32
) -> None:
    """Each thread passes one limb's carry one step up, which keeps every limb but the top below 2**33."""
    word = Int64(0)
    if thread < LIMBS:
        own = _summed_limb(spec, total, state, thread)
        word = Int64(select_(thread == LIMBS - 1, own, rounding.split_limb(own)[0]))
        if thread > 0:
            word += rounding.split_limb(_summed_limb(spec, total, state, thread - 1))[1]
    elif thread <= NEGATIVE_INFINITY:
        flag = (thread - POSITIVE_INFINITY) ^ int(spec.negate[0])
        word = state[thread] | Int64(total[(len(spec.limbs) + flag) * spec.max_threads] != 0)
    cute.arch.sync_threads()
    if thread <= NEGATIVE_INFINITY:
        state[thread] = word


@cute.jit
def _summed_limb(spec: Constexpr[KernelSpec], total: cute.Pointer, state: cute.Pointer, limb: Int32) -> Int64:
    value = state[limb]
    if (limb >= spec.limbs.start) & (limb < spec.limbs.stop):
        value += total[(limb - spec.limbs.start) * spec.max_threads] * (1 - 2 * spec.negate[0])
    return value

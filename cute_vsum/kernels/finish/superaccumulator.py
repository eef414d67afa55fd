"""How the settled columns of fixed-point accumulators become results. Limbs add in any order.

A team's total gathers in the column of its member 0. Splits add theirs into one place in the workspace,
which is zero before and after.
"""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from cute_vsum.ir import Leading
from cute_vsum.kernels.accumulate import superaccumulator
from cute_vsum.kernels.accumulate.superaccumulator import Column
from cute_vsum.kernels.finish import epilogue, partials, state
from cute_vsum.kernels.finish.epilogue import Result, Target
from cute_vsum.kernels.load import dense
from cute_vsum.kernels.load.place import Place
from cute_vsum.kernels.primitives import control, limbs, memory
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.plan.spec import COUNTED_SPLITS, NEXT_CLAIM_WORD, KernelSpec

LOG_COLUMNS_PER_THREAD = 4  # when a team adds up its columns
COUNT_BITS = COUNTED_SPLITS.bit_length()


def finish_tile(spec: KernelSpec, column: Column, target: Target, place: Place, geometry: Any) -> None:
    if spec.finish == "alone":
        deliver(spec, column.cells, target, place)
    else:
        _finish_together(spec, column, target, place)


@cute.jit
def _finish_together(spec: KernelSpec, column: Column, target: Target, place: Place) -> None:
    total = team_total(spec, column, place)
    if cutlass.const_expr(spec.finish == "two_pass"):
        deposit(spec, total, target.workspace, place)
    else:
        is_last = Boolean(True)
        if place.splits > 1:
            is_last = _meet(spec, total, target.workspace, place)
        if is_last:
            deliver(spec, total, target, place)


@cute.jit
def team_total(spec: KernelSpec, column: Column, place: Place) -> cute.Pointer:
    """Every thread of the block must call this."""
    cells = column.cells + -place.thread
    cute.arch.sync_threads()
    if place.members > 1:
        _add_columns(spec, cells, place)
        cute.arch.sync_threads()
    return cells + _column(spec, place, place.team, Int32(0))


def finish_partials(spec: KernelSpec, target: Target, place: Place) -> None:
    """The second of two passes."""
    total = superaccumulator.allocate(spec)
    withdraw(spec, total, target.workspace, place)
    _reset_claims(spec, target.workspace, place.thread == 0)
    deliver(spec, total, target, place)


def _column(spec: KernelSpec, place: Place, team: Int32, member: Int32) -> Int32:
    return member * place.teams + team if spec.mapping == "columns" else team * place.members + member


@cute.jit
def _add_columns(spec: KernelSpec, cells: cute.Pointer, place: Place) -> None:
    """Crews of neighbouring threads each add one row of a team's columns. The members are a power of two."""
    columns = cutlass.min(place.members, 2**LOG_COLUMNS_PER_THREAD)
    crew_size = cutlass.max(place.members >> LOG_COLUMNS_PER_THREAD, 1)
    team, member = place.thread >> cute.arch.popc(place.members - 1), place.thread & (place.members - 1)
    crew = member >> cute.arch.popc(crew_size - 1)
    for first_row in cutlass.range(0, spec.partial_words, columns, unroll=1):
        present = (team < place.teams) & (first_row + crew < spec.partial_words)
        row = cells + (first_row + crew) * spec.max_threads
        total = Int64(0)
        if present:
            # Each thread starts at its own column, which keeps the crews on different banks.
            for step in cutlass.range(columns, unroll=4):
                total += row[_column(spec, place, team, (member + step * crew_size) & (place.members - 1))]
        cute.arch.sync_warp()
        distance = crew_size >> 1
        while distance > 0:
            total += cute.arch.shuffle_sync_bfly(total, distance)
            distance >>= 1
        if present & ((member & (crew_size - 1)) == 0):
            row[_column(spec, place, team, Int32(0))] = total


def _own_rows(spec: KernelSpec, place: Place) -> Int32:
    """Return the first of the rows that this member carries to and from the workspace."""
    return where(place.active, place.member, spec.partial_words)


def _meet(spec: KernelSpec, total: cute.Pointer, workspace: Int64, place: Place) -> Boolean:
    """Tell whether this block now has the total of all splits."""
    is_last = (_meet_by_ticket if spec.finish == "atomic" else _meet_by_count)(spec, total, workspace, place)
    _reset_claims(spec, workspace, is_last & (place.thread == 0))
    return is_last


@cute.jit
def _reset_claims(spec: KernelSpec, workspace: Int64, wanted: Boolean) -> None:
    if Boolean(dense.may_claim(spec)) & wanted:
        memory.pointer(Int64, workspace)[NEXT_CLAIM_WORD] = Int64(0)


@cute.jit
def _meet_by_count(spec: KernelSpec, total: cute.Pointer, workspace: Int64, place: Place) -> Boolean:
    """Each word counts the splits that have added to it, so the last split needs no fence and no ticket."""
    words = partials.shared_total(spec, workspace, place)
    is_last = place.split == place.splits - 1
    for row in cutlass.range(_own_rows(spec, place), spec.partial_words, place.members, unroll=1):
        if is_last:
            word = Int64(0)
            while Int32(word) & (2**COUNT_BITS - 1) != place.split:
                word = memory.load_coherent(words + row, Boolean(True), word)
            words[row] = Int64(0)
            total[row * spec.max_threads] = total[row * spec.max_threads] + (word >> COUNT_BITS)
        else:
            memory.add_atomically(words + row, (_after_one_carry(spec, total, row) << COUNT_BITS) + 1)
    cute.arch.sync_threads()
    return is_last


@cute.jit
def _after_one_carry(spec: KernelSpec, total: cute.Pointer, row: Int32) -> Int64:
    """Return a word of the total in 32 bits and a little."""
    word = limbs.split(total[row * spec.max_threads])[0]
    limb = Int32(Uint32(row) % Uint32(spec.channel_words))
    if (limb > 0) & (limb < len(spec.limbs)):
        word += limbs.split(total[(row - 1) * spec.max_threads])[1]
    return word


@cute.jit
def _meet_by_ticket(spec: KernelSpec, total: cute.Pointer, workspace: Int64, place: Place) -> Boolean:
    deposit(spec, total, workspace, place)
    cute.arch.sync_threads()
    is_last = Boolean(False)
    if place.thread == 0:
        is_last = memory.arrive_last(partials.ticket_of(spec, workspace, place), place.splits)
    is_last = control.block_any(is_last)
    if is_last:
        withdraw(spec, total, workspace, place)
    return is_last


@cute.jit
def deposit(spec: KernelSpec, total: cute.Pointer, workspace: Int64, place: Place) -> None:
    for row in cutlass.range(_own_rows(spec, place), spec.partial_words, place.members, unroll=1):
        word = total[row * spec.max_threads]
        if word != 0:
            memory.add_atomically(partials.shared_total(spec, workspace, place) + row, word)


@cute.jit
def withdraw(spec: KernelSpec, total: cute.Pointer, workspace: Int64, place: Place) -> None:
    for row in cutlass.range(_own_rows(spec, place), spec.partial_words, place.members, unroll=1):
        total[row * spec.max_threads] = memory.take(partials.shared_total(spec, workspace, place) + row)
    cute.arch.sync_threads()


@cute.jit
def deliver(spec: KernelSpec, total: cute.Pointer, target: Target, place: Place) -> None:
    if cutlass.const_expr(not spec.problem.epilogue.rounds):
        column, leads = _column(spec, place, place.team, Int32(0)), place.active & (place.member == 0)
        state.add_to_states(spec, total + -column, column, target.out + 8 * place.output, leads)
    elif place.active & (place.member == 0):
        epilogue.store(spec, results(spec, total, target), target, place.output)


def results(spec: KernelSpec, total: cute.Pointer, target: Target) -> list[Result]:
    return [epilogue.result_of(spec, leading_bits(spec, total), target)]


def leading_bits(spec: KernelSpec, total: cute.Pointer) -> list[Leading]:
    channels = (superaccumulator.settled(spec, total, channel) for channel in range(spec.problem.channels))
    return [limbs.leading_bits(spec.limbs, cells, spec.max_threads) for cells in channels]

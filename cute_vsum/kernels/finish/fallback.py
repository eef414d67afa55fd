"""An exact sum in one launch: by bounds, and again in fixed point in just the blocks that need it.

A block cannot know whether the last split will be left undecided. So it passes on only a sum that has
lost no bit. Otherwise it starts over, adds its limbs to the tile's shared total, and passes on NaN, which
makes the last split start over too and take all of that in.
"""

from collections.abc import Callable
from functools import reduce
from operator import add, and_
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_vsum.kernels.accumulate import registers, superaccumulator
from cute_vsum.kernels.accumulate.registers import State, Sums
from cute_vsum.kernels.accumulate.superaccumulator import Column
from cute_vsum.kernels.finish import columns, partials, team
from cute_vsum.kernels.finish import registers as finish_registers
from cute_vsum.kernels.finish import superaccumulator as finish_superaccumulator
from cute_vsum.kernels.finish.epilogue import Target
from cute_vsum.kernels.load.place import Place
from cute_vsum.kernels.load.strided import Views, Walk
from cute_vsum.kernels.primitives import control, memory
from cute_vsum.kernels.primitives.arithmetic import lowest_bit, where
from cute_vsum.plan.spec import WARP_THREADS, KernelSpec

# Adds a thread's terms into the accumulator that a spec names.
Accumulate = Callable[[KernelSpec, Target, Place, Walk], Any]


class Work(NamedTuple):
    """A thread's."""

    views: Views
    target: Target
    place: Place
    walk: Walk


def sum_tile(spec: KernelSpec, accumulate: Accumulate, work: Work) -> None:
    (_sum_alone if spec.finish == "alone" else _sum_together)(spec, accumulate, work)


@cute.jit
def _sum_alone(spec: KernelSpec, accumulate: Accumulate, work: Work) -> None:
    """A warp starts over by itself, with one undecided output of each thread at a time."""
    views, target, place, walk = work
    state = accumulate(spec, target, place, walk)
    in_doubt = finish_registers.finish_alone(spec, state, target, place, views)
    control.exit_if(cutlass.not_(cute.arch.vote_any_sync(in_doubt != 0)))
    while cute.arch.vote_any_sync(in_doubt != 0):
        own = work._replace(place=place._replace(active=in_doubt != 0))
        _sum_item(spec, accumulate, own, Int64(lowest_bit(in_doubt)))
        in_doubt &= in_doubt - 1


def _sum_item(spec: KernelSpec, accumulate: Accumulate, work: Work, item: Int64) -> None:
    (views, target, place, walk), exact = work, spec.with_fallback()
    if spec.width > 1:
        *offsets, output = (item * stride for stride in views.item_strides)
        exact = exact._replace(items=1, readers=("vector",) * len(offsets))
        walk = walk._replace(addresses=tuple(map(add, walk.addresses, offsets)))
        place = place._replace(output=place.output + output)
    finish_superaccumulator.deliver(exact, accumulate(exact, target, place, walk).cells, target, place)


@cute.jit
def _sum_together(spec: KernelSpec, accumulate: Accumulate, work: Work) -> None:
    (views, target, place, walk), exact = work, spec.with_fallback()
    sums, seat = _own_sums(spec, accumulate(spec, target, place, walk), place, views)
    is_last = place.split == place.splits - 1
    if is_last:
        sums = partials.collect(spec, sums, target.workspace, seat, Int32(0), place.split)
    sums = team.team_sum(spec, sums, seat)
    in_doubt = Boolean(False)
    if seat.active & (seat.member == 0):
        if is_last:
            in_doubt = finish_registers.deliver(spec, sums, target, seat)
        else:
            in_doubt = cutlass.not_(_is_lossless(spec, sums))
    is_done = cutlass.not_(control.block_any(in_doubt))
    if is_done:
        _close(spec, sums, target.workspace, seat)
    control.exit_if(is_done)

    if cutlass.const_expr(spec.mapping == "rows"):  # a warp that has whole outputs may have none to redo
        is_idle = (place.members <= WARP_THREADS) & (place.splits == 1)
        is_idle &= cutlass.not_(cute.arch.vote_any_sync(in_doubt))
        walk = walk._replace(
            views=views._replace(vectors=where(is_idle, views.vectors.dtype(0), views.vectors))
        )
        place = place._replace(active=place.active & cutlass.not_(is_idle))
    column = accumulate(exact, target, place, walk)
    # The shared totals lie behind all the partials.
    behind = target.workspace + views.tiles.value * Int64(8 * spec.partial_words * place.splits * place.teams)
    if is_last & (place.splits > 1):
        cute.arch.fence_acq_rel_gpu()
        _take_partials(spec, column, target.workspace, place)
        _take_shared_total(exact, column, behind, place)
    total = finish_superaccumulator.team_total(exact, column, place)
    if is_last:
        finish_superaccumulator.deliver(exact, total, target, place)
    else:
        finish_superaccumulator.deposit(exact, total, behind, place)
        cute.arch.sync_threads()
        cute.arch.fence_acq_rel_gpu()
    _close(spec, tuple([word.dtype(float("nan")) for word in sums]), target.workspace, seat)


@cute.jit
def _close(spec: KernelSpec, sums: Sums, workspace: Int64, seat: Place) -> None:
    if seat.split == seat.splits - 1:
        partials.clear_collected(spec, workspace, seat)
    elif seat.active & (seat.member == 0):
        partials.publish(spec, sums, workspace, seat)


def _own_sums(spec: KernelSpec, state: State, place: Place, views: Views) -> tuple[Sums, Place]:
    if spec.mapping == "columns":  # a thread has one output, so one turn picks up all
        return columns.pick_up(spec, columns.put_down(spec, state, place), place, views, Int32(0))
    return state[0], place


def _is_lossless(spec: KernelSpec, sums: Sums) -> Boolean:
    return reduce(and_, (high - low == 0 for low, high in registers.bounds(spec, sums)))  # and finite


@cute.jit
def _take_partials(spec: KernelSpec, column: Column, workspace: Int64, place: Place) -> None:
    if cutlass.const_expr(spec.with_fallback().accumulator.joins_lossless):  # no other sum is split
        exact = spec.with_fallback()
        if place.active:
            for split in cutlass.range(place.member, place.split, place.members, unroll=1):
                sums = partials.read(spec, workspace, place, split)
                if _is_lossless(spec, sums):
                    _add_lossless(exact, column, registers.bounds(spec, sums))


def _add_lossless(exact: KernelSpec, column: Column, bounds: list[tuple[Any, ...]]) -> None:
    for channel, (_, value) in enumerate(bounds):
        superaccumulator.add_settled(exact, column, channel, value)


@cute.jit
def _take_shared_total(exact: KernelSpec, column: Column, workspace: Int64, place: Place) -> None:
    words = partials.shared_total(exact, workspace, place)
    if place.active:
        for row in cutlass.range(place.member, exact.partial_words, place.members, unroll=1):
            cell = column.cells + row * exact.max_threads
            cell[0] = cell[0] + memory.take(words + row)

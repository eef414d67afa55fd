"""How the register sums of a tile's blocks become its results.

In a single pass the last split collects the others' partials. In a long grid so does one split in every
`RELAY_SPLITS`, and passes its sum on, which leaves the last one little to read.
"""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, Uint32, cute

from cute_vsum.kernels.accumulate import registers
from cute_vsum.kernels.accumulate.registers import State, Sums
from cute_vsum.kernels.finish import bounds, columns, enclosed, epilogue, partials, team
from cute_vsum.kernels.finish.epilogue import Result, Target
from cute_vsum.kernels.load.place import Place
from cute_vsum.kernels.load.strided import Views
from cute_vsum.kernels.primitives.arithmetic import bits_of
from cute_vsum.plan.spec import RELAY_SPLITS, KernelSpec


def finish_tile(spec: KernelSpec, state: State, target: Target, place: Place, geometry: Any) -> None:
    if spec.finish == "alone":
        finish_alone(spec, state, target, place, geometry)
    elif spec.mapping == "columns":
        _finish_columns(spec, state, target, place, geometry)
    else:
        _finish_output(spec, state[0], target, place)


@cute.jit
def finish_partials(spec: KernelSpec, target: Target, place: Place) -> None:
    """The second of two passes."""
    sums = partials.collect(spec, registers.zero(spec), target.workspace, place, Int32(0), place.splits)
    sums = team.team_sum(spec, sums, place)
    if place.active & (place.member == 0):
        deliver(spec, sums, target, place)


def deliver(spec: KernelSpec, sums: Sums, target: Target, place: Place) -> Boolean:
    """Store one output's result, and tell whether bounds left it undecided."""
    return epilogue.store(spec, results(spec, (sums,), target), target, place.output)


def results(spec: KernelSpec, state: State, target: Target) -> list[Result]:
    if spec.accumulator.avoids_float64:
        return [enclosed.result_of(spec, registers.enclosures_of(spec, sums), target) for sums in state]
    return bounds.results_of(spec, [registers.bounds(spec, sums) for sums in state], target)


@cute.jit
def finish_alone(spec: KernelSpec, state: State, target: Target, place: Place, views: Views) -> Uint32:
    """Store a thread's own results. Return a bit for each that bounds left undecided."""
    undecided = Uint32(0)
    if place.active:
        found = results(spec, state, target)
        epilogue.store(spec, found, target, place.output, views.item_strides[-1])
        undecided = bits_of([result.undecided for result in found])
    return undecided


@cute.jit
def _finish_columns(spec: KernelSpec, state: State, target: Target, place: Place, views: Views) -> None:
    cells = columns.put_down(spec, state, place)
    first = Int32(0)
    while first < place.teams * spec.width:
        sums, seat = columns.pick_up(spec, cells, place, views, first)
        _finish_output(spec, sums, target, seat)
        first += cute.arch.block_dim()[0] >> views.log_adders


@cute.jit
def _finish_output(spec: KernelSpec, sums: Sums, target: Target, place: Place) -> None:
    later_splits = place.splits - 1 - place.split
    single_pass = Boolean(spec.finish == "single_pass")
    if single_pass & ((later_splits & (RELAY_SPLITS - 1)) == 0):
        first = cutlass.max(place.split - RELAY_SPLITS, 0)
        sums = partials.collect(spec, sums, target.workspace, place, first, place.split)
    sums = team.team_sum(spec, sums, place)
    if place.active & (place.member == 0):
        if cutlass.const_expr(spec.finish == "atomic"):
            if place.splits == 1:
                deliver(spec, sums, target, place)
            elif partials.add_to_shared_total(spec, sums, target.workspace, place):
                deliver(spec, partials.take_shared_total(spec, target.workspace, place), target, place)
        elif single_pass & (later_splits == 0):
            deliver(spec, sums, target, place)
        else:
            partials.publish(spec, sums, target.workspace, place)

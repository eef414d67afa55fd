"""All that a kernel does with an accumulator, whether its sums are in registers or in cells."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cute_vsum.kernels.accumulate import nodes, registers, superaccumulator
from cute_vsum.kernels.finish import registers as finish_registers
from cute_vsum.kernels.finish import superaccumulator as finish_superaccumulator
from cute_vsum.kernels.finish.epilogue import Result
from cute_vsum.kernels.load.vectors import Add
from cute_vsum.plan.spec import KernelSpec


class Accumulation(NamedTuple):
    """Each takes the spec first. A *state* is one thread's running sums."""

    start: Callable[..., Any]
    add: Add
    settle: Callable[..., Any]  # after the last term; the rest take a settled state
    add_values: Callable[..., Any]  # a float for each output and channel
    results: Callable[..., list[Result]]  # of a state that holds all its outputs' terms
    finish_tile: Callable[..., None]
    finish_partials: Callable[..., None]
    add_neighbour: Callable[..., Any]  # in the warp
    add_nodes: Callable[..., Any]
    store_node: Callable[..., None]


IN_REGISTERS = Accumulation(
    start=registers.start,
    add=registers.add,
    settle=registers.settle,
    add_values=registers.add_values,
    results=finish_registers.results,
    finish_tile=finish_registers.finish_tile,
    finish_partials=finish_registers.finish_partials,
    add_neighbour=nodes.add_neighbours_registers,
    add_nodes=nodes.add_to_registers,
    store_node=nodes.store_registers,
)
IN_CELLS = Accumulation(
    start=superaccumulator.start,
    add=superaccumulator.add,
    settle=superaccumulator.settle,
    add_values=superaccumulator.add_values,
    results=lambda spec, column, target: finish_superaccumulator.results(spec, column.cells, target),
    finish_tile=finish_superaccumulator.finish_tile,
    finish_partials=finish_superaccumulator.finish_partials,
    add_neighbour=nodes.add_neighbours_cells,
    add_nodes=nodes.add_to_cells,
    store_node=nodes.store_cells,
)


def accumulation(spec: KernelSpec) -> Accumulation:
    return IN_CELLS if spec.has_cells else IN_REGISTERS

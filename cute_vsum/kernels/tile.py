"""The sum's kernels. Each composes a mapping and an accumulator, as the spec says."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from cute_vsum.kernels.accumulation import accumulation
from cute_vsum.kernels.finish import epilogue, fallback, repair
from cute_vsum.kernels.finish.epilogue import Target
from cute_vsum.kernels.load import dense, strided
from cute_vsum.kernels.load.place import Place
from cute_vsum.kernels.load.vectors import Vector
from cute_vsum.kernels.primitives import control
from cute_vsum.kernels.primitives.arithmetic import bits_of, lowest_bit
from cute_vsum.kernels.primitives.memory import Words
from cute_vsum.plan.spec import KernelSpec

PEEKS = 16  # results that a repair's thread loads at once; a power of two


class Mapping(NamedTuple):
    describe: Callable[..., Any]  # on the host: the grid, the geometry, and the terms for each output
    locate: Callable[..., tuple[Place, Any]]  # a thread's place, and the terms that are its own
    feed: Callable[..., Any]  # hands those to an accumulator
    has_tiles: bool = False  # of outputs, perhaps more than one launch takes


LIST = Mapping(dense.describe_list, dense.locate_in_list, dense.add_share)
STRIDED = Mapping(strided.describe, strided.locate, strided.add_walk, has_tiles=True)
MAPPINGS = {
    "span": Mapping(dense.describe_span, dense.locate_in_span, dense.add_share),
    "list": LIST,
    "each": LIST,
    "rows": STRIDED,
    "columns": STRIDED,
}


@cute.kernel
def tile_kernel(spec: Constexpr[KernelSpec], geometry: Any, target: Target) -> None:
    if cutlass.const_expr(spec.has_dependent):
        control.let_next_launch_start(spec.arch)
    place, terms = _locate(spec, geometry, cute.arch.block_idx()[0])
    if cutlass.const_expr(spec.fallback is None):
        _sum_tile(spec, geometry, target, place, terms)
    else:
        fallback.sum_tile(spec, _accumulate, fallback.Work(geometry, target, place, terms))


@cute.kernel
def final_reduce_kernel(spec: Constexpr[KernelSpec], geometry: Any, target: Target) -> None:
    control.wait_for_earlier_launch(spec.arch)
    accumulation(spec).finish_partials(spec, target, _locate(spec, geometry, Int32(0))[0])


@cute.kernel
def repair_kernel(
    spec: Constexpr[KernelSpec], geometry: Any, target: Target, blocks: Int32, closing: Int32
) -> None:
    """Sum again, in fixed point, the tiles in which an earlier launch marked an output as undecided."""
    control.wait_for_earlier_launch(spec.arch)
    if repair.is_asked(target.workspace):
        (_repair_alone if spec.finish == "alone" else _repair_tiles)(spec, geometry, target, Int64(blocks))
        repair.close(target.workspace, closing != 0)


@cute.jit
def _repair_tiles(spec: KernelSpec, geometry: Any, target: Target, blocks: Int64) -> None:
    block, step = Int64(cute.arch.block_idx()[0]), Int64(cute.arch.grid_dim()[0])
    result = _peek(spec, geometry, target, block, blocks)
    while block < blocks:
        is_marked = control.block_any(epilogue.is_marked(spec, result))
        result = _peek(spec, geometry, target, block + step, blocks)  # it arrives during this tile's sum
        if is_marked:
            _sum_tile(spec, geometry, target, *_locate(spec, geometry, Int32(block)))
        block += step


@cute.jit
def _repair_alone(spec: KernelSpec, geometry: Any, target: Target, blocks: Int64) -> None:
    """A thread looks at its output in many tiles. A warp then sums the marked ones side by side."""
    first, step = Int64(cute.arch.block_idx()[0]), Int64(cute.arch.grid_dim()[0])
    while first < blocks:
        results = [_peek(spec, geometry, target, first + turn * step, blocks) for turn in range(PEEKS)]
        marks = bits_of([epilogue.is_marked(spec, result) for result in results])
        while cute.arch.vote_any_sync(marks != 0):
            place, terms = _locate(
                spec, geometry, Int32(first + Int64(lowest_bit(marks) & (PEEKS - 1)) * step)
            )
            _sum_tile(spec, geometry, target, place._replace(active=marks != 0), terms)
            marks &= marks - 1
        first += PEEKS * step


def _locate(spec: KernelSpec, geometry: Any, block: Int32) -> tuple[Place, Any]:
    return MAPPINGS[spec.mapping].locate(spec, geometry, block)


def _peek(spec: KernelSpec, geometry: Any, target: Target, block: Int64, blocks: Int64) -> Words:
    place, _ = _locate(spec, geometry, Int32(block))
    present = place.active & (place.member == 0) & (block < blocks)
    return epilogue.peek(spec, target, place.output, present)


def _accumulate(spec: KernelSpec, target: Target, place: Place, terms: Any) -> Any:
    steps = accumulation(spec)

    def add_terms(spec: KernelSpec, state: Any, vectors: list[Vector]) -> Any:
        return steps.add(spec, state, [vector._replace(numbers=target.term_numbers) for vector in vectors])

    feed = MAPPINGS[spec.mapping].feed
    return steps.settle(spec, feed(spec, add_terms, steps.start(spec), terms, place, target.workspace))


def _sum_tile(spec: KernelSpec, geometry: Any, target: Target, place: Place, terms: Any) -> None:
    accumulation(spec).finish_tile(spec, _accumulate(spec, target, place, terms), target, place, geometry)

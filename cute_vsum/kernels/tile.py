"""The sum's kernels. Each composes a mapping and an accumulator, as the spec says."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from cute_vsum.kernels.accumulation import accumulation
from cute_vsum.kernels.finish import epilogue, fallback, repair
from cute_vsum.kernels.finish.epilogue import Target
from cute_vsum.kernels.load import dense, strided
from cute_vsum.kernels.load.place import Place
from cute_vsum.kernels.load.vectors import Vector
from cute_vsum.kernels.primitives import control
from cute_vsum.kernels.primitives.memory import Words
from cute_vsum.plan.spec import KernelSpec


class Mapping(NamedTuple):
    describe: Callable[..., Any]  # on the host: the grid, the geometry, and the terms for each output
    locate: Callable[..., tuple[Place, Any]]  # a thread's place, and the terms that are its own
    feed: Callable[..., Any]  # hands those to an accumulator


LIST = Mapping(dense.describe_list, dense.locate_in_list, dense.add_share)
STRIDED = Mapping(strided.describe, strided.locate, strided.add_walk)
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
        block, step = Int64(cute.arch.block_idx()[0]), Int64(cute.arch.grid_dim()[0])
        result = _peek(spec, geometry, target, block, blocks)
        while block < Int64(blocks):
            is_marked = _any_that_meet(spec, epilogue.is_marked(spec, result))
            result = _peek(spec, geometry, target, block + step, blocks)  # it arrives during this tile's sum
            if is_marked:
                _sum_tile(spec, geometry, target, *_locate(spec, geometry, Int32(block)))
            block += step
        repair.close(target.workspace, closing != 0)


def _locate(spec: KernelSpec, geometry: Any, block: Int32) -> tuple[Place, Any]:
    return MAPPINGS[spec.mapping].locate(spec, geometry, block)


def _any_that_meet(spec: KernelSpec, flag: Boolean) -> Boolean:
    return cute.arch.vote_any_sync(flag) if spec.finish == "alone" else control.block_any(flag)


def _peek(spec: KernelSpec, geometry: Any, target: Target, block: Int64, blocks: Int32) -> Words:
    place, _ = _locate(spec, geometry, Int32(block))
    present = place.active & (place.member == 0) & (block < Int64(blocks))
    return epilogue.peek(spec, target, place.output, present)


def _accumulate(spec: KernelSpec, target: Target, place: Place, terms: Any) -> Any:
    start, add, settle, *_ = accumulation(spec)

    def add_terms(spec: KernelSpec, state: Any, vectors: list[Vector]) -> Any:
        return add(spec, state, [vector._replace(numbers=target.term_numbers) for vector in vectors])

    feed = MAPPINGS[spec.mapping].feed
    return settle(spec, feed(spec, add_terms, start(spec), terms, place, target.workspace))


def _sum_tile(spec: KernelSpec, geometry: Any, target: Target, place: Place, terms: Any) -> None:
    accumulation(spec).finish_tile(spec, _accumulate(spec, target, place, terms), target, place, geometry)

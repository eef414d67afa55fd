"""A compiled function's arguments, as `plan.spec.Step` lists them."""

from typing import Any, NamedTuple

from cutlass import Float64, Int64, cute

from cute_vsum.kernels.finish.epilogue import Target
from cute_vsum.kernels.load.vectors import Addresses, Sizes
from cute_vsum.plan.grids import TILES
from cute_vsum.plan.spec import KernelSpec

# How many sizes come before any axes.
LEADING_SIZES = {
    "span": 1,
    "list": 2,
    "each": 2,
    "rows": 0,
    "columns": 0,
    "segments": 6,
    "sorted": 6,
    "scatter": 11,
}


class Arguments(NamedTuple):
    tile: Any
    stream: Any
    target: Target  # whose count is still to be filled in
    addresses: Addresses
    sizes: Sizes


def stand_ins(spec: KernelSpec) -> list[Any]:
    operands = len(spec.readers)
    sizes = LEADING_SIZES[spec.mapping] + (spec.kept_ndim + spec.summed_ndim) * (operands + 2)
    return [
        *(Float64(0) for _ in range(spec.problem.sink == "mean")),
        *(Int64(0) for _ in TILES[spec.mapping]._fields),
        cute.runtime.make_fake_stream(),
        *(Int64(0) for _ in range(2 + spec.problem.has_divisors + operands + sizes)),
    ]


def read(spec: KernelSpec, arguments: tuple[Any, ...]) -> Arguments:
    values = iter(arguments)
    empty = next(values) if spec.problem.sink == "mean" else Float64(0)
    tile = TILES[spec.mapping](*(next(values) for _ in TILES[spec.mapping]._fields))
    stream, workspace, out = next(values), next(values), next(values)
    divisors = next(values) if spec.problem.has_divisors else Int64(0)
    addresses = tuple(next(values) for _ in spec.readers)
    return Arguments(
        tile, stream, Target(out, divisors, workspace, Float64(0), empty), addresses, tuple(values)
    )

"""From a flat index to an offset in each of several views.

A CuTe layout would do this, but the DSL cuts its extents to 32 bits, and takes a remainder for each.
"""

from itertools import pairwise
from operator import mul
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32

from cute_vsum.kernels.load.vectors import Addresses
from cute_vsum.kernels.primitives.arithmetic import Divisor, divide, divisor_of
from cute_vsum.plan import grids
from cute_vsum.plan.spec import KernelSpec

Axis = list[Int64]  # a `plan.layout.Axis`, with the operands' strides in bytes


class Axes(NamedTuple):
    """Turns a flat index into offsets, with no remainders to take.

    The index times `steps[0]` runs on along the first axis. Each time that it passes an axis's end, the
    next of `steps` corrects for that. Operands' steps are in bytes, and the output's in elements.
    """

    extents: tuple[Divisor, ...]  # of all but the last axis
    steps: tuple[Addresses, ...]


def index_type(spec: KernelSpec) -> Any:
    return Int64 if spec.wide else Int32


def in_bytes(spec: KernelSpec, axes: tuple[tuple[Int64, ...], ...]) -> list[Axis]:
    return [list(map(mul, axis, (1, *spec.operand_bytes, 1))) for axis in axes]


def in_vectors(spec: KernelSpec, axis: Axis) -> Axis:
    return [grids.ceil_div(axis[0], spec.items), *(stride * spec.items for stride in axis[1:])]


def flattened(axes: list[Axis]) -> Axes:
    steps = [tuple(axes[0][1:])]
    for (extent, *inner), (_, *outer) in pairwise(axes):
        steps.append(tuple(stride - extent * passed for stride, passed in zip(outer, inner, strict=True)))
    return Axes(tuple(divisor_of(axis[0]) for axis in axes[:-1]), tuple(steps))


def volume(axes: list[Axis]) -> Int64:
    return axes[0][0] * volume(axes[1:]) if len(axes) > 1 else axes[0][0]


def offsets_at(axes: Axes, index: Any) -> Addresses:
    return plus(times(index, axes.steps[0]), *corrections(axes, index))


def corrections(axes: Axes, index: Any) -> list[Addresses]:
    found = []
    for extent, step in zip(axes.extents, axes.steps[1:], strict=True):
        index = divide(index, extent)
        found.append(times(index, step))
    return found


def times(index: Any, steps: Addresses) -> Addresses:
    wide = index if index.dtype is Int64 else Int64(Uint32(index))
    return tuple(wide * step for step in steps)


def plus(first: Any, *others: Any) -> Addresses:
    return tuple(sum(rest, start) for start, *rest in zip(first, *others, strict=True))

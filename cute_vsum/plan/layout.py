"""Reduces strided views of one shape to the fewest axes that visit the same elements."""

from collections.abc import Iterator, Sequence
from itertools import product
from operator import itemgetter, mul
from typing import NamedTuple

# An extent, then the stride of each operand and of the output, in elements. The output's is zero along an
# axis that is summed. Plain tuples and plain loops, because a new shape is planned on the caller's time.
Axis = tuple[int, ...]


class Job(NamedTuple):
    """`outputs` sums of `terms` terms each."""

    kept: list[Axis]
    summed: list[Axis]
    outputs: int
    terms: int
    is_total: bool  # its order of additions may depend on its address, which a row's may not


_input_stride = itemgetter(1)


def coalesce(axes: list[Axis]) -> tuple[list[Axis], list[Axis]]:
    """Return the kept and the summed axes, the input's fastest first, merged where one continues another."""
    axes.sort(key=_input_stride)
    if axes and not axes[0][1]:  # expanded axes go last: they revisit memory, and would hide a contiguous one
        axes.sort(key=lambda axis: not axis[1])
    kept: list[Axis] = []
    summed: list[Axis] = []
    for axis in axes:
        if axis[0] != 1:
            merged = kept if axis[-1] else summed
            if merged and _continues(merged[-1], axis):
                merged[-1] = (merged[-1][0] * axis[0], *merged[-1][1:])
            else:
                merged.append(axis)
    return kept, summed


def _continues(inner: Axis, outer: Axis) -> bool:
    extent = inner[0]
    for operand in range(1, len(inner)):  # noqa: SIM110 (a generator costs twice as much)
        if outer[operand] != extent * inner[operand]:
            return False
    return True


def rows(outputs: int, count: int, operands: int, is_total: bool) -> Job:
    """Return what `coalesce` makes of contiguous operands, summed along their trailing dimensions."""
    kept, summed = (outputs,) + (count,) * operands + (1,), (count,) + (1,) * operands + (0,)
    return Job([kept] * (outputs != 1), [summed] * (count != 1), outputs, count, is_total)


def broadcast(shape: Sequence[int], strides: Sequence[int], ndim: int) -> tuple[int, ...]:
    """Return a view's strides once it is expanded to `ndim` dimensions."""
    return (0,) * (ndim - len(shape)) + tuple(map(mul, strides, map((1).__ne__, shape)))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] if shape else []
    for extent in shape[:0:-1]:
        strides.append(strides[-1] * (extent or 1))
    return tuple(strides[::-1])


def footprint(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the elements from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum(map(mul, shape, strides)) - sum(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Tell whether a view covers a stretch of memory exactly once, in whatever order."""
    _, axes = coalesce([(extent, stride, 0) for extent, stride in zip(shape, strides, strict=True)])
    return not axes or (len(axes) == 1 and axes[0][1] == 1)


def may_repeat(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Tell whether two indices of a view may name one element. Slices and permutations never do."""
    if 0 in shape:
        return False
    reach = 0
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent > 1 and stride <= reach:
            return True
        reach += (extent - 1) * stride
    return False


def cuts(shape: Sequence[int], limit: int) -> list[list[slice]]:
    """Cut each dimension so that a box of one piece of each has at most `limit` elements."""
    pieces: list[list[slice]] = []
    for extent in reversed(shape):
        step = max(min(extent, limit), 1)
        limit //= step
        pieces.insert(0, [slice(start, min(start + step, extent)) for start in range(0, extent, step)])
    return pieces


def boxes(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    return iter(()) if 0 in shape else product(*cuts(shape, limit))

"""Reduces any strided view to the fewest axes that visit the same elements."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Axis(NamedTuple):
    """One dimension. Strides are in bytes; an axis that is summed has no stride in the output."""

    extent: int
    stride: int
    out_stride: int = 0


def coalesce(axes: Iterable[Axis]) -> list[Axis]:
    """Sort axes from the fastest-moving to the slowest, and merge those that continue each other."""
    merged: list[Axis] = []
    # Expanded axes go last: they revisit memory, and would hide a contiguous axis.
    for axis in sorted(axes, key=lambda axis: (axis.stride == 0, axis.stride)):
        if axis.extent == 0:
            return [Axis(0, 0)]
        if axis.extent == 1:
            continue
        if merged and _continues(merged[-1], axis):
            merged[-1] = merged[-1]._replace(extent=merged[-1].extent * axis.extent)
        else:
            merged.append(axis)
    return merged


def _continues(inner: Axis, outer: Axis) -> bool:
    return outer.stride == inner.extent * inner.stride and outer.out_stride == inner.extent * inner.out_stride


def footprint(shape: Sequence[int], strides: Sequence[int], size: int) -> int:
    """Return the bytes from a view's first element to the end of its last."""
    if 0 in shape:
        return 0
    return size * (1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Tell whether a view covers a stretch of memory exactly once, in whatever order."""
    axes = coalesce(map(Axis, shape, strides))
    return not axes or (len(axes) == 1 and axes[0].stride == 1)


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

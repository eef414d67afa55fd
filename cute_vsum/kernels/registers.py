"""The accumulator that lives in registers: `width` running sums of float32, float64 or int64."""

from typing import Any

from cutlass import Float32, Float64, Int32, Int64, cute

from cute_vsum.kernels import elements
from cute_vsum.kernels.memory import Packet
from cute_vsum.plan.spec import KernelSpec

Sums = tuple[Any, ...]

DTYPES = {"float32": Float32, "float64": Float64, "int64": Int64}


def start(spec: KernelSpec) -> Sums:
    # Starting from +0.0, a sum is never -0.0. The partials' encoding relies on that.
    return tuple(DTYPES[spec.accumulator](0) for _ in range(spec.width))


def add_packet(spec: KernelSpec, sums: Sums, packet: Packet) -> Sums:
    if spec.accumulator == "int64" and spec.element_bytes == spec.width == 1 and spec.transform is None:
        return (sums[0] + Int64(_sum_bytes(spec, packet)),)
    scalars = elements.decode(spec, packet)
    return tuple(_add_scalars(spec, total, scalars[index :: spec.width]) for index, total in enumerate(sums))


def merge(left: Sums, right: Sums) -> Sums:
    return tuple(a + b for a, b in zip(left, right, strict=True))


def _add_scalars(spec: KernelSpec, total: Any, scalars: list[Any]) -> Any:
    dtype = DTYPES[spec.accumulator]
    if spec.transform == "square":
        for scalar in map(dtype, scalars):
            # Fused by name: a compiler that chose where to fuse could round one row two ways.
            total = total + scalar * scalar if dtype is Int64 else cute.math.fma(scalar, scalar, total)
        return total
    # A packet of narrow integers cannot overflow 32 bits.
    if not (dtype is Int64 and spec.element_bytes <= 2):
        scalars = [dtype(scalar) for scalar in scalars]
    if spec.transform == "abs":
        scalars = [elements.absolute(scalar) for scalar in scalars]
    while len(scalars) > 1:
        scalars = [a + b for a, b in zip(scalars[::2], scalars[1::2], strict=True)]
    return total + dtype(scalars[0])


def _sum_bytes(spec: KernelSpec, packet: Packet) -> Int32:
    sign = "s32" if spec.element == "int8" else "u32"
    total = Int32(0)
    for word in packet:
        total = cute.arch.inline_ptx(
            f"dp4a.{sign}.{sign}" + " {$w0}, {$r0}, 0x01010101, {$r1};",
            write_only_types=[Int32],
            read_only_args=[elements.counted_bytes(spec, word), total],
        )
    return total

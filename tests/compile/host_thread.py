"""One thread of the fixed-point tile kernel, as a host function."""

from unittest import mock

import cutlass
from cutlass import Boolean, Constexpr, Float32, Float64, Int64, Uint32, cute

from cute_vsum.kernels.accumulate import superaccumulator
from cute_vsum.kernels.finish import epilogue
from cute_vsum.kernels.finish.superaccumulator import results
from cute_vsum.kernels.load.vectors import Vector
from cute_vsum.kernels.primitives import functions
from cute_vsum.kernels.primitives.arithmetic import where


def host_pointer(dtype, address):
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.generic)


@cute.jit
def thread(spec: Constexpr, address: Int64, vectors: Int64, count: Int64, cells: Int64, out: Int64):
    column = superaccumulator.start_at(spec, host_pointer(Int64, cells))
    for vector in range(vectors):
        words = host_pointer(Uint32, address + 16 * vector)
        loads = ([(words[0], words[1], words[2], words[3])],)
        column = superaccumulator.add(spec, column, [Vector(Boolean(True), loads)])
    superaccumulator.settle(spec, column)
    target = epilogue.Target(out, (), Int64(0), Float64(count), (Float64(0),))
    (bits,) = results(spec, column.cells, target)[0].bits
    host_pointer(bits.dtype, out)[0] = bits


def fma_inward(left, right, addend):
    """The host has no such instruction. All that matters of it is that it never overflows."""
    wide = Float64(left) * Float64(right) + Float64(addend)
    return Float32(where((abs(wide) > 1e38) & (abs(wide) < Float64(1e300)), 0, wide))


def compile_thread(spec):
    with mock.patch.object(functions, "fma_inward", fma_inward):
        return cute.compile(thread, spec, *(Int64(0) for _ in range(5)), options="--enable-tvm-ffi")

"""One thread of the fixed-point tile kernel, as a host function."""

import cutlass
from cutlass import Boolean, Constexpr, Float64, Int64, Uint32, cute

from cute_vsum.kernels.accumulate import superaccumulator
from cute_vsum.kernels.finish import epilogue
from cute_vsum.kernels.finish.superaccumulator import results
from cute_vsum.kernels.load.vectors import Vector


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


def compile_thread(spec):
    return cute.compile(thread, spec, *(Int64(0) for _ in range(5)), options="--enable-tvm-ffi")

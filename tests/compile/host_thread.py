"""One thread of the exact tile kernel, as a host function."""

import cutlass
from cutlass import Constexpr, Int64, Uint32, cute

from cute_vsum.kernels import exact, memory, rounding


def host_pointer(dtype, address):
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.generic)


@cute.jit
def thread(spec: Constexpr, address: Int64, packets: Int64, cells: Int64, out: Int64):
    column = exact.start(spec, host_pointer(Int64, cells))
    for packet in range(packets):
        words = host_pointer(Uint32, address + 16 * packet)
        column = exact.add_packet(spec, column, (words[0], words[1], words[2], words[3]))
    exact.settle(spec, column)
    total = rounding.round_limbs(spec.result, spec.limbs, column.cells, 1)
    host_pointer(memory.UNSIGNED[spec.result_bytes], out)[0] = rounding.result_bits(spec.result, total)


def compile_thread(spec):
    return cute.compile(thread, spec, *(Int64(0) for _ in range(4)), options="--enable-tvm-ffi")

"""The exact accumulators. docs/exact.md says why they lose nothing.

Each thread owns a column of a table in shared memory, `max_threads` cells from row to row. While it
adds, the rows are float64 bins or integer limbs. `settle` leaves either as the limbs of
`spec.limbs` and the two infinity flags. Plain arithmetic, so the tests also run it on the host.
"""

import struct
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Float64, Int32, Int64, Uint32, Uint64, cute, select_

from cute_vsum.kernels import elements
from cute_vsum.kernels.memory import Packet
from cute_vsum.kernels.rounding import split_limb
from cute_vsum.plan.fixed_point import BIN_BITS, BINS, LIMB_BITS, LOWEST_BIN_EXPONENT, LOWEST_EXPONENT
from cute_vsum.plan.spec import KernelSpec


class Column(NamedTuple):
    cells: cute.Pointer
    special: Float64  # for limbs: finite until an infinity or a NaN has been added


def _bin_origin(index: int) -> int:
    """Return the bits of an empty bin: 1.5 * 2**52 units, from where the bits count in whole units."""
    origin = 1.5 * 2.0 ** (52 + LOWEST_BIN_EXPONENT + BIN_BITS * index)
    return struct.unpack("q", struct.pack("d", origin))[0]


def start(spec: KernelSpec, cells: cute.Pointer) -> Column:
    empty = map(_bin_origin, range(BINS)) if spec.accumulator == "bins" else [0] * len(spec.limbs)
    for row, bits in enumerate(empty):
        cells[row * spec.max_threads] = Int64(bits)
    return Column(cells, Float64(0))


def add_packet(spec: KernelSpec, column: Column, packet: Packet) -> Column:
    cells, special = column
    for scalar in elements.decode(spec, packet):
        if spec.accumulator == "bins":
            _add_to_bin(spec, cells, elements.absolute(scalar) if spec.transform else scalar)
            continue
        for term in _exact_terms(spec, scalar):
            _add_to_limbs(spec, cells, term)
            special += term * 2.0**-64  # scaled so that finite terms cannot overflow
    return Column(cells, special)


def _add_to_bin(spec: KernelSpec, cells: cute.Pointer, value: Float32) -> None:
    cell = cells + Int32((value.bitcast(Uint32) >> 27) & (BINS - 1)) * spec.max_threads
    cell[0] = (cell[0].bitcast(Float64) + Float64(value)).bitcast(Int64)


def _exact_terms(spec: KernelSpec, scalar: Any) -> list[Float64]:
    """Return float64 values that add up to the transformed scalar."""
    if scalar.dtype.is_float or spec.element_bytes < (4 if spec.transform == "square" else 8):
        value = Float64(scalar)
        if spec.transform == "square":
            return [value * value]
        return [elements.absolute(value) if spec.transform else value]
    wide = Int64(scalar) * Int64(scalar) if spec.transform == "square" else scalar
    if spec.transform == "abs":
        wide = Uint64(elements.absolute(wide))
    return [Float64(wide >> 32) * 2.0**32, Float64(Uint32(wide))]


def _add_to_limbs(spec: KernelSpec, cells: cute.Pointer, value: Float64) -> None:
    bits = value.bitcast(Int64)
    exponent = Int32(bits >> 52) & 0x7FF
    mantissa = (bits & Int64(2**52 - 1)) | (Int64(cutlass.min(exponent, 1)) << 52)
    mantissa = Int64(select_(bits < 0, -mantissa, mantissa))
    position = cutlass.max(exponent, 1) - 1075 - LOWEST_EXPONENT
    shift = position & (LIMB_BITS - 1)
    row = (position >> 5) - spec.limbs.start
    if spec.element != "float64":  # zeros and infinities fall outside the rows in use
        row = cutlass.min(cutlass.max(row, 0), len(spec.limbs) - 2)
    cell = cells + row * spec.max_threads
    low, high = cell[0], cell[spec.max_threads]
    cell[0] = low + Int64(Uint32(mantissa) << Uint32(shift))
    cell[spec.max_threads] = high + (mantissa >> Int64(LIMB_BITS - shift))


def settle(spec: KernelSpec, column: Column) -> None:
    """Pass the carries up, so that a limb can be added to those of 2**31 other threads."""
    cells, special = column
    if spec.accumulator == "bins":
        special = cells[(BINS - 1) * spec.max_threads].bitcast(Float64)
        _settle_bins(spec, cells, special)
    else:
        _settle_limbs(spec, cells)
    infinity = Float64(float("inf"))
    flags = cells + len(spec.limbs) * spec.max_threads
    flags[0] = 1 - Int64(special < infinity)
    flags[spec.max_threads] = 1 - Int64(special > -infinity)


def _settle_bins(spec: KernelSpec, cells: cute.Pointer, top_bin: Float64) -> None:
    units = [cells[index * spec.max_threads] - Int64(_bin_origin(index)) for index in range(BINS)]
    units[-1] = Int64(select_(elements.absolute(top_bin) < Float64(float("inf")), units[-1], Int64(0)))
    carry = Int64(0)
    for row, (even, odd) in enumerate(zip(units[::2], units[1::2], strict=True)):
        digit, carry = split_limb(carry + even + Int64(Uint32(odd) << BIN_BITS))
        cells[row * spec.max_threads] = digit
        carry += odd >> BIN_BITS
    cells[BINS // 2 * spec.max_threads] = carry


@cute.jit
def _settle_limbs(spec: Constexpr[KernelSpec], cells: cute.Pointer) -> None:
    top = len(spec.limbs) - 1
    carry = Int64(0)
    for row in cutlass.range(top, unroll=4):
        digit, carry = split_limb(carry + cells[row * spec.max_threads])
        cells[row * spec.max_threads] = digit
    cells[top * spec.max_threads] = cells[top * spec.max_threads] + carry

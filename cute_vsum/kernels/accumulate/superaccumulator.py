"""The accumulators that lose nothing. docs/exact.md says why.

Each thread owns a column of cells in shared memory, `max_threads` apart. While it adds, they are float64
bins or integer limbs. `settle` leaves either as `spec.partial_words`: for each channel, the limbs of
`spec.limbs` and the two infinity flags. Plain arithmetic, so the tests also run it on the CPU.
"""

import struct
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Float64, Int32, Int64, Uint32, cute

from cute_vsum.ir import Product
from cute_vsum.kernels.accumulate import terms
from cute_vsum.kernels.load.vectors import Vector
from cute_vsum.kernels.primitives import limbs, memory
from cute_vsum.kernels.primitives.arithmetic import where
from cute_vsum.plan import accumulators
from cute_vsum.plan.spec import KernelSpec
from cute_vsum.plan.superaccumulator import (
    BIN_BITS,
    BIN_COUNT,
    LIMB_BITS,
    LOWEST_BIN_EXPONENT,
    LOWEST_EXPONENT,
)


class Column(NamedTuple):
    cells: cute.Pointer
    specials: tuple[Float64, ...]  # for each channel


Digits = list[tuple[Int32, Int64]]  # what a term adds to some planes of a table


class Bins:
    """Each method takes one channel's cells. `special` is finite until an infinity or a NaN is added."""

    def clear(self, spec: KernelSpec, cells: cute.Pointer) -> None:
        for index in range(BIN_COUNT):
            cells[index * spec.max_threads] = Int64(_bin_origin(index))

    def add(self, spec: KernelSpec, cells: cute.Pointer, product: Product, special: Float64) -> Float64:
        value = product[0].widened(Float32)
        cell = cells + Int32((value.bitcast(Uint32) >> 27) & (BIN_COUNT - 1)) * spec.max_threads
        cell[0] = (cell[0].bitcast(Float64) + Float64(value)).bitcast(Int64)
        return special  # the top bin does its job

    def settle(self, spec: KernelSpec, cells: cute.Pointer, settled: cute.Pointer, _: Float64) -> Float64:
        top_bin = cells[(BIN_COUNT - 1) * spec.max_threads].bitcast(Float64)
        units = [cells[index * spec.max_threads] - Int64(_bin_origin(index)) for index in range(BIN_COUNT)]
        units[-1] = where(abs(top_bin) < Float64(float("inf")), units[-1], 0)
        carry = Int64(0)
        for row, (even, odd) in enumerate(zip(units[::2], units[1::2], strict=True)):
            low = carry + even + Int64(Uint32(odd) << BIN_BITS)
            settled[row * spec.max_threads], carry = limbs.split(low)
            carry += odd >> BIN_BITS
        for row in range(BIN_COUNT // 2, len(spec.limbs)):
            settled[row * spec.max_threads], carry = limbs.split(carry)
        return top_bin

    def digits(self, spec: KernelSpec, product: Product) -> tuple[Digits, Any]:
        """The lowest bin starts at the last bit that exponent 0 would have."""
        value = product[0].widened(Float32)
        bits = value.bitcast(Int32)
        exponent = (bits >> 23) & 0xFF
        mantissa = (bits & 0x7FFFFF) | (cutlass.min(exponent, 1) << 23)
        position = cutlass.max(exponent, 1)
        plane, signed = position >> 4, Int64(where(bits < 0, -mantissa, mantissa))
        return [(plane, signed << Int64(position & (BIN_BITS - 1)))], value


class Limbs:
    @cute.jit
    def clear(self, spec: KernelSpec, cells: cute.Pointer) -> None:
        for row in cutlass.range(len(spec.limbs), unroll=4):
            cells[row * spec.max_threads] = Int64(0)

    def add(self, spec: KernelSpec, cells: cute.Pointer, product: Product, special: Float64) -> Float64:
        for piece in terms.exact_pieces(product):
            row, low, high = _in_two_limbs(spec, piece)
            cell = cells + row * spec.max_threads
            cell[0], cell[spec.max_threads] = cell[0] + low, cell[spec.max_threads] + high
        return special if spec.problem.is_integer else special + _scaled_down(product)

    def settle(self, spec: KernelSpec, cells: cute.Pointer, _: cute.Pointer, special: Float64) -> Float64:
        _settle_limbs(spec, cells)
        return special

    def digits(self, spec: KernelSpec, product: Product) -> tuple[Digits, Any]:
        """With a float64 factor, each product is rounded."""
        is_exact, digits = spec.problem.term.can_be_exact(spec.problem.operands), []
        pieces = terms.exact_pieces(product) if is_exact else [terms.rounded(product)]
        special = _scaled_down(product) if is_exact else pieces[0]
        for piece in pieces:
            row, low, high = _in_two_limbs(spec, piece)
            middle, top = limbs.split(high)
            digits += [(row, low), (row + 1, middle), (row + 2, top)]
        return digits, special


FORMS: dict[accumulators.Accumulator, Bins | Limbs] = {accumulators.BINS: Bins(), accumulators.LIMBS: Limbs()}


def allocate(spec: KernelSpec) -> cute.Pointer:
    """Return the first thread's column. The others lie beside it."""
    return memory.shared_array(Int64, spec.cell_rows * spec.max_threads)


def start(spec: KernelSpec) -> Column:
    return start_at(spec, allocate(spec) + cute.arch.thread_idx()[0])


def start_at(spec: KernelSpec, cells: cute.Pointer) -> Column:
    for channel in range(spec.problem.channels):
        FORMS[spec.accumulator].clear(spec, _channel(spec, cells, channel))
    return Column(cells, tuple(Float64(0) for _ in range(spec.problem.channels)))


def add(spec: KernelSpec, column: Column, vectors: list[Vector]) -> Column:
    specials = list(column.specials)
    for vector in vectors:
        for channel, products in enumerate(terms.products(spec, vector)[0]):
            cells = _channel(spec, column.cells, channel)
            for product in products:
                specials[channel] = FORMS[spec.accumulator].add(spec, cells, product, specials[channel])
    return Column(column.cells, tuple(specials))


def settle(spec: KernelSpec, column: Column) -> Column:
    """Pass the carries up, so that a limb can be added to those of 2**31 other threads."""
    infinity = Float64(float("inf"))
    for channel, special in enumerate(column.specials):
        cells = _channel(spec, column.cells, channel)
        settled = column.cells + channel * spec.channel_words * spec.max_threads
        special = FORMS[spec.accumulator].settle(spec, cells, settled, special)
        flags = settled + len(spec.limbs) * spec.max_threads
        flags[0] = 1 - Int64(special < infinity)
        flags[spec.max_threads] = 1 - Int64(special > -infinity)
    return column


def make_room(spec: KernelSpec, column: Column) -> None:
    """Pass the limbs' carries up, so that they can take as many additions again."""
    for channel in range(spec.problem.channels):
        _settle_limbs(spec, _channel(spec, column.cells, channel))


def add_settled(spec: KernelSpec, column: Column, channel: int, value: Float64) -> None:
    """Add a finite sum of terms to a settled column, in pieces of one digit."""
    cells = column.cells + channel * spec.channel_words * spec.max_threads
    mantissa, position = _mantissa_and_position(value)
    position -= LIMB_BITS * spec.limbs.start
    mantissa >>= Int64(cutlass.min(cutlass.max(-position, 0), 63))  # the bits below the lowest limb are zeros
    position = cutlass.max(position, 0)
    shift = position & (LIMB_BITS - 1)
    pieces = Int64(Uint32(mantissa) << Uint32(shift)), *limbs.split(mantissa >> Int64(LIMB_BITS - shift))
    for step, piece in enumerate(pieces):
        cell = cells + ((position >> 5) + step) * spec.max_threads
        cell[0] = cell[0] + piece


def add_values(spec: KernelSpec, column: Column, outputs: list[list[Any]]) -> Column:
    infinity = Float64(float("inf"))
    for channel, value in enumerate(map(Float64, outputs[0])):
        add_settled(spec, column, channel, where(abs(value) < infinity, value, 0))
        flags = column.cells + (channel * spec.channel_words + len(spec.limbs)) * spec.max_threads
        flags[0] = flags[0] + (1 - Int64(value < infinity))
        flags[spec.max_threads] = flags[spec.max_threads] + (1 - Int64(value > -infinity))
    return column


def _scaled_down(product: Product) -> Float64:
    """Return the product, made so small that finite ones cannot add up to an infinity."""
    value = Float64(2.0**-64)
    for factor in product:
        value *= factor.widened(Float64)
    return value


def _in_two_limbs(spec: KernelSpec, value: Float64) -> tuple[Int32, Int64, Int64]:
    """Return a row of `spec.limbs`, and what the value adds to it and to the next."""
    mantissa, position = _mantissa_and_position(value)
    shift = position & (LIMB_BITS - 1)
    row = (position >> 5) - spec.limbs.start
    if spec.limbs.start > 0:  # zeros and infinities fall outside the rows in use
        row = cutlass.min(cutlass.max(row, 0), len(spec.limbs) - 2)
    return row, Int64(Uint32(mantissa) << Uint32(shift)), mantissa >> Int64(LIMB_BITS - shift)


def _channel(spec: KernelSpec, cells: cute.Pointer, channel: int) -> cute.Pointer:
    return cells + channel * (spec.cell_rows // spec.problem.channels) * spec.max_threads


def _bin_origin(index: int) -> int:
    """Return the bits of an empty bin: 1.5 * 2**52 units, from where the bits count in whole units."""
    origin = 1.5 * 2.0 ** (52 + LOWEST_BIN_EXPONENT + BIN_BITS * index)
    return struct.unpack("q", struct.pack("d", origin))[0]


def _mantissa_and_position(value: Float64) -> tuple[Int64, Int32]:
    """Return the signed mantissa, and the place of its last bit among all limbs' bits."""
    bits = value.bitcast(Int64)
    exponent = Int32(bits >> 52) & 0x7FF
    mantissa = (bits & Int64(2**52 - 1)) | (Int64(cutlass.min(exponent, 1)) << 52)
    return where(bits < 0, -mantissa, mantissa), cutlass.max(exponent, 1) - 1075 - LOWEST_EXPONENT


@cute.jit
def _settle_limbs(spec: KernelSpec, cells: cute.Pointer) -> None:
    carry = Int64(0)
    for row in cutlass.range(len(spec.limbs), unroll=4):
        digit, carry = limbs.split(carry + cells[row * spec.max_threads])
        cells[row * spec.max_threads] = digit

"""The accumulators that lose nothing. docs/exact.md says why.

Each thread owns a column of cells in shared memory, `max_threads` apart. While it adds, they are bins
or limbs. `settle` leaves either as `spec.partial_words`: for each channel, the limbs of
`spec.limbs` and the two infinity flags. Plain arithmetic, so the tests also run it on the CPU.
"""

import struct
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, cute

from cute_vsum.ir import Factor, Product
from cute_vsum.ir.dtypes import TYPES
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
    LOG_LIMB_BITS,
    LOWEST_BIN_EXPONENT,
    LOWEST_EXPONENT,
    limb_of,
)


class Column(NamedTuple):
    cells: cute.Pointer
    specials: tuple[Any, ...]  # for each channel


Digits = list[tuple[Int32, Int64]]  # what a term adds to some planes of a table
Placed = tuple[Int32, list[Int64]]  # a row of `spec.limbs`, and what a piece adds to it and perhaps the next


class Bins:
    """Each method takes one channel's cells. `special` is finite until an infinity or a NaN is added."""

    real: Any = Float64  # the type of `special`

    def origin(self, index: int) -> int:
        """Return the bits of an empty bin: 1.5 * 2**52 units, from where the bits count in whole units."""
        return struct.unpack(
            "q", struct.pack("d", 1.5 * 2.0 ** (52 + LOWEST_BIN_EXPONENT + BIN_BITS * index))
        )[0]

    def clear(self, spec: KernelSpec, cells: cute.Pointer) -> None:
        for index in range(BIN_COUNT):
            cells[index * spec.max_threads] = Int64(self.origin(index))

    def add(self, spec: KernelSpec, cells: cute.Pointer, product: Product, special: Float64) -> Float64:
        value = product[0].widened(Float32)
        cell = cells + Int32((value.bitcast(Uint32) >> 27) & (BIN_COUNT - 1)) * spec.max_threads
        cell[0] = (cell[0].bitcast(Float64) + Float64(value)).bitcast(Int64)
        return special  # the top bin does its job

    def settle(self, spec: KernelSpec, cells: cute.Pointer, out: cute.Pointer, _: Float64) -> Float64:
        top_bin = cells[(BIN_COUNT - 1) * spec.max_threads].bitcast(Float64)
        self._to_limbs(spec, cells, out, abs(top_bin) < Float64(float("inf")))
        return top_bin

    def _to_limbs(self, spec: KernelSpec, cells: cute.Pointer, out: cute.Pointer, is_finite: Any) -> None:
        units = [cells[index * spec.max_threads] - Int64(self.origin(index)) for index in range(BIN_COUNT)]
        units[-1] = where(is_finite, units[-1], 0)
        carry = Int64(0)
        for row, (even, odd) in enumerate(zip(units[::2], units[1::2], strict=True)):
            low = carry + even + Int64(Uint32(odd) << BIN_BITS)
            out[row * spec.max_threads], carry = limbs.split(low)
            carry += odd >> BIN_BITS
        for row in range(BIN_COUNT // 2, len(spec.limbs)):
            out[row * spec.max_threads], carry = limbs.split(carry)

    def digits(self, spec: KernelSpec, product: Product) -> tuple[Digits, Any]:
        """The lowest bin starts at the last bit that exponent 0 would have."""
        whole = product[0]._replace(type=TYPES["float32"], value=product[0].widened(Float32))
        ((mantissa, exponent),) = terms.integer_pieces((whole,))
        position = exponent - LOWEST_BIN_EXPONENT
        return [(position >> 4, mantissa << Int64(position & (BIN_BITS - 1)))], whole.value


class IntegerBins(Bins):
    real = Float32

    def origin(self, index: int) -> int:
        return 0

    def add(self, spec: KernelSpec, cells: cute.Pointer, product: Product, special: Float32) -> Float32:
        ((index, units),), _ = self.digits(spec, product)
        cell = cells + index * spec.max_threads
        cell[0] = cell[0] + units
        return terms.with_special(special, product)

    def settle(self, spec: KernelSpec, cells: cute.Pointer, out: cute.Pointer, special: Float32) -> Float32:
        self._to_limbs(spec, cells, out, Boolean(True))
        return special


class Limbs:
    real: Any = Float64

    @cute.jit
    def clear(self, spec: KernelSpec, cells: cute.Pointer) -> None:
        for row in cutlass.range(len(spec.limbs), unroll=4):
            cells[row * spec.max_threads] = Int64(0)

    def add(self, spec: KernelSpec, cells: cute.Pointer, product: Product, special: Float64) -> Float64:
        _deposit(spec, cells, [_placed(spec, piece) for piece in terms.exact_pieces(product)])
        return special if spec.problem.is_integer else special + _scaled_down(product)

    def settle(self, spec: KernelSpec, cells: cute.Pointer, _: cute.Pointer, special: Float64) -> Float64:
        _settle_limbs(spec, cells)
        return special

    def digits(self, spec: KernelSpec, product: Product) -> tuple[Digits, Any]:
        """With a float64 factor, each product is rounded."""
        is_exact = spec.problem.term.can_be_exact(spec.problem.operands)
        pieces = terms.exact_pieces(product) if is_exact else [terms.rounded(product)]
        special = _scaled_down(product) if is_exact else pieces[0]
        return _digits([_placed(spec, own) for own in pieces]), special


class IntegerLimbs(Limbs):
    real = Float32

    def add(self, spec: KernelSpec, cells: cute.Pointer, product: Product, special: Float32) -> Float32:
        _deposit(spec, cells, _placed_integers(spec, product))
        return terms.with_special(special, product)

    def digits(self, spec: KernelSpec, product: Product) -> tuple[Digits, Any]:
        return _digits(_placed_integers(spec, product)), terms.with_special(Float32(0), product)


FORMS: dict[accumulators.Accumulator, Bins | Limbs] = {
    accumulators.BINS: Bins(),
    accumulators.LIMBS: Limbs(),
    accumulators.INTEGER_BINS: IntegerBins(),
    accumulators.INTEGER_LIMBS: IntegerLimbs(),
}


def allocate(spec: KernelSpec) -> cute.Pointer:
    """Return the first thread's column. The others lie beside it."""
    return memory.shared_array(Int64, spec.cell_rows * spec.max_threads)


def start(spec: KernelSpec) -> Column:
    return start_at(spec, allocate(spec) + cute.arch.thread_idx()[0])


def start_at(spec: KernelSpec, cells: cute.Pointer) -> Column:
    for channel in range(spec.problem.channels):
        FORMS[spec.accumulator].clear(spec, _channel(spec, cells, channel))
    return Column(cells, tuple(FORMS[spec.accumulator].real(0) for _ in range(spec.problem.channels)))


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
    infinity = FORMS[spec.accumulator].real(float("inf"))
    for channel, special in enumerate(column.specials):
        cells = _channel(spec, column.cells, channel)
        special = FORMS[spec.accumulator].settle(spec, cells, settled(spec, column.cells, channel), special)
        flags = flags_of(spec, settled(spec, column.cells, channel))
        flags[0] = 1 - Int64(special < infinity)
        flags[spec.max_threads] = 1 - Int64(special > -infinity)
    return column


def settled(spec: KernelSpec, column: cute.Pointer, channel: int) -> cute.Pointer:
    """Return a channel's first cell in a settled column."""
    return column + channel * spec.channel_words * spec.max_threads


def flags_of(spec: KernelSpec, channel: cute.Pointer) -> cute.Pointer:
    return channel + len(spec.limbs) * spec.max_threads


def make_room(spec: KernelSpec, column: Column) -> None:
    """Pass the limbs' carries up, so that they can take as many additions again."""
    for channel in range(spec.problem.channels):
        _settle_limbs(spec, _channel(spec, column.cells, channel))


def add_settled(spec: KernelSpec, column: Column, channel: int, value: Float64) -> None:
    """Add a finite sum of terms to a settled column, in pieces of one digit."""
    cells = settled(spec, column.cells, channel)
    mantissa, position = _mantissa_and_position(value)
    position -= LIMB_BITS * spec.limbs.start
    mantissa >>= Int64(cutlass.min(cutlass.max(-position, 0), 63))  # the bits below the lowest limb are zeros
    position = cutlass.max(position, 0)
    shift = position & (LIMB_BITS - 1)
    pieces = Int64(Uint32(mantissa) << Uint32(shift)), *limbs.split(mantissa >> Int64(LIMB_BITS - shift))
    for step, piece in enumerate(pieces):
        cell = cells + ((position >> LOG_LIMB_BITS) + step) * spec.max_threads
        cell[0] = cell[0] + piece


def add_values(spec: KernelSpec, column: Column, outputs: list[list[Any]]) -> Column:
    real = FORMS[spec.accumulator].real
    for channel, value in enumerate(map(real, outputs[0])):
        cells, infinity = settled(spec, column.cells, channel), real(float("inf"))
        finite = where(abs(value) < infinity, value, 0)
        if real is Float32:
            _deposit(spec, cells, _placed_integers(spec, (Factor(TYPES["float32"], finite),)))
        else:
            add_settled(spec, column, channel, finite)
        flags = flags_of(spec, cells)
        flags[0] = flags[0] + (1 - Int64(value < infinity))
        flags[spec.max_threads] = flags[spec.max_threads] + (1 - Int64(value > -infinity))
    return column


def _scaled_down(product: Product) -> Float64:
    """Return the product, made so small that finite ones cannot add up to an infinity."""
    value = Float64(2.0**-64)
    for factor in product:
        value *= factor.widened(Float64)
    return value


def _placed(spec: KernelSpec, value: Float64) -> Placed:
    return _in_limbs(spec, *_mantissa_and_position(value), 53, may_stray=spec.limbs.start > 0)


def _placed_integers(spec: KernelSpec, product: Product) -> list[Placed]:
    bits, count = sum(factor.type.bits for factor in product), len(product)
    least = count * (LOWEST_BIN_EXPONENT + TYPES["float32"].bits) - bits
    may_stray = limb_of(least) < spec.limbs.start or limb_of(least + 255 * count + 24) + 2 > spec.limbs.stop
    pieces = terms.integer_pieces(product)
    return [_in_limbs(spec, own, exponent - LOWEST_EXPONENT, bits, may_stray) for own, exponent in pieces]


def _in_limbs(spec: KernelSpec, mantissa: Int64, position: Int32, bits: int, may_stray: bool) -> Placed:
    row, shift = (position >> LOG_LIMB_BITS) - spec.limbs.start, position & (LIMB_BITS - 1)
    if may_stray:  # zeros and infinities fall outside the rows in use
        row = cutlass.min(cutlass.max(row, 0), len(spec.limbs) - 2)
    if bits + LIMB_BITS - 1 <= 52:
        return row, [mantissa << Int64(shift)]
    return row, [Int64(Uint32(mantissa) << Uint32(shift)), mantissa >> Int64(LIMB_BITS - shift)]


def _deposit(spec: KernelSpec, cells: cute.Pointer, pieces: list[Placed]) -> None:
    for row, parts in pieces:
        own = [cells + (row + step) * spec.max_threads for step in range(len(parts))]
        for cell, total in zip(
            own, [cell[0] + part for cell, part in zip(own, parts, strict=True)], strict=True
        ):
            cell[0] = total


def _digits(pieces: list[Placed]) -> Digits:
    parts = ((row, (*lower, *limbs.split(top))) for row, (*lower, top) in pieces)
    return [(row + step, digit) for row, digits in parts for step, digit in enumerate(digits)]


def _channel(spec: KernelSpec, cells: cute.Pointer, channel: int) -> cute.Pointer:
    return cells + channel * (spec.cell_rows // spec.problem.channels) * spec.max_threads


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
